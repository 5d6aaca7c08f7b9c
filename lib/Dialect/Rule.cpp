//===- Rule.cpp - What is known of a call's meaning -----------------------===//

#include "Verifiers.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// The attributes of version 1. No pass would read them, and a plan would silently be worse.
static constexpr StringRef kRetiredNames[] = {"adding", "dense", "fixed_workspace",
                                              "loops",  "piece", "rate"};

/// No window is wider, so sums of halos cannot overflow.
static constexpr int64_t kMostRows = 1 << 20;

FormAttr RuleAttr::findForm(FormKind kind) const {
  const auto *found =
      llvm::find_if(getForms(), [&](FormAttr form) { return form.getKind() == kind; });
  return found == getForms().end() ? FormAttr() : *found;
}

RuleAttr RuleAttr::resize(ArrayRef<FactorAttr> factors) const {
  auto kept = llvm::filter_to_vector(factors, [](FactorAttr each) { return !each.getSlide(); });
  return get(getContext(), getKind(), getTraits(), kept, getLinear(), getDense(), getAdding(),
             getAddingWorkspace(), {}, {}, getGroups(), {});
}

RuleAttr RuleAttr::onlyForPricing() const {
  return get(getContext(), getKind(), getTraits()).withGroups(getGroups());
}

RuleAttr RuleAttr::withGroups(GroupsAttr groups) const {
  return get(getContext(), getKind(), getTraits(), getFactors(), getLinear(), getDense(),
             getAdding(), getAddingWorkspace(), getWindow(), getIndexed(), groups, getForms());
}

RuleAttr CallOp::describe() {
  RuleAttr rule = getRuleAttr();
  return rule ? rule : RuleAttr::get(getContext(), CallKind::Other);
}

SmallVector<Value> CallOp::getTensors() {
  return llvm::to_vector(llvm::concat<Value>(getInputs(), getResults()));
}

Value CallOp::getStack() {
  if (!describe().getGroups())
    return {};
  // A sum that the call adds to is an operand too, and the result stands for it.
  SmallVector<Value> tensors = getTensors();
  for (Value tensor : llvm::reverse(tensors))
    if (cast<ShapedType>(tensor.getType()).getRank() == 3)
      return tensor;
  return {};
}

bool CallOp::races() {
  return getEffect() == Effect::Opaque &&
         llvm::any_of(describe().getFactors(),
                      [](FactorAttr factor) { return factor.getKind() == FactorKind::Carried; });
}

static bool isNegative(SizeAttr bytes) {
  return bytes && bytes.getValue().getTerms().empty() && bytes.getValue().getConstant() < 0;
}

static LogicalResult verifySlide(CallOp call, FactorAttr factor) {
  SlideAttr slide = factor.getSlide();
  ArrayRef<int32_t> dims = factor.getDims();
  if (slide.getRows().size() != dims.size())
    return call.emitOpError("needs rows for each tensor of a sliding factor");
  auto isSmall = [](int64_t rows) { return rows >= 0 && rows <= kMostRows; };
  for (auto [index, dim, rows] : llvm::enumerate(dims, slide.getRows())) {
    bool isResult = index >= call.getInputs().size();
    if (rows.size() != 3 || !llvm::all_of(rows.asArrayRef(), isSmall) ||
        (dim >= 0 && (rows[0] == 0 || (isResult && rows[1] != 0))))
      return call.emitOpError("has a sliding factor with rows that no strip can have");
  }
  if (!isSmall(slide.getLeast()))
    return call.emitOpError("has a sliding factor with rows that no strip can have");
  if (isNegative(slide.getWorkspace()))
    return call.emitOpError("has a negative workspace in its rule");
  return verifyArgument(call, slide.getArguments());
}

static LogicalResult verifyCarried(CallOp call, ArrayRef<int32_t> dims) {
  if (call.getNumResults() != 1 || dims.size() < 3 || dims.front() != -1 || dims.back() != -1 ||
      getLayout(call.getInputs()[0]).sizes != getLayout(call.getResult(0)).sizes ||
      getElementTypeOrSelf(call.getInputs()[0]) != getElementTypeOrSelf(call.getResult(0)))
    return call.emitOpError("needs one whole result like its first operand for a carried factor");
  return success();
}

