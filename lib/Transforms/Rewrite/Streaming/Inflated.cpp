//===- Inflated.cpp - Large values that are made from small ones ----------===//

#include "Inflated.h"
#include "Cut.h"
#include "Large.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// A value is inflated if it has this many times the elements of each of its sources.
static constexpr int64_t kInflation = 64;
/// A slice is thin if its storage has this many times its elements.
static constexpr int64_t kThin = 8;
/// Each reader repeats the chain of ops behind an inflated value, so it must be short.
static constexpr int kLongestChain = 32;

void tide::keepTransientSources(GraphOp graph, Limits limits) {
  DenseSet<Value> needed;
  bool inBackward = true;
  for (Operation &op : llvm::reverse(*graph.getBody())) {
    auto isNeeded = [&](Value result) { return needed.contains(result); };
    inBackward &= !isa<EndForwardOp>(op);
    if (isa<ViewOp>(op) || (!inBackward && llvm::none_of(op.getResults(), isNeeded)))
      continue;
    for (Value read : getStoragesRead(&op))
      if (countElements(graph, read) > limits.large)
        needed.insert(read);
    auto call = dyn_cast<CallOp>(op);
    int64_t growth = call || limits.held > 0 ? kLeastGrowth : kInflation;
    for (OpOperand &operand : op.getOpOperands()) {
      Value source = getStorage(operand.get());
      if (!inBackward && isForwardOnly(source) && holdsScalars(source) &&
          (call ? isProduct(call) || call.canRunInPieces() : Nest::describes(&op)) &&
          getLayout(source).getDenseOrder() &&
          countElements(graph, source) <= countElements(graph, op.getResult(0)) / growth) {
        OpBuilder builder(&op);
        Value copy =
            buildCopy(builder, source.getLoc(), source, getLayout(source), getLayout(source));
        operand.set(viewLike(builder, operand.get(), copy));
      }
    }
  }
}

/// A call with any of these has been shown to depend on its operands' values, and not their places.
static bool takesAnyLayout(CallOp call) {
  RuleAttr rule = call.describe();
  return rule.getKind() == CallKind::Other &&
         (!call.allocatesResults() || !rule.getFactors().empty() || !rule.getLinear().empty());
}

void tide::copyThinSlices(GraphOp graph, int64_t limit) {
  for (CallOp call : graph.getOps<CallOp>()) {
    for (OpOperand &operand : call.getInputsMutable()) {
      Value slice = operand.get(), storage = getStorage(slice);
      const Layout &layout = getLayout(slice);
      int64_t elements = countElements(graph, storage);
      if (elements <= limit || graph.bound(product(layout.sizes)) > elements / kThin ||
          layout.isEmpty() || isa<InputOp, TangentOp>(storage.getDefiningOp()) ||
          !holdsScalars(slice) || isReinterpreted(slice) || !takesAnyLayout(call))
        continue;
      OpBuilder builder(call);
      operand.set(buildCopy(builder, call.getLoc(), storage, layout,
                            getDenseLike(graph, layout.sizes, layout)));
    }
  }
}

/// Maps each inflated storage to the number of ops behind it. Those compute element by element, so
/// a copy has the same bits however it is tiled.
static DenseMap<Value, int> findInflated(GraphOp graph, int64_t limit) {
  DenseMap<Value, int> chains;
  for (Operation &op : *graph.getBody()) {
    if (!Nest::describes(&op) || op.getNumResults() != 1)
      continue;
    int64_t elements = countElements(graph, op.getResult(0));
    int chain = 1;
    for (Value read : getStoragesRead(&op)) {
      bool isSmall = !isForwardOnly(read) && countElements(graph, read) <= elements / kInflation;
      chain += chains.lookup_or(read, isSmall ? 0 : kLongestChain);
    }
    if (elements > limit && chain <= kLongestChain && Nest::read(&op).reduced == 0)
      chains[op.getResult(0)] = chain;
  }
  return chains;
}

void tide::copyInflatedToReaders(GraphOp graph, int64_t limit) {
  DenseMap<Value, int> inflated = findInflated(graph, limit);
  auto isInflated = [&](Value storage) { return inflated.contains(storage); };
  auto isCopied = [&](Operation *, Value storage) { return isInflated(storage); };
  Recomputer recomputer(isCopied);
  for (Operation &op : *graph.getBody()) {
    if (isa<EndForwardOp>(op))
      recomputer = Recomputer(isCopied);
    if (isa<ViewOp, EndForwardOp, GradientOp, WriteOp>(op) ||
        llvm::any_of(op.getResults(), isInflated))
      continue;
    recomputer.feed(&op);
    if (isProduct(&op))
      recomputer = Recomputer(isCopied);
  }
}
