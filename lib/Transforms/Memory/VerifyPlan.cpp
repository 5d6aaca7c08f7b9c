//===- VerifyPlan.cpp - Check a finished plan -----------------------------===//
//
// A wrong plan does not crash: it trains on overwritten values. So this pass
// simulates the plan as the executor would run it, tracking which value each
// piece of memory holds. It deliberately uses neither the liveness analysis nor
// anything else that made the plan. A wait reads both ends of its copy, so memory
// that is reused while a copy is in flight shows there.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

namespace lowtide::tide {
#define GEN_PASS_DEF_VERIFYPLANPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Simulates a plan op by op, and stops at the first one that is wrong.
class PlanVerifier {
public:
  explicit PlanVerifier(GraphOp graph) : graph(graph) {}

  LogicalResult run() {
    for (Operation &op : *graph.getBody())
      if (failed(checkReads(&op)) || failed(simulate(&op)))
        return failure();
    for (auto &[handle, memory] : memories)
      if (!memory.released)
        return handle.getDefiningOp()->emitOpError("is never released");
    if (graph.getPeakBytes().value_or(peak) != static_cast<uint64_t>(peak))
      return emitError(graph.getLoc(), "the plan peaks at ")
             << peak << " bytes, not at its peak_bytes";
    if (graph.getBudgetBytes().value_or(peak) < static_cast<uint64_t>(peak))
      return emitError(graph.getLoc(), "the plan peaks at ") << peak << " bytes, over its budget";
    pinned += mostRemote * largestRemote;
    uint64_t stated = graph.getHostBytes().value_or(pinned);
    if (stated > graph.getHostBudget().value_or(stated) ||
        (mostRemote > 0 ? std::cmp_greater(pinned, stated) : std::cmp_not_equal(pinned, stated)))
      return emitError(graph.getLoc(), "the plan pins ")
             << pinned << " bytes, which is not its host_bytes or is over its host_budget";
    graph.setPeakBytes(peak);
    return success();
  }

private:
  /// A buffer, a segment, an input or a tangent.
  struct Memory {
    Size capacity;
    int64_t counted = 0; ///< What it adds to the peak.
    Value content;
    bool released = false, handedOver = false;
    int liveSlots = 0;                     ///< Only a segment has slots.
    std::map<uint64_t, SlotOp> slotsByEnd; ///< The live slots that have bytes.
  };

  void open(Value handle, const Size &capacity, bool counts, Value content = {}) {
    int64_t counted = counts ? alignUp(graph.bound(capacity)) : 0;
    memories[handle] = {capacity, counted, content};
    live += counted;
  }

  static Value getHandle(Value buffer) {
    auto donate = buffer.getDefiningOp<DonateOp>();
    return donate ? donate.getInput() : buffer;
  }

  LogicalResult checkReads(Operation *op) {
    for (Value storage : getStoragesRead(op)) {
      const Memory &memory = memories[homes.lookup(storage)];
      if (memory.released)
        return op->emitOpError("reads a value after its release");
      auto write = dyn_cast<WriteOp>(op);
      if (memory.content != storage && !(write && write.getTarget() == storage))
        return op->emitOpError("reads a value that has been overwritten");
    }
    return success();
  }

  /// Whether result `index` of `op` may replace `storage`, which `op` reads.
  static bool isElementwise(Operation *op, unsigned index, Value storage) {
    if (auto call = dyn_cast<CallOp>(op))
      return call.getInPlace() && getStorage(call.getInputs()[0]) == storage &&
             call.getInputs()[0].getType() == call.getResult(0).getType() &&
             getLayout(call.getInputs()[0]) == getLayout(call.getResult(0)) &&
             llvm::count(llvm::map_range(call.getInputs(), getStorage), storage) == 1;
    auto kernel = dyn_cast<KernelOp>(op);
    if (!kernel)
      return false;
    StoreOp store = *llvm::find_if(kernel.getOps<StoreOp>(),
                                   [&](StoreOp store) { return store.getOutput() == index; });
    return getLayout(op->getResult(index)).getSpan() == product(kernel.getSpace()) &&
           llvm::none_of(
               kernel.getOps<GatherOp>(),
               [&](GatherOp op) { return kernel.getInputs()[op.getInput()] == storage; }) &&
           llvm::all_of(kernel.getOps<LoadOp>(), [&](LoadOp load) {
             return kernel.getInputs()[load.getInput()] != storage ||
                    (load.getAt() == store.getAt() &&
                     getElementBytes(load.getType()) ==
                         getElementBytes(store.getValue().getType()));
           });
  }