static LogicalResult verifyFactor(CallOp call, FactorAttr factor) {
  SmallVector<Value> tensors = call.getTensors();
  ArrayRef<int32_t> dims = factor.getDims();
  if (call.getNumResults() == 0)
    return call.emitOpError("needs a result to have a factor");
  if (dims.size() != tensors.size())
    return call.emitOpError("has a factor of ")
           << dims.size() << " dimensions, but " << tensors.size() << " operands and results";
  Sizes extents;
  for (auto [tensor, dim] : llvm::zip_equal(tensors, dims)) {
    const Sizes &sizes = getLayout(tensor).sizes;
    if (dim < -1 || dim >= std::ssize(sizes))
      return call.emitOpError("has a factor whose dimensions are missing or differ in size");
    if (dim >= 0 && !llvm::is_contained(extents, sizes[dim]))
      extents.push_back(sizes[dim]);
  }
  if (extents.empty())
    return call.emitOpError("has a factor that cuts nothing");
  if (isNegative(factor.getFixed()))
    return call.emitOpError("has a negative workspace in its rule");
  bool isWindow = factor.getKind() == FactorKind::Window;
  if (isWindow != (factor.getPiece() != nullptr))
    return call.emitOpError("needs a piece for each window, and for no other factor");
  if ((factor.getKind() == FactorKind::Sliding) != (factor.getSlide() != nullptr))
    return call.emitOpError("needs a slide for each sliding factor, and for no other");
  if (factor.getSlide())
    return verifySlide(call, factor);
  bool isGrouped = call.getFlopsAttr() && extents.size() == 2 &&
                   !llvm::is_contained(extents, Size(0)) &&
                   (extents[0].divideExactly(extents[1]) || extents[1].divideExactly(extents[0]));
  if (extents.size() > 1 && !isGrouped)
    return call.emitOpError("has a factor whose dimensions are missing or differ in size");

  if (factor.getKind() == FactorKind::Carried)
    return verifyCarried(call, dims);
  if (PieceAttr piece = factor.getPiece();
      piece && piece.getAdding() &&
      (piece.getAdding().empty() || call.getNumResults() != 1 || dims.back() != -1))
    return call.emitOpError("needs an operator's name, and one whole result, to add its pieces");
  if (isWindow && (!call.getArguments() || call.getOut()))
    return call.emitOpError("needs arguments, and no `out` overload, to have a piece");
  bool sums = llvm::is_contained(dims.take_back(call.getNumResults()), -1);
  if (!isWindow && sums != (factor.getKind() == FactorKind::Reduced))
    return call.emitOpError(
        "must leave a result whole in a reduced factor, and none in a parallel");
  return success();
}

static LogicalResult verifyWindow(CallOp call, WindowAttr window) {
  SmallVector<Value> tensors = call.getTensors();
  bool isOfWeights = window.getRole() == ConvolutionRole::Weights;
  if (call.getNumResults() != 1 || tensors.size() < (isOfWeights ? 4 : 3) || tensors.size() > 4)
    return call.emitOpError("has a window, and not the operands and the result of its role");
  bool isPlain = window.getRole() == ConvolutionRole::Plain;
  const Sizes &input = getLayout(isPlain       ? tensors[0]
                                 : isOfWeights ? tensors[1]
                                               : tensors.back())
                           .sizes;
  const Sizes &output = getLayout(isPlain ? tensors.back() : tensors[0]).sizes;
  const Sizes &weights = getLayout(isOfWeights ? tensors.back() : tensors[1]).sizes;
  const Sizes &stride = window.getStride().getValue(), &padding = window.getPadding().getValue(),
              &dilation = window.getDilation().getValue();
  size_t axes = stride.size();
  if (padding.size() != axes || dilation.size() != axes ||
      !llvm::all_equal({axes + 2, input.size(), output.size(), weights.size()}))
    return call.emitOpError("has a window of another rank than its tensors");
  // Sizes may be equal by a relation between symbols that the graph does not state.
  auto at = [&](const Size &size) { return size.evaluate(call.getParentOp().getBounds()); };
  bool fits = window.getGroups() > 0 && at(input[0]) == at(output[0]) &&
              at(output[1]) == at(weights[0]) &&
              at(input[1]) == at(weights[1] * window.getGroups());
  if (!isOfWeights && tensors.size() == 4)
    fits &= getLayout(tensors[2]).sizes == Sizes{getLayout(tensors.back()).sizes[1]};
  for (size_t axis : llvm::seq(axes))
    fits &= at(stride[axis]) > 0 && at(dilation[axis]) > 0 && at(padding[axis]) >= 0 &&
            at((output[axis + 2] - 1) * stride[axis] + (weights[axis + 2] - 1) * dilation[axis]) <
                at(input[axis + 2] + 2 * padding[axis]);
  return fits ? success() : call.emitOpError("has a window that does not fit its tensors");
}

