//===- Search.cpp - Choose among variants and schedules by a budget -------===//
//
// No single order of passes suits every budget: streaming and recomputation pay
// only when memory is short, and the true peak is known only after placement.
// So this pass drives the others, and rewrites nothing itself:
//
//   graph --forms, streaming, preparation, alternatives--> variants
//         --one search over them all--------------> frontier of peak and time
//         --the budget----------------------------> a variant and a schedule
//         --tide-rematerialize, placement---------> plan
//
// If the plan overshoots a size, the next schedule on the frontier is placed.
// Every phase goes through `runPipeline`, so MLIR's printing and timing see it.
//
//===----------------------------------------------------------------------===//

#include "Remarks.h"
#include "Schedule/ProblemFile.h"
#include "Schedule/Rematerializer.h"
#include "Utils.h"
#include "Variants.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Planning/Budget.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/Verifier.h"

#include <deque>

namespace lowtide::tide {
#define GEN_PASS_DEF_SEARCHPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using planning::Budget;
using planning::Schedule;

namespace {

/// The scheduling problem of each variant, and the best trades of peak against time among them.
struct SearchSpace {
  SearchSpace(ArrayRef<Variant> variants, const planning::Device &device) {
    for (const Variant &variant : variants)
      problems.push_back(&rematerializers.emplace_back(*variant.graph, device).getProblem());
  }

  std::deque<Rematerializer> rematerializers;
  SmallVector<const planning::ScheduleProblem *> problems;
  planning::Frontier frontier;
};

planning::EagerStep describeEager(GraphOp plain, const planning::Device &device) {
  planning::EagerStep eager{.seconds = getEagerSeconds(plain, device)};
  if (SizeAttr peak = plain.getEagerPeakAttr())
    eager.peakBytes = plain.bound(peak.getValue());
  return eager;
}

/// Lists on `plan` all that the budget chose among, for a caller that shares a budget among graphs.
void recordFrontier(GraphOp plan, const SearchSpace &space) {
  auto library = static_cast<int64_t>(plan.getLibraryBytes());
  plan.setFrontierBytes(llvm::map_to_vector(
      space.frontier, [&](const Schedule &point) { return point.peakBytes + library; }));
  plan.setFrontierSeconds(
      llvm::map_to_vector(space.frontier, [](const Schedule &point) { return point.seconds; }));
  plan.setFrontierSaved(llvm::map_to_vector(space.frontier, [&](const Schedule &point) {
    return space.rematerializers[point.problem].getSavedBytes(point.sequence);
  }));
}

/// Adds to each peak the most that waiting gradients can, and keeps the schedules that still gain.
void chargeForWaitingGradients(SearchSpace &space) {
  planning::Frontier kept;
  for (Schedule &point : space.frontier) {
    int64_t bytes = space.rematerializers[point.problem].countGradientsHeldBack(point.sequence);
    point.peakBytes += bytes;
    point.overlapBytes += bytes;
    if (kept.empty() || point.peakBytes < kept.back().peakBytes)
      kept.push_back(std::move(point));
  }
  space.frontier = std::move(kept);
}

OpPassManager makePipeline(std::unique_ptr<Pass> pass) {
  OpPassManager pipeline(GraphOp::getOperationName());
  pipeline.addPass(std::move(pass));
  return pipeline;
}

class SearchPass : public tide::impl::SearchPassBase<SearchPass> {
public:
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    for (const auto *phase : {&forms, &preparation, &alternatives, &placement})
      for (const OpPassManager &pipeline : *phase)
        pipeline.getDependentDialects(registry);
  }

