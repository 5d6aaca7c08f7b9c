//===- DataSizes.cpp - Sizes that depend on data --------------------------===//

#include "lowtide/Dialect/DataSizes.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static void collectSizes(const Layout &layout, SmallVectorImpl<const Size *> &sizes) {
  llvm::append_range(sizes, llvm::make_pointer_range(layout.sizes));
  llvm::append_range(sizes, llvm::make_pointer_range(layout.strides));
  sizes.push_back(&layout.offset);
}

static void collectSizes(Attribute attribute, SmallVectorImpl<const Size *> &sizes) {
  auto add = [&](const Sizes &list) { llvm::append_range(sizes, llvm::make_pointer_range(list)); };
  if (auto size = dyn_cast<SizeAttr>(attribute)) {
    sizes.push_back(&size.getValue());
  } else if (auto rule = dyn_cast<RuleAttr>(attribute)) {
    rule.walk([&](Attribute part) {
      if (isa<SizeAttr, SizesAttr, LayoutAttr>(part))
        collectSizes(part, sizes);
    });
  } else if (auto list = dyn_cast<SizesAttr>(attribute)) {
    add(list.getValue());
  } else if (auto linear = dyn_cast<LinearAttr>(attribute)) {
    add(linear.getValue().coefficients);
    sizes.push_back(&linear.getValue().offset);
  } else if (auto layout = dyn_cast<LayoutAttr>(attribute)) {
    collectSizes(layout.getValue(), sizes);
  } else if (auto array = dyn_cast<ArrayAttr>(attribute)) {
    for (Attribute item : array)
      collectSizes(item, sizes);
  }
}

SmallVector<const Size *, 16> tide::getSizes(Operation *op) {
  SmallVector<const Size *, 16> sizes;
  if (!isa_and_present<TideDialect>(op->getDialect()))
    return sizes;
  // Unlike `getAttrDictionary`, this adds nothing to the context.
  NamedAttrList attributes(op->getRawDictionaryAttrs());
  op->getName().populateInherentAttrs(op, attributes);
  for (NamedAttribute attribute : attributes)
    collectSizes(attribute.getValue(), sizes);
  return sizes;
}

std::optional<unsigned> tide::findDefiningDim(CallOp call) {
  std::optional<uint32_t> symbol = call.getDefines();
  if (!symbol || call.getNumResults() == 0)
    return std::nullopt;
  const Sizes &sizes = getLayout(call.getResult(0)).sizes;
  const Size *found = llvm::find(sizes, Size::symbol(*symbol) - 1);
  return found == sizes.end() ? std::nullopt : std::optional<unsigned>(found - sizes.begin());
}

bool tide::definesSize(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return call && call.getDefinesAttr();
}

DataSizes::DataSizes(GraphOp graph) {
  for (CallOp call : graph.getOps<CallOp>())
    if (std::optional<uint32_t> symbol = call.getDefines())
      definitions.try_emplace(*symbol, call);
}

bool DataSizes::dependsOnData(const Size &size) const {
  return llvm::any_of(size.getTerms(), [&](const Size::Term &term) {
    return llvm::any_of(term.symbols, [&](uint32_t each) { return definitions.contains(each); });
  });
}

SmallVector<CallOp> DataSizes::findAwaited(Operation *op) const {
  if (empty())
    return {};
  SmallVector<const Size *, 16> sizes;
  op->walk([&](Operation *inner) { sizes.append(getSizes(inner)); });
  for (Value operand : op->getOperands())
    if (isa<RankedTensorType>(operand.getType()))
      collectSizes(getLayout(operand), sizes);
  llvm::SmallSetVector<CallOp, 4> awaited;
  for (const Size *size : sizes)
    for (const Size::Term &term : size->getTerms())
      for (uint32_t symbol : term.symbols)
        if (CallOp call = definitions.lookup(symbol); call && call != op)
          awaited.insert(call);
  return llvm::to_vector(awaited);
}

static LogicalResult verifyDefinition(CallOp call, uint32_t symbol) {
  if (call.getEffect() != Effect::Ordered || !call.allocatesResults() || call.getPending())
    return call.emitOpError("defines a symbol, so it must be ordered, allocate and not be pending");
  if (!findDefiningDim(call))
    return call.emitOpError("needs a first result with a dimension of s") << symbol << " - 1";
  SmallVector<const Size *, 16> given;
  for (Value input : call.getInputs())
    collectSizes(getLayout(input), given);
  if (call.getArgumentsAttr())
    collectSizes(call.getArgumentsAttr(), given);
  for (const Size *size : given)
    for (const Size::Term &term : size->getTerms())
      if (llvm::is_contained(term.symbols, symbol))
        return call.emitOpError("is given s") << symbol << ", which it defines";
  return success();
}

LogicalResult tide::verifyDataSizes(GraphOp graph) {
  DataSizes sizes(graph);
  if (sizes.empty())
    return success();
  DenseSet<uint32_t> defined;
  for (Operation &op : *graph.getBody()) {
    // These do nothing themselves, and their readers are checked.
    if (isa<ViewOp, EmptyOp>(op))
      continue;
    // An adopted buffer is allocated by the call that follows it.
    auto buffer = dyn_cast<BufferOp>(op);
    if (buffer && buffer.getOwnership() == Ownership::Adopted)
      continue;
    for (CallOp awaited : sizes.findAwaited(&op))
      if (uint32_t symbol = awaited.getDefinesAttr().getInt();
          isa<InputOp>(op) || !defined.contains(symbol))
        return op.emitOpError("uses s") << symbol << " before the call that defines it";
    auto call = dyn_cast<CallOp>(op);
    std::optional<uint32_t> symbol = call ? call.getDefines() : std::nullopt;
    if (symbol && !defined.insert(*symbol).second)
      return call.emitOpError("defines s") << *symbol << " a second time";
    if (symbol && failed(verifyDefinition(call, *symbol)))
      return failure();
  }
  return success();
}
