//===- DelayWaits.cpp - Let transfers overlap other work ------------------===//

#include "../Utils.h"
#include "lowtide/Transforms/Passes.h"

#include "llvm/ADT/MapVector.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_DELAYWAITSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Each transfer holds its operands and its results.
constexpr size_t kMaxInFlight = 2;

bool isWait(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  auto start = call && call.getNumResults() == 1 && !call.getInputs().empty()
                   ? getStorage(call.getInputs().front()).getDefiningOp<CallOp>()
                   : CallOp();
  return start && start.getPending() && !call.getPending();
}

struct DelayWaitsPass : tide::impl::DelayWaitsPassBase<DelayWaitsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    // By the result of each wait that has been passed: the wait, and then the views of that result.
    llvm::MapVector<Value, SmallVector<Operation *>> delayed;
    auto place = [&](Value result, Operation *next) {
      for (Operation *op : delayed.lookup(result))
        op->moveBefore(next);
      delayed.erase(result);
    };
    for (Operation &op : llvm::make_early_inc_range(*graph.getBody())) {
      if (auto view = dyn_cast<ViewOp>(op); view && delayed.contains(getStorage(view)))
        delayed[getStorage(view)].push_back(view);
      for (Value storage : getStoragesRead(&op))
        place(storage, &op);
      auto call = dyn_cast<CallOp>(op);
      size_t room = call && call.getPending() ? kMaxInFlight - 1 : delayed.size();
      while (delayed.size() > (isa<WriteOp, EndForwardOp, GradientOp>(op) ? 0 : room))
        place(delayed.front().first, &op);
      if (isWait(&op))
        delayed[op.getResult(0)] = {&op};
    }
  }
};

} // namespace
