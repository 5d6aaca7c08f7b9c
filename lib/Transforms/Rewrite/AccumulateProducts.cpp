//===- AccumulateProducts.cpp - Sum a shared weight's gradient in place ---===//
//
// A weight that is used n times gets n partial gradients, each as large as the
// weight, which autograd then adds. A matrix product can add to its result as it
// goes, so neither the further terms nor the kernels that add them need exist:
//
//   a = mm(x1, d1)                      a  = mm(x1, d1)
//   b = mm(x2, d2)              ->      dw = addmm(a, x2, d2), in place
//   dw = a + b
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_ACCUMULATEPRODUCTSPASS
#define GEN_PASS_DEF_ACCUMULATEROWSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Adding rows in place must take at most one part in this many of the term that it spares.
constexpr int64_t kLeastGain = 3;

/// The two storages that `op` adds, whole and element for element.
SmallVector<Value> findTerms(GraphOp graph, Operation *op) {
  if (!Nest::describes(op) || op->getNumResults() != 1)
    return {};
  Nest nest = Nest::read(op);
  nest.simplify();
  nest.arrange(graph.getBounds());
  Linear flat{{1}, 0};
  // A sum of halves is taken in fp32, between casts.
  auto isCast = [](const Nest::Node &node) { return node.is<arith::ExtFOp, arith::TruncFOp>(); };
  auto nodes = llvm::filter_to_vector<4>(nest.nodes, std::not_fn(isCast));
  if (nodes.size() != 3 || nest.stores[0].at != flat || !nodes[2].is<arith::AddFOp>() ||
      nodes[2].operands[0] == nodes[2].operands[1])
    return {};
  Type type = getElementTypeOrSelf(op->getResult(0));
  if (nest.nodes.size() != (type.getIntOrFloatBitWidth() < 32 ? 6 : 3))
    return {};
  SmallVector<Value> terms;
  for (const Nest::Node &node : ArrayRef(nodes).drop_back()) {
    if (node.kind != Nest::Node::Kind::Load || node.at != flat)
      return {};
    Value term = getStorage(op->getOperand(node.id));
    if (getElementTypeOrSelf(term) != type || getLayout(term).getSpan() != nest.extents[0] ||
        getReaders(term).size() != 1)
      return {};
    terms.push_back(term);
  }
  return terms;
}

/// Replaces `add` by `term`, which a call makes, with that call made to add to `other`.
void accumulate(Operation *add, Value other, Value term, OpBuilder builder) {
  auto plain = term.getDefiningOp<CallOp>();
  RuleAttr rule = plain.describe();
  Value sum = viewAs(builder, other, getLayout(term));
  auto call = cast<CallOp>(builder.clone(*plain));
  call.getInputsMutable().assign(
      llvm::to_vector(llvm::concat<Value>(ValueRange(sum), plain.getInputs())));
  call.setCalleeAttr(rule.getAdding());
  call.setOut("out");
  call.setInPlace(true);
  // It is linear in the sum together with whatever the plain call was linear in.
  auto linear = llvm::map_to_vector(rule.getLinear(), [&](DenseI32ArrayAttr group) {
    SmallVector<int32_t> operands = {0};
    for (int32_t operand : group.asArrayRef())
      operands.push_back(operand + 1);
    return builder.getDenseI32ArrayAttr(operands);
  });
  // The pieces of a sum now add to what the piece before has left.
  SmallVector<FactorAttr> factors;
  for (FactorAttr factor : rule.getFactors()) {
    if (factor.getKind() != FactorKind::Reduced || rule.addsProducts())
      continue;
    SmallVector<int32_t> dims = {-1};
    llvm::append_range(dims, factor.getDims().asArrayRef());
    factors.push_back(FactorAttr::get(add->getContext(), FactorKind::Carried,
                                      builder.getDenseI32ArrayAttr(dims)));
  }
  call.setRuleAttr(
      RuleAttr::get(add->getContext(), rule.getKind(), rule.getTraits(), factors, linear));
  call.removeArgumentsAttr();
  if (ArrayAttr given = plain.getArgumentsAttr();
      given && !llvm::all_of(given, llvm::IsaPred<OperandAttr>)) {
    SmallVector<Attribute> arguments = {OperandAttr::get(add->getContext(), 0)};
    for (Attribute argument : given)
      arguments.push_back(argument.replace([](OperandAttr operand) {
        return OperandAttr::get(operand.getContext(), operand.getIndex() + 1);
      }));
    call.setArgumentsAttr(builder.getArrayAttr(arguments));
  }
  if (SizeAttr more = rule.getAddingWorkspace())
    call.setWorkspaceAttr(SizeAttr::get(add->getContext(), plain.getScratch() + more.getValue()));
  replaceStorage(builder, add->getResult(0), call.getResult(0));
}

/// The rule of the call that makes `term`, if that could add it to `other` in place.
RuleAttr findAdding(Value term, Value other) {
  auto call = term.getDefiningOp<CallOp>();
  bool canAdd = call && call.describe().getAdding() && call.isRepeatable() &&
                !isa<InputOp, TangentOp>(other.getDefiningOp());
  return canAdd ? call.describe() : RuleAttr();
}

/// Visits each sum of two terms that backward takes on the way to a gradient, with its earlier term
/// first. An activation's gradient is better summed by the kernel that reads it.
void visitSums(GraphOp graph, function_ref<void(Operation *, Value, Value)> visit) {
  DenseMap<Operation *, int> positions;
  for (Operation &op : *graph.getBody())
    positions.try_emplace(&op, positions.size());
  SmallVector<Value> pending;
  for (GradientOp gradient : graph.getOps<GradientOp>())
    pending.push_back(getStorage(gradient.getValue()));
  int end = positions.at(graph.getEndForward());
  while (!pending.empty()) {
    Operation *add = pending.pop_back_val().getDefiningOp();
    SmallVector<Value> terms = findTerms(graph, add);
    auto getPosition = [&](Value term) { return positions.at(term.getDefiningOp()); };
    std::ranges::sort(terms, {}, getPosition);
    if (terms.empty() || getPosition(terms[1]) < end)
      continue;
    pending.append(terms);
    visit(add, terms[0], terms[1]);
  }
  eraseDeadOps(graph);
}

struct AccumulateProductsPass : tide::impl::AccumulateProductsPassBase<AccumulateProductsPass> {
  void runOnOperation() override {
    if (failed(requireLinearLoads(getOperation(), getArgument())))
      return signalPassFailure();
    visitSums(getOperation(), [](Operation *add, Value earlier, Value later) {
      RuleAttr rule = findAdding(later, earlier);
      if (rule && rule.addsProducts() && getElementTypeOrSelf(later).getIntOrFloatBitWidth() >= 32)
        accumulate(add, earlier, later, OpBuilder(later.getDefiningOp()));
    });
  }
};

struct AccumulateRowsPass : tide::impl::AccumulateRowsPassBase<AccumulateRowsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    auto isWorthIt = [&](Value term, Value other) {
      RuleAttr rule = findAdding(term, other);
      SizeAttr more = rule ? rule.getAddingWorkspace() : SizeAttr();
      return more &&
             graph.bound(more.getValue()) <= graph.bound(getStorageBytes(term)) / kLeastGain;
    };
    visitSums(graph, [&](Operation *add, Value earlier, Value later) {
      if (isWorthIt(later, earlier))
        accumulate(add, earlier, later, OpBuilder(add));
      else if (isWorthIt(earlier, later))
        accumulate(add, later, earlier, OpBuilder(add));
    });
  }
};

} // namespace
