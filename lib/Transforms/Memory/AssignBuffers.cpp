//===- AssignBuffers.cpp - Give each result a buffer ----------------------===//
//
// A result that overwrites a dying operand needs no memory of its own, and the
// schedule's peak has counted on that. This pass first chooses a donor for every
// result that can have one, and then gives the others new buffers: a place in the
// arena, or an allocation of their own if they leave the graph. So does one whose
// size depends on data, since a segment could only hold it at its bound.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Dialect/DataSizes.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_ASSIGNBUFFERSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// For each input that forward stores into, the last step before that to read it.
DenseMap<Value, int> findLastReadsOfOldValues(const Liveness &liveness) {
  DenseMap<Value, int> latest, beforeWrite;
  for (auto [step, op] : llvm::enumerate(liveness.getSteps())) {
    if (auto write = dyn_cast<WriteOp>(op))
      beforeWrite[write.getTarget()] = latest.lookup_or(write.getTarget(), -1);
    for (Value storage : getStoragesRead(op))
      latest[storage] = static_cast<int>(step);
  }
  return beforeWrite;
}

/// The input that forward will store all of `result` into, element for element,
/// if nothing needs `result` after that.
Value findUpdated(Value result, const Liveness &liveness) {
  auto write = dyn_cast<WriteOp>(liveness.getSteps()[liveness.getRange(result).last]);
  if (!write || getStorage(write.getSource()) != result)
    return {};
  Value input = write.getTarget();
  bool isSame = input.getDefiningOp()->isBeforeInBlock(result.getDefiningOp()) &&
                getLayout(write.getSource()) == getLayout(input) &&
                getLayout(input).getDenseOrder() &&
                getStorageBytes(result) == getStorageBytes(input);
  return isSame ? input : Value();
}

/// For each result that reuses memory, the storage whose memory it is.
DenseMap<Value, Value> chooseDonors(const Liveness &liveness) {
  DenseMap<Value, Value> donors;
  DenseMap<Value, int> lastOldReads = findLastReadsOfOldValues(liveness);
  for (auto [index, op] : llvm::enumerate(liveness.getSteps())) {
    auto compute = dyn_cast<ComputeOpInterface>(op);
    if (!compute || compute.allocatesResults() || isa<CopyOp>(op))
      continue;
    int step = static_cast<int>(index);
    Value addend = findAddend(op);
    for (Value result : op->getResults()) {
      Value input = findUpdated(result, liveness);
      if (input && lastOldReads.at(input) < step + (addend == input ? 1 : 0))
        donors[result] = input;
      else if (addend && liveness.getRange(addend).diesAt(step) &&
               addend.getDefiningOp<ComputeOpInterface>())
        donors[result] = addend;
    }
    auto kernel = dyn_cast<KernelOp>(op);
    if (!kernel)
      continue;
    // An operand that is listed twice must pass the test under both numbers.
    Nest nest = Nest::read(kernel);
    OperandRange inputs = kernel.getInputs();
    nest.renameBuffers(
        [&](int operand) {
          return static_cast<int>(llvm::find(inputs, inputs[operand]) - inputs.begin());
        },
        [](int result) { return result; });
    auto pairs =
        findInPlacePairs(nest, [&](int operand) { return getStorageBytes(inputs[operand]); });
    DenseSet<Value> taken;
    auto donate = [&](function_ref<bool(Value, Value)> allows) {
      for (auto [store, operand] : pairs) {
        Value result = kernel.getResult(store), donor = inputs[operand];
        if (!donors.contains(result) && allows(result, donor) && taken.insert(donor).second)
          donors[result] = donor;
      }
    };
    donate([&](Value result, Value donor) {
      return findUpdated(result, liveness) == donor && lastOldReads.at(donor) == step;
    });
    donate([&](Value, Value donor) {
      auto input = donor.getDefiningOp<InputOp>();
      return liveness.getRange(donor).diesAt(step) && !donor.getDefiningOp<TangentOp>() &&
             (!input || (input.getDonated() && !liveness.getRange(donor).isOutput));
    });
  }
  return donors;
}

struct AssignBuffersPass : tide::impl::AssignBuffersPassBase<AssignBuffersPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireFused(graph, getArgument())))
      return signalPassFailure();
    for (Operation &op : *graph.getBody()) {
      if (isa<BufferOp, DonateOp, SlotOp, ReleaseOp>(op)) {
        op.emitError() << getArgument() << " must run before buffers and releases are added";
        return signalPassFailure();
      }
    }
    Liveness liveness(graph);
    DataSizes dataSizes(graph);
    DenseMap<Value, Value> donors = chooseDonors(liveness);
    for (ComputeOpInterface op : graph.getOps<ComputeOpInterface>()) {
      OpBuilder builder(op);
      SmallVector<Value> buffers;
      for (Value result : op->getResults()) {
        Value donor = donors.lookup(result);
        Value buffer = donor ? getBuffer(donor) : Value();
        if (donor && !buffer)
          buffer = DonateOp::create(builder, op.getLoc(), donor);
        Ownership placed = isOnHost(result) ? Ownership::Host : Ownership::Arena;
        if (!buffer)
          buffer = BufferOp::create(builder, op.getLoc(),
                                    op.allocatesResults() ? Ownership::Adopted : placed,
                                    getStorageBytes(result));
        auto allocation = buffer.getDefiningOp<BufferOp>();
        if (allocation && allocation.getOwnership() == Ownership::Arena &&
            (liveness.getRange(result).escapes() || dataSizes.dependsOnData(allocation.getBytes())))
          allocation.setOwnership(Ownership::Owned);
        buffers.push_back(buffer);
      }
      op.getBuffersMutable().assign(buffers);
    }
  }
};

} // namespace
