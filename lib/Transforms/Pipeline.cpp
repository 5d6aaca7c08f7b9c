//===- Pipeline.cpp - From an imported graph to a verified plan -----------===//
//
// After the first phase, tide-search runs the next
// four on every variant of the graph, and the last two on the one it picks:
//
//   simplification rewrites that pay at every budget
//   forms          rewrites that give other graphs to start from
//   streaming      loops over tiles, at the variant's limit
//   preparation    from ops to kernels
//   alternatives   rewrites that trade time for memory
//   scheduling     tide-rematerialize, with the schedule that the budget picks
//   placement      from values to memory
//
// MLIR's verifier runs on each variant before the search, and on each plan.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Transforms/Passes.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static void buildSimplificationPhase(OpPassManager &graph) {
  graph.addPass(createDropAbsentPass());
  graph.addPass(createShareCastsPass());
  graph.addPass(createGeneratePicksPass());
  graph.addPass(createSkipRowsPass());
  graph.addPass(createChooseLayoutsPass());
  graph.addPass(createUnfoldConvolutionsPass());
  graph.addPass(createWidenCallsPass());
  graph.addPass(createDelayWaitsPass());
  graph.addPass(createAccumulateRowsPass());
  graph.addPass(createSequenceStepsPass({.drawing = true}));
}

/// It is faster and mostly leaner. But its backward cannot stream, so the plain form may go lower.
static void buildSequencedForm(OpPassManager &graph) { graph.addPass(createSequenceStepsPass()); }

/// It needs no room for a whole stack of experts, but its copies overlap with less.
static void buildRemoteForm(OpPassManager &graph) { graph.addPass(createLeaveStacksPass()); }

void tide::buildStreamingPhase(OpPassManager &graph, Limits limits) {
  auto [limit, held] = limits;
  if (limit != 0) {
    graph.addPass(createMergeProductsPass({limit}));
    graph.addPass(createJoinRowsPass({limit}));
    graph.addPass(createCopySlicesPass({limit}));
    graph.addPass(createCopyTransientsPass({limit, held}));
    graph.addPass(createCopyInflatedPass({limit}));
    graph.addPass(createAdvanceBackwardPass({limit, held}));
    graph.addPass(createTilePass({limit, held}));
    graph.addPass(createTileWorkspacesPass({limit}));
  }
  graph.addPass(createTileTemporariesPass({limit}));
  graph.addPass(createPlanTilesPass());
}

/// Recomputation that is free comes here, while single ops can still be copied
/// next to their readers. Recomputation that costs time comes after fusion, when
/// it is known which values exist at all. No CSE may follow either, since it
/// would undo them.
void tide::buildPreparationPhase(OpPassManager &graph) {
  graph.addPass(createAccumulateProductsPass());
  graph.addPass(createGenerateGathersPass());
  graph.addPass(createHoistComparisonsPass());
  graph.addPass(createRecomputeFusiblePass());
  graph.addPass(createNarrowSavedPass());
  graph.addPass(createFusePass());
}

/// This costs a little time at every budget, so plans are sought with and without it.
static void buildMergingAlternative(OpPassManager &graph) {
  graph.addPass(createMergeRecomputationPass());
}

/// Once the order is fixed, so is every lifetime. The search tries a tighter order
/// if these passes overshoot the budget, and another variant if they fail.
void tide::buildPlacementPhase(OpPassManager &graph) {
  graph.addPass(createStageBackwardPass());
  graph.addPass(createAssignBuffersPass());
  graph.addPass(createOverlapCopiesPass());
  graph.addPass(createInsertReleasesPass());
  graph.addPass(createAssignOffsetsPass());
  graph.addPass(createVerifyPlanPass());
}

static OpPassManager makePhase(void (*build)(OpPassManager &)) {
  OpPassManager phase(GraphOp::getOperationName());
  build(phase);
  return phase;
}

void tide::buildPlanPipeline(OpPassManager &module, const std::string &budget, int64_t streamLimit,
                             int64_t streamHeld, const std::string &frontierFile) {
  OpPassManager &graph = module.nest<GraphOp>();
  buildSimplificationPhase(graph);
  graph.addPass(
      createSearchPass({.budget = budget,
                        .frontierFile = frontierFile,
                        .streamLimit = streamLimit,
                        .streamHeld = streamHeld,
                        .forms = {makePhase(buildSequencedForm), makePhase(buildRemoteForm)},
                        .preparation = {makePhase(buildPreparationPhase)},
                        .alternatives = {makePhase(buildMergingAlternative)},
                        .placement = {makePhase(buildPlacementPhase)}}));
  // The search records the budget only at its end, so this is what holds the plan to it.
  graph.addPass(createVerifyPlanPass());
}

namespace {
/// The options of `--tide-plan`.
struct PlanOptions : PassPipelineOptions<PlanOptions> {
  Option<std::string> budget{*this, "budget", llvm::cl::init("auto"),
                             llvm::cl::desc("auto, lean, min, or a size such as 12GiB")};
  Option<std::string> frontier{*this, "frontier",
                               llvm::cl::desc("The file that keeps the search's result")};
  Option<int64_t> streamLimit{*this, "stream-limit", llvm::cl::init(-1),
                              llvm::cl::desc("The one limit of tide-stream to search")};
  Option<int64_t> streamHeld{*this, "stream-held", llvm::cl::init(0),
                             llvm::cl::desc("With that, what a tile of a long region may hold")};
};

/// The options of `--tide-stream`.
struct StreamOptions : PassPipelineOptions<StreamOptions> {
  Option<int64_t> limit{*this, "limit", llvm::cl::init(0),
                        llvm::cl::desc("Stream values of more elements than this; 0 for none")};
  Option<int64_t> held{*this, "held", llvm::cl::init(0),
                       llvm::cl::desc("What a tile of a long region may hold; 0 for short ones")};
};
} // namespace

void tide::registerPlanPipeline() {
  PassPipelineRegistration<PlanOptions>(
      "tide-plan", "Plan a graph: schedule, buffers, arena and verification",
      [](OpPassManager &module, const PlanOptions &options) {
        buildPlanPipeline(module, options.budget, options.streamLimit, options.streamHeld,
                          options.frontier);
      });
  PassPipelineRegistration<StreamOptions>(
      "tide-stream", "The phase of tide-plan that runs regions tile by tile",
      [](OpPassManager &graph, const StreamOptions &options) {
        buildStreamingPhase(graph, {options.limit, options.held});
      });
  PassPipelineRegistration<>("tide-prepare", "The phase of tide-plan that turns ops into kernels",
                             buildPreparationPhase);
  PassPipelineRegistration<>("tide-place", "The phase of tide-plan that gives values their memory",
                             buildPlacementPhase);
}
