//===- StageBackward.cpp - Hand over gradients as they are finished -------===//
//
// If backward returned all its gradients at the end, accumulation would hold a
// second full set of them, and no hook could run until then. So each gradient is
// handed over as soon as nothing reads it or its weight any more, and backward is
// cut into stages, each of which becomes an autograd node.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_STAGEBACKWARDPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

struct StageBackwardPass : tide::impl::StageBackwardPassBase<StageBackwardPass> {
  using Base::Base;

  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireValues(graph, getArgument())))
      return signalPassFailure();

    DenseMap<uint32_t, Value> inputs;
    DenseMap<Value, Operation *> lastTouch;
    SmallVector<Operation *> steps;
    for (Operation &op : *graph.getBody()) {
      if (auto input = dyn_cast<InputOp>(op))
        inputs[input.getIndex()] = input;
      if (!Liveness::isStep(&op) || isa<GradientOp>(op))
        continue;
      steps.push_back(&op);
      for (Value storage : getStoragesRead(&op))
        lastTouch[storage] = &op;
      for (Value storage : op.getResults())
        lastTouch[storage] = &op;
    }

    DenseMap<Operation *, SmallVector<GradientOp>> finished;
    for (GradientOp gradient : graph.getOps<GradientOp>()) {
      Operation *last = lastTouch.at(getStorage(gradient.getValue()));
      Operation *inputRead = lastTouch.lookup(inputs.at(gradient.getIndex()));
      finished[inputRead && last->isBeforeInBlock(inputRead) ? inputRead : last].push_back(
          gradient);
    }

    OpBuilder builder(&getContext());
    int64_t waiting = 0;
    for (Operation *step : steps) {
      builder.setInsertionPointAfter(step);
      // The caller applies a gradient when its stage ends, and a workspace is counted at once.
      bool hasWorkspace = false;
      for (GradientOp gradient : finished.lookup(step)) {
        Value storage = getStorage(gradient.getValue());
        GradientOp::create(builder, gradient.getLoc(), gradient.getIndex(),
                           viewLike(builder, gradient.getValue(), storage), gradient.getConsumed(),
                           gradient.getWorkspace());
        hasWorkspace |= gradient.getWorkspace() > 0 || isRemoteGradient(storage);
        waiting += getPlannedBytes(graph, storage);
      }
      if (waiting > 0 && (waiting >= stageBytes || hasWorkspace) && step != steps.back()) {
        EndStageOp::create(builder, step->getLoc());
        waiting = 0;
      }
    }
    for (auto &[step, gradients] : finished)
      for (GradientOp gradient : gradients)
        gradient.erase();
    eraseDeadOps(graph);
  }
};

} // namespace
