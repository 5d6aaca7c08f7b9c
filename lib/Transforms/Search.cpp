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
// If a file has the frontier already, only the variant that is picked is made.
// Every phase goes through `runPipeline`, so MLIR's printing and timing see it.
//
//===----------------------------------------------------------------------===//

#include "FrontierFile.h"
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

/// A variant, stated as a scheduling problem.
struct Candidate {
  Candidate(Variant &variant, const planning::Device &device)
      : variant(variant), rematerializer(*variant.graph, device) {}

  Variant &variant;
  Rematerializer rematerializer;
};

/// Gives the candidate that a schedule is for, or null if there is none.
using CandidateFinder = function_ref<Candidate *(const Schedule &)>;

/// Adds to each peak the most that waiting gradients can, and keeps the schedules that still gain.
planning::Frontier chargeForWaitingGradients(planning::Frontier frontier, CandidateFinder find) {
  planning::Frontier kept;
  for (Schedule &point : frontier) {
    int64_t bytes = find(point)->rematerializer.countGradientsHeldBack(point.sequence);
    point.peakBytes += bytes;
    point.overlapBytes += bytes;
    if (kept.empty() || point.peakBytes < kept.back().peakBytes)
      kept.push_back(std::move(point));
  }
  return kept;
}

/// Lists on `plan` all that the budget chose among, for a caller that shares a budget among graphs.
void recordFrontier(GraphOp plan, const SearchResult &found) {
  auto library = static_cast<int64_t>(plan.getLibraryBytes());
  plan.setFrontierBytes(llvm::map_to_vector(
      found.frontier, [&](const Schedule &point) { return point.peakBytes + library; }));
  plan.setFrontierSeconds(
      llvm::map_to_vector(found.frontier, [](const Schedule &point) { return point.seconds; }));
  plan.setFrontierSaved(found.savedBytes);
  if (found.eagerSeconds)
    plan.setEagerSeconds(APFloat(*found.eagerSeconds));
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
    VariantRecipe recipe{{streamLimit, streamHeld}, *forms, *preparation, *alternatives};
    Variant *winner = nullptr;
    uint64_t identity = frontierFile.empty() ? 0 : identifySearch(graph, recipe);
    if (std::optional<SearchResult> known = loadFrontier(frontierFile, identity))
      if (failed(pickAgain(*known, variants, recipe, *goal, *device, winner)))
        return failure();
    if (!winner) {
      if (failed(variants.make(recipe)))
        return failure();
      // Placement may drop the variant that was picked, and the search then starts again without
      // it.
      do
        winner = search(variants, *goal, *device, identity);
      while (!winner && variants.removeDropped());
    }
    if (winner)
      variants.replaceOriginalBy(*winner);
    return success(winner != nullptr);
  }

  /// Returns the variant that `goal` picks, scheduled and placed, or null after a failure.
  Variant *search(Variants &variants, Budget goal, const planning::Device &device,
                  uint64_t identity) {
    SearchResult found{.eagerSeconds = getEagerSeconds(*variants.getAll().front().graph, device)};
    std::deque<Candidate> candidates;
    SmallVector<const planning::ScheduleProblem *> problems;
    for (Variant &variant : variants.getAll()) {
      problems.push_back(&candidates.emplace_back(variant, device).rematerializer.getProblem());
      found.variants.push_back(variant.key);
    }
    auto find = [&](const Schedule &schedule) { return &candidates[schedule.problem]; };
    if (!problemFile.empty() && failed(reportUnwritten(saveProblem(*problems[0], problemFile))))
      return nullptr;
    found.frontier = chargeForWaitingGradients(planning::solveFrontier(problems), find);
    for (const Schedule &point : found.frontier)
      found.savedBytes.push_back(find(point)->rematerializer.getSavedBytes(point.sequence));
    if (!frontierFile.empty() &&
        failed(reportUnwritten(saveFrontier(found, frontierFile, identity))))
      return nullptr;
    return pick(found, variants, find, goal);
  }

  /// Picks from an earlier search. If that turns out not to fit, it succeeds without a `winner`.
  LogicalResult pickAgain(const SearchResult &known, Variants &variants,
                          const VariantRecipe &recipe, Budget goal, const planning::Device &device,
                          Variant *&winner) {
    std::optional<Candidate> candidate;
    bool fits = true;
    auto find = [&](const Schedule &schedule) {
      candidate.reset();
      if (Variant *variant = variants.remake(recipe, known.variants[schedule.problem]))
        candidate.emplace(*variant, device);
      fits = candidate && !checkSchedule(candidate->rematerializer.getProblem(), schedule);
      return fits ? &*candidate : nullptr;
    };
    winner = pick(known, variants, find, goal);
    return success(winner || !fits || (candidate && candidate->variant.isDropped));
  }

  /// Places the schedule that `goal` picks. Returns its variant, or null after a failure.
  Variant *pick(const SearchResult &found, Variants &variants, CandidateFinder find, Budget goal) {
    GraphOp graph = getOperation();
    planning::EagerStep eager{.seconds = found.eagerSeconds};
    if (SizeAttr peak = graph.getEagerPeakAttr())
      eager.peakBytes = graph.bound(peak.getValue());
    // What the libraries hold counts against a size, but is no part of any schedule.
    auto library = static_cast<int64_t>(graph.getLibraryBytes());
    Budget own{goal.kind, goal.bytes - library};
    Candidate *placed = nullptr;
    int64_t placements = 0;
    std::optional<int64_t> peak =
        planning::placeSchedule(found.frontier, own, eager, [&](const Schedule &schedule) {
          if (placed)
            placed->rematerializer.undo();
          placed = find(schedule);
          ++placements;
          return placed ? place(variants, *placed, schedule) : std::nullopt;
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

    Variant &winner = placed->variant;
    recordFrontier(*winner.graph, found);
    if (own.kind == Budget::Kind::Bytes)
      winner.graph->setBudgetBytes(own.bytes);

    Remarks remarks(graph, getArgument());
    remarks.passed(graph.getLoc(), "Picked",
                   "the variant '" + winner.key.getName() + "', which peaks at " + Twine(*peak) +
                       " bytes");
    remarks.statistics({{"Variants", variants.getAll().size()},
                        {"Schedules", found.frontier.size()},
                        {"Placements", placements}});
    return &winner;
  }

  /// Makes the variant follow `schedule`, places that, and returns its true peak.
  std::optional<int64_t> place(Variants &variants, Candidate &candidate, const Schedule &schedule) {
    Variant &variant = candidate.variant;
    auto &picked = getChildAnalysis<PickedSchedule>(*variant.graph);
    picked.rematerializer = &candidate.rematerializer;
    picked.schedule = &schedule;
    if (failed(Variants::runOrDrop(variant, [&] {
          return success(succeeded(variants.run(scheduling, variant)) &&
                         succeeded(variants.run(*placement, variant)) &&
                         succeeded(verify(*variant.graph)));
        })))
      return std::nullopt;
    return variant.graph->getPeakBytes().value_or(schedule.peakBytes);
  }

  LogicalResult reportUnwritten(llvm::Error error) {
    if (error)
      return emitError(getOperation().getLoc(), "cannot write ") << toString(std::move(error));
    return success();
  }

  /// This phase is no option, since the search gives it its schedule.
  OpPassManager scheduling = makePipeline(createRematerializePass());
};

} // namespace