  LogicalResult fill(ComputeOpInterface op, OpResult result) {
    Value handle = getHandle(op.getBuffers()[result.getResultNumber()]);
    Memory &memory = memories[handle];
    auto buffer = handle.getDefiningOp<BufferOp>();
    bool adopts = buffer && buffer.getOwnership() == Ownership::Adopted && !memory.content;
    if (memory.released || memory.handedOver)
      return op.emitOpError("writes to a buffer that the plan no longer holds");
    if (!getStorageBytes(result).isAtMost(memory.capacity))
      return op.emitOpError("writes ")
             << getStorageBytes(result).str() << " bytes to a buffer of " << memory.capacity.str();
    auto slot = handle.getDefiningOp<SlotOp>();
    auto segment = slot ? slot.getSegment().getDefiningOp<SegmentOp>() : nullptr;
    bool isRemote = buffer && buffer.getOwnership() == Ownership::Host;
    if (isRemote && !isa<CallOp>(op))
      return buffer.emitOpError("has no place in memory");
    if ((isRemote || (segment && segment.getHost())) != isOnHost(result))
      return op.emitOpError("must write to a segment on the host exactly if it copies there");
    if (adopts != op.allocatesResults())
      return op.emitOpError("must fill a new adopted buffer exactly if it allocates its results");
    if (memory.content && (memory.content.getDefiningOp() == op ||
                           (llvm::is_contained(getStoragesRead(op), memory.content) &&
                            !isElementwise(op, result.getResultNumber(), memory.content))))
      return op.emitOpError("overwrites a value that it still needs");
    memory.content = result;
    homes[result] = handle;
    return success();
  }

  LogicalResult compute(ComputeOpInterface op) {
    if (op.getBuffers().size() != op->getNumResults())
      return op.emitOpError("has no buffers");
    for (OpResult result : op->getResults())
      if (failed(fill(op, result)))
        return failure();
    if (auto stream = dyn_cast<StreamOp>(*op)) {
      if (failed(PlanVerifier(stream.getGraph()).run()))
        return failure();
      if (stream.getGraph().getPeakBytes() > stream.getWorkspace())
        return op.emitOpError("has a graph that peaks above its workspace");
    }
    peak = std::max(peak, live + graph.bound(op.getScratch()));
    return success();
  }

  uint64_t getEnd(SlotOp slot) { return slot.getOffset() + graph.bound(slot.getBytes()); }
  bool hasBytes(SlotOp slot) { return graph.bound(slot.getBytes()) > 0; }

  LogicalResult place(SlotOp slot) {
    Memory &segment = memories[slot.getSegment()];
    if (segment.released || slot.getOffset() % kAlignment != 0 ||
        graph.bound(slot.getBytes()) < 0 ||
        getEnd(slot) > static_cast<uint64_t>(segment.capacity.getConstant()))
      return slot.emitOpError("is not an aligned range of a live segment");
    if (hasBytes(slot)) {
      auto next = segment.slotsByEnd.upper_bound(slot.getOffset());
      if (next != segment.slotsByEnd.end() && next->second.getOffset() < getEnd(slot))
        return slot.emitOpError("overlaps a live slot").attachNote(next->second.getLoc())
               << "this one";
      segment.slotsByEnd.emplace(getEnd(slot), slot);
    }
    ++segment.liveSlots;
    open(slot, slot.getBytes(), /*counts=*/false);
    return success();
  }

  LogicalResult release(ReleaseOp op) {
    Value handle = op.getSubject();
    if (!memories.contains(handle) || std::exchange(memories[handle].released, true))
      return op.emitOpError("releases something that the plan does not hold");
    Memory &memory = memories[handle];
    if (memory.liveSlots > 0)
      return op.emitOpError("releases a segment that has live slots");
    if (auto input = handle.getDefiningOp<InputOp>();
        input && !input.getDonated() && memory.content != handle)
      return op.emitOpError("gives back an input that has been overwritten");
    if (auto slot = handle.getDefiningOp<SlotOp>()) {
      Memory &segment = memories[slot.getSegment()];
      --segment.liveSlots;
      if (hasBytes(slot))
        segment.slotsByEnd.erase(getEnd(slot));
    }
    live -= memory.handedOver ? 0 : memory.counted;
    return success();
  }

