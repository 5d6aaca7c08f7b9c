//===- Liveness.cpp - When each storage and buffer is live ----------------===//

#include "lowtide/Analysis/Liveness.h"

#include <numeric>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

bool Liveness::isStep(Operation *op) {
  return !isa<InputOp, ViewOp, EmptyOp, EndStageOp, BufferOp, DonateOp, SegmentOp, SlotOp,
              ReleaseOp>(op);
}

Liveness::Liveness(Operation *graph) {
  SmallVector<Value> consumed, kept;
  auto letGo = [&](SmallVector<Value> &given) {
    for (Value storage : std::exchange(given, {}))
      storages[storage].kept = static_cast<int>(steps.size()) - 1;
  };
  for (Operation &op : *cast<GraphOp>(graph).getBody()) {
    if (auto gradient = dyn_cast<GradientOp>(op))
      (gradient.getConsumed() ? consumed : kept).push_back(getStorage(gradient.getValue()));
    if (isa<EndStageOp>(op))
      letGo(consumed);
    if (auto input = dyn_cast<InputOp>(op))
      storages[input] = {};
    if (!isStep(&op))
      continue;
    int step = static_cast<int>(steps.size());
    steps.push_back(&op);
    if (auto end = dyn_cast<EndForwardOp>(op)) {
      endOfForward = step;
      kept.append(end.getKeptStorages());
    }
    for (Value storage : getStoragesRead(&op)) {
      Range &range = storages[storage];
      range.last = step;
      range.isOutput |= isa<EndForwardOp>(op);
      range.isGradient |= isa<GradientOp>(op);
    }
    for (Value result : op.getResults())
      storages[result] = {step, step};
  }
  letGo(consumed);
  letGo(kept);
  for (auto &[storage, range] : storages) {
    if (Value buffer = getBuffer(storage)) {
      Range &whole = buffers.insert({buffer, range}).first->second;
      whole.last = std::max(whole.last, range.last);
      whole.isOutput |= range.isOutput;
      whole.isGradient |= range.isGradient;
      whole.kept = std::max(whole.kept, range.kept);
    }
  }
}

const Liveness::Range &Liveness::getRange(Value value) const {
  return isa<BufferType>(value.getType()) ? buffers.find(value)->second
                                          : storages.find(getStorage(value))->second;
}

Value tide::getBuffer(Value storage) {
  auto compute = storage.getDefiningOp<ComputeOpInterface>();
  if (!compute || compute.getBuffers().empty())
    return {};
  return compute.getBuffers()[cast<OpResult>(storage).getResultNumber()];
}

int64_t tide::getPlannedBytes(GraphOp graph, Value storage) {
  return alignUp(graph.bound(getStorageBytes(storage)));
}

bool tide::isRemoteGradient(Value storage) {
  return storage.getDefiningOp<CallOp>() && isOnHost(storage);
}

int64_t tide::getDeviceBytes(GraphOp graph, Value storage) {
  return isRemoteGradient(storage) ? 0 : getPlannedBytes(graph, storage);
}

int64_t tide::getRemoteGradientRoom(GraphOp graph) {
  // A consumed gradient waits for the last read of its weight, which is within its layer.
  constexpr int64_t kMostWaiting = 4;
  int64_t largest = 0, consumed = 0, kept = 0;
  for (GradientOp gradient : graph.getOps<GradientOp>()) {
    if (Value storage = getStorage(gradient.getValue()); isRemoteGradient(storage)) {
      largest = std::max(largest, getPlannedBytes(graph, storage));
      ++(gradient.getConsumed() ? consumed : kept);
    }
  }
  return largest * (std::min(consumed, kMostWaiting) + kept);
}

std::vector<int64_t> tide::getHeldBytes(GraphOp graph, const Liveness &liveness) {
  std::vector<int64_t> held(liveness.getSteps().size() + 1);
  auto hold = [&](const Liveness::Range &range, int64_t bytes) {
    held[range.first] += bytes;
    held[std::max(range.last, range.kept) + 1] -= bytes;
  };
  for (auto [step, op] : llvm::enumerate(liveness.getSteps())) {
    hold({static_cast<int>(step), static_cast<int>(step)}, getScratchBytes(graph, op));
    if (auto tangent = dyn_cast<TangentOp>(op))
      hold(liveness.getRange(tangent), getPlannedBytes(graph, tangent));
  }
  for (auto &[value, range] : liveness.getBuffers())
    if (auto buffer = value.getDefiningOp<BufferOp>();
        buffer && buffer.getOwnership() != Ownership::Host)
      hold(range, alignUp(std::max<int64_t>(graph.bound(buffer.getBytes()), 0)));
  std::partial_sum(held.begin(), held.end(), held.begin());
  held.pop_back();
  return held;
}

int64_t tide::getScratchBytes(GraphOp graph, Operation *op) {
  if (auto tangent = dyn_cast<TangentOp>(op))
    return tangent.getRelaid() ? getPlannedBytes(graph, tangent) : 0;
  if (auto gradient = dyn_cast<GradientOp>(op))
    return static_cast<int64_t>(gradient.getWorkspace());
  auto compute = dyn_cast<ComputeOpInterface>(op);
  return compute ? graph.bound(compute.getScratch()) : 0;
}
