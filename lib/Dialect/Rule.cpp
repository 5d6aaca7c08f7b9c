//===- Rule.cpp - What is known of a call's meaning -----------------------===//

#include "Verifiers.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// The attributes of version 1. No pass would read them, and a plan would silently be worse.
static constexpr StringRef kRetiredNames[] = {"adding", "dense", "fixed_workspace",
                                              "loops",  "piece", "rate"};

RuleAttr RuleAttr::withFactors(ArrayRef<FactorAttr> factors) const {
  return get(getContext(), getKind(), getTraits(), factors, getLinear(), getDense(), getAdding(),
             getAddingWorkspace());
}

RuleAttr RuleAttr::onlyForPricing() const {
  return get(getContext(), getKind(), getTraits(), {}, {}, {}, {}, {});
}

RuleAttr CallOp::describe() {
  if (RuleAttr rule = getRuleAttr())
    return rule;
  return RuleAttr::get(getContext(), CallKind::Other, CallTraits::None, {}, {}, {}, {}, {});
}

static bool isNegative(SizeAttr bytes) {
  return bytes && bytes.getValue().getTerms().empty() && bytes.getValue().getConstant() < 0;
}

static LogicalResult verifyFactor(CallOp call, FactorAttr factor) {
  auto tensors = llvm::to_vector(llvm::concat<Value>(call.getInputs(), call.getResults()));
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
  bool isGrouped = call.getFlopsAttr() && extents.size() == 2 &&
                   !llvm::is_contained(extents, Size(0)) &&
                   (extents[0].divideExactly(extents[1]) || extents[1].divideExactly(extents[0]));
  if (extents.size() > 1 && !isGrouped)
    return call.emitOpError("has a factor whose dimensions are missing or differ in size");

  bool isWindow = factor.getKind() == FactorKind::Window;
  if (isWindow != (factor.getPiece() != nullptr))
    return call.emitOpError("needs a piece for each window, and for no other factor");
  if (isWindow && (!call.getArguments() || call.getOut()))
    return call.emitOpError("needs arguments, and no `out` overload, to have a piece");
  bool sums = llvm::is_contained(dims.take_back(call.getNumResults()), -1);
  if (!isWindow && sums != (factor.getKind() == FactorKind::Reduced))
    return call.emitOpError(
        "must leave a result whole in a reduced factor, and none in a parallel");
  return success();
}

LogicalResult tide::verifyRule(CallOp call) {
  for (NamedAttribute other : call->getDiscardableAttrs())
    if (llvm::is_contained(kRetiredNames, other.getName().getValue()))
      return call.emitOpError("has `")
             << other.getName().getValue() << "`, which version 2 states in its rule";
  RuleAttr rule = call.describe();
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
  return success(llvm::all_of(
      rule.getFactors(), [&](FactorAttr factor) { return succeeded(verifyFactor(call, factor)); }));
}
