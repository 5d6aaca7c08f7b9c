//===- Rematerialize.cpp - Make a graph follow a schedule -----------------===//
//
// A value that is cheap to make and long to keep is better freed and made
// again. Which values those are is for tide-search to decide, since it sees all
// the variants of a graph and the budget. This pass checks that decision and
// writes the graph again in the order found.
//
// Run by itself, the pass has no decision yet, and asks tide-search for one.
//
//===----------------------------------------------------------------------===//

#include "../Remarks.h"
#include "../Utils.h"
#include "Rematerializer.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_REMATERIALIZEPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

void reportEvictions(const Remarks &remarks, ArrayRef<Rematerializer::Eviction> evictions) {
  int64_t bytes = 0, recomputations = 0;
  for (const Rematerializer::Eviction &eviction : evictions) {
    remarks.passed(eviction.loc, "Evicted",
                   Twine(eviction.bytes) + " bytes are freed early and made " +
                       Twine(eviction.recomputations + 1) + " times");
    bytes += eviction.bytes;
    recomputations += eviction.recomputations;
  }
  remarks.statistics(
      {{"Evicted", evictions.size()}, {"EvictedBytes", bytes}, {"Recomputations", recomputations}});
}

struct RematerializePass : tide::impl::RematerializePassBase<RematerializePass> {
  LogicalResult follow(GraphOp graph, const PickedSchedule &picked) {
    Rematerializer &rematerializer = *picked.rematerializer;
    const planning::Schedule &schedule = *picked.schedule;
    if (auto fault = planning::checkSchedule(rematerializer.getProblem(), schedule))
      return emitError(graph.getLoc(), "the schedule is wrong: ") << *fault;
    reportEvictions(Remarks(graph, getArgument()), rematerializer.findEvictions(schedule.sequence));
    rematerializer.apply(schedule.sequence);
    graph.setSeconds(APFloat(schedule.seconds));
    if (schedule.overlapBytes > 0)
      graph->setDiscardableAttr(kCeilingAttrName,
                                Builder(graph).getI64IntegerAttr(schedule.peakBytes));
    graph.removeHostBytesAttr();
    graph.removePeakBytesAttr();
    graph.removeBudgetBytesAttr();
    return success();
  }

  void runOnOperation() override {
    auto picked = getCachedAnalysis<PickedSchedule>();
    if (!picked)
      emitError(getOperation().getLoc(),
                "tide-rematerialize runs only within tide-search, which picks its schedule");
    if (!picked || failed(follow(getOperation(), *picked)))
      signalPassFailure();
  }
};

} // namespace