static LogicalResult verifyIndexed(CallOp call, IndexedAttr indexed) {
  OperandRange inputs = call.getInputs();
  auto holdsIndices = [&](int32_t operand) {
    return operand > 0 && operand < std::ssize(inputs) &&
           getElementTypeOrSelf(inputs[operand]).isInteger(64);
  };
  ArrayRef<int32_t> by = indexed.getBy();
  if (call.getNumResults() != 1 || by.empty() || !llvm::all_of(by, holdsIndices) ||
      indexed.getFrom() + by.size() > getLayout(inputs[0]).sizes.size() ||
      (indexed.getRole() == IndexedRole::Along && by.size() != 1))
    return call.emitOpError("needs one result, and i64 indices for dimensions that its first "
                            "operand has, to be indexed");
  return success();
}

static LogicalResult verifyGroups(CallOp call, GroupsAttr groups) {
  Value stack = call.getStack();
  if (!stack || call.getInputs().size() < 2 || call.getNumResults() != 1 ||
      call.describe().getKind() != CallKind::Product)
    return call.emitOpError("needs to be a product with one result and a stack to have groups");
  if (groups.getCount() < 1 ||
      groups.getCount() > call.getParentOp().bound(getLayout(stack).sizes[0]))
    return call.emitOpError("must meet from one to all of the matrices in its stack");
  if (groups.getRemote().empty() || isNegative(groups.getWorkspace()))
    return call.emitOpError("needs an operator's name and a workspace for a remote stack");
  if (groups.getIsRemote() && stack.getDefiningOp() == call && !call.getOut())
    return call.emitOpError("needs an `out` overload to make a stack on the host");
  return success();
}

static LogicalResult verifyParts(CallOp call, RuleAttr rule);

static LogicalResult verifyForm(CallOp call, FormAttr form) {
  ArrayRef<int64_t> bounds = call.getParentOp().getBounds();
  auto isSound = [&](Value tensor, LayoutAttr attribute) {
    const Layout &layout = attribute.getValue();
    return layout.sizes == getLayout(tensor).sizes && layout.offset == 0 &&
           llvm::all_of(layout.strides, [&](const Size &s) { return s.evaluate(bounds) >= 0; });
  };
  if (!std::ranges::equal(call.getTensors(), form.getLayouts(), isSound))
    return call.emitOpError("has a form without a layout of the same sizes for each tensor");
  if (isNegative(form.getWorkspace()))
    return call.emitOpError("has a negative workspace in its rule");
  return verifyParts(call, form.getRule());
}

LogicalResult tide::verifyRule(CallOp call) {
  for (NamedAttribute other : call->getDiscardableAttrs())
    if (llvm::is_contained(kRetiredNames, other.getName().getValue()))
      return call.emitOpError("has `")
             << other.getName().getValue() << "`, which version 2 states in its rule";
  return verifyParts(call, call.describe());
}

/// `rule` is that of `call`, or of one of its forms.
static LogicalResult verifyParts(CallOp call, RuleAttr rule) {
  if ((rule.getAdding() || call.getInPlace()) &&
      (call.getNumResults() != 1 || call.getInputs().empty()))
    return call.emitOpError("needs an operand and one result to add in place");
  if (call.getInPlace() && !call.getOut())
    return call.emitOpError("needs an `out` overload to add in place");
  if (rule.getAdding() && rule.getAdding().empty())
    return call.emitOpError("needs the name of an operator for `adding`");
  if (isNegative(rule.getAddingWorkspace()))
    return call.emitOpError("has a negative workspace in its rule");
  if (llvm::any_of(rule.getLinear(), [](DenseI32ArrayAttr group) { return group.empty(); }))
    return call.emitOpError("is linear in an empty group of operands");
  auto areOperands = [&](DenseI32ArrayAttr group) {
    return !group || llvm::all_of(group.asArrayRef(), [&](int32_t operand) {
      return operand >= 0 && operand < std::ssize(call.getInputs());
    });
  };
  if (!areOperands(rule.getDense()) || !llvm::all_of(rule.getLinear(), areOperands))
    return call.emitOpError("has a rule for an operand that it does not have");
  if ((rule.getWindow() && failed(verifyWindow(call, rule.getWindow()))) ||
      (rule.getIndexed() && failed(verifyIndexed(call, rule.getIndexed()))) ||
      (rule.getGroups() && failed(verifyGroups(call, rule.getGroups()))))
    return failure();
  return success(
      llvm::all_of(rule.getFactors(),
                   [&](FactorAttr factor) { return succeeded(verifyFactor(call, factor)); }) &&
      llvm::all_of(rule.getForms(),
                   [&](FormAttr form) { return succeeded(verifyForm(call, form)); }));
}