  void runOnOperation() override {
    if (failed(plan(getOperation())))
      signalPassFailure();
  }

private:
  LogicalResult plan(GraphOp graph) {
    std::optional<Budget> goal = Budget::parse(budget);
    if (!goal)
      return withOutcome(emitError(graph.getLoc(), "invalid budget \""), {Outcome::Kind::Usage})
             << budget << "\"; give auto, lean, min, or a size such as 1048576, 800MB or 12GiB";
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return failure();

    for (CopyOp copy : graph.getOps<CopyOp>())
      return copy.emitError() << getArgument() << " must run before copies are added";

    Variants variants(graph, getAnalysisManager(),
                      [this](OpPassManager &pipeline, GraphOp variant) {
                        return runPipeline(pipeline, variant);
                      });
    if (failed(variants.make({{streamLimit, streamHeld}, *forms, *preparation, *alternatives})))
      return failure();
    // Placement may drop the variant that was picked, and the search then starts again without it.
    do {
      if (Variant *winner = search(variants, *goal, *device)) {
        variants.replaceOriginalBy(*winner);
        return success();
      }
    } while (variants.removeDropped());
    return failure();
  }

  /// Returns the variant that `goal` picks, scheduled and placed, or null after a failure.
  Variant *search(Variants &variants, Budget goal, const planning::Device &device) {
    GraphOp graph = getOperation();
    planning::EagerStep eager = describeEager(*variants.getAll().front().graph, device);
    SearchSpace space(variants.getAll(), device);
    if (failed(saveProblemIfAsked(*space.problems.front())))
      return nullptr;
    space.frontier = planning::solveFrontier(space.problems);
    chargeForWaitingGradients(space);

    // What the libraries hold counts against a size, but is no part of any schedule.
    auto library = static_cast<int64_t>(graph.getLibraryBytes());
    Budget own{goal.kind, goal.bytes - library};
    const Schedule *placed = nullptr;
    int64_t placements = 0;
    std::optional<int64_t> peak =
        planning::placeSchedule(space.frontier, own, eager, [&](const Schedule &schedule) {
          if (placed)
            space.rematerializers[placed->problem].undo();
          placed = &schedule;
          ++placements;
          return place(variants, space.rematerializers[schedule.problem], schedule);
        });
    if (!peak)
      return nullptr;
    if (own.kind == Budget::Kind::Bytes && *peak > own.bytes) {
      withOutcome(emitError(graph.getLoc(), "the budget of "),
                  {Outcome::Kind::OverBudget, goal.bytes, *peak + library})
          << goal.bytes << " bytes cannot be met; the smallest that can is " << *peak + library
          << " bytes";
      return nullptr;
    }

    Variant &winner = variants.getAll()[placed->problem];
    recordFrontier(*winner.graph, space);
    if (eager.seconds)
      winner.graph->setEagerSeconds(APFloat(*eager.seconds));
    if (own.kind == Budget::Kind::Bytes)
      winner.graph->setBudgetBytes(own.bytes);

    Remarks remarks(graph, getArgument());
    remarks.passed(graph.getLoc(), "Picked",
                   "the variant '" + winner.getName() + "', which peaks at " + Twine(*peak) +
                       " bytes");
    remarks.statistics({{"Variants", variants.getAll().size()},
                        {"Schedules", space.frontier.size()},
                        {"Placements", placements}});
    return &winner;
  }

  /// Makes the variant that `schedule` is for follow it, places that, and returns its true peak.
  std::optional<int64_t> place(Variants &variants, Rematerializer &rematerializer,
                               const Schedule &schedule) {
    Variant &variant = variants.getAll()[schedule.problem];
    auto &picked = getChildAnalysis<PickedSchedule>(*variant.graph);
    picked.rematerializer = &rematerializer;
    picked.schedule = &schedule;
    if (failed(Variants::runOrDrop(variant, [&] {
          return success(succeeded(variants.run(scheduling, variant)) &&
                         succeeded(variants.run(*placement, variant)) &&
                         succeeded(verify(*variant.graph)));
        })))
      return std::nullopt;
    return variant.graph->getPeakBytes().value_or(schedule.peakBytes);
  }

  LogicalResult saveProblemIfAsked(const planning::ScheduleProblem &problem) {
    if (problemFile.empty())
      return success();
    if (llvm::Error error = saveProblem(problem, problemFile))
      return emitError(getOperation().getLoc(), "cannot write ") << toString(std::move(error));
    return success();
  }

  /// This phase is no option, since the search gives it its schedule.
  OpPassManager scheduling = makePipeline(createRematerializePass());
};

} // namespace