  LogicalResult escape(Operation *op) {
    for (Value storage : getStoragesRead(op)) {
      if (homes.lookup(storage).getDefiningOp<SlotOp>())
        return op->emitOpError("lets a value escape from the arena");
      Memory &memory = memories[homes.lookup(storage)];
      if (auto gradient = dyn_cast<GradientOp>(op)) {
        memory.handedOver = true;
        consumed += gradient.getConsumed() ? memory.counted : 0;
        consumedRemote += gradient.getConsumed() && isOnHost(storage) ? 1 : 0;
        peak = std::max(peak, live + static_cast<int64_t>(gradient.getWorkspace()));
      }
    }
    if (auto end = dyn_cast<EndForwardOp>(op))
      for (Value storage : end.getKeptStorages())
        memories[homes.lookup(storage)].handedOver = true;
    peak = std::max(peak, live);
    return success();
  }

  LogicalResult receive(Value tensor, bool counts, bool copied) {
    open(tensor, getStorageBytes(tensor), counts, tensor);
    homes[tensor] = tensor;
    peak = std::max(peak, live + (copied ? memories[tensor].counted : 0));
    return success();
  }

  LogicalResult simulate(Operation *op) {
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](InputOp input) { return receive(input, /*counts=*/false, /*copied=*/false); })
        .Case([&](TangentOp tangent) {
          return receive(tangent, /*counts=*/true, tangent.getRelaid());
        })
        .Case([&](BufferOp buffer) -> LogicalResult {
          if (buffer.getOwnership() == Ownership::Arena || graph.bound(buffer.getBytes()) < 0)
            return buffer.emitOpError("has no place in memory");
          bool isRemote = buffer.getOwnership() == Ownership::Host;
          open(buffer, buffer.getBytes(), /*counts=*/!isRemote);
          if (isRemote) {
            mostRemote = std::max(mostRemote, ++remote);
            largestRemote = std::max(largestRemote, alignUp(graph.bound(buffer.getBytes())));
          }
          return success();
        })
        .Case([&](SegmentOp segment) {
          open(segment, static_cast<int64_t>(segment.getBytes()), /*counts=*/!segment.getHost());
          pinned += segment.getHost() ? static_cast<int64_t>(segment.getBytes()) : 0;
          return success();
        })
        .Case([&](DonateOp donate) -> LogicalResult {
          auto input = donate.getInput().getDefiningOp<InputOp>();
          if (!input || !(input.getDonated() || isWritten(input)))
            return donate.emitOpError("takes what is neither a donated nor a written input");
          return success();
        })
        .Case([&](WriteOp write) {
          memories[write.getTarget()].content = write.getTarget();
          return success();
        })
        .Case([&](EndStageOp) {
          live -= std::exchange(consumed, 0);
          remote -= std::exchange(consumedRemote, 0);
          return success();
        })
        .Case([&](SlotOp slot) { return place(slot); })
        .Case([&](ReleaseOp op) { return release(op); })
        .Case([&](ComputeOpInterface op) { return compute(op); })
        .Case<EndForwardOp, GradientOp>([&](Operation *op) { return escape(op); })
        .Case<linalg::GenericOp, PadOp, EmptyOp>(
            [](Operation *op) { return op->emitOpError("has not been fused into a kernel"); })
        .Default(success());
  }

  GraphOp graph;
  llvm::MapVector<Value, Memory> memories;
  DenseMap<Value, Value> homes; // The memory in which each storage was put.
  int64_t live = 0, peak = 0, pinned = 0;
  int64_t consumed = 0; // The part of `live` that goes when this stage ends.
  // The gradients that are made on the host. Each may get a block as large as the largest.
  int64_t remote = 0, consumedRemote = 0, mostRemote = 0, largestRemote = 0;
};

struct VerifyPlanPass : tide::impl::VerifyPlanPassBase<VerifyPlanPass> {
  void runOnOperation() override {
    // Only a missing peak is written, so there is otherwise nothing to verify again.
    if (getOperation().getPeakBytes())
      markAllAnalysesPreserved();
    if (failed(PlanVerifier(getOperation()).run()))
      signalPassFailure();
  }
};

} // namespace
