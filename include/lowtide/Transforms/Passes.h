//===- Passes.h - The passes that plan a graph ----------------------------===//

#ifndef LOWTIDE_TRANSFORMS_PASSES_H
#define LOWTIDE_TRANSFORMS_PASSES_H

#include "lowtide/Dialect/Tide.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace lowtide::tide {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowtide/Transforms/Passes.h.inc"

/// How finely a graph is streamed.
struct Limits {
  int64_t large = 0; ///< A value of more elements is large. Zero streams nothing.
  int64_t held = 0;  ///< The elements that a tile holds at once if regions are long, or else zero.

  auto operator<=>(const Limits &) const = default;
};

/// Adds the passes that put the large values into loops over tiles.
void buildStreamingPhase(mlir::OpPassManager &graph, Limits limits);

/// Adds the passes that take a graph of ops to one of kernels.
void buildPreparationPhase(mlir::OpPassManager &graph);

/// Adds the passes that take a graph of kernels, in the order that it has, to a verified plan.
void buildPlacementPhase(mlir::OpPassManager &graph);

/// Adds every pass from an imported graph to a verified plan, nested in a module.
/// A negative `streamLimit` leaves the regions and their tiles to the planner. `frontierFile` keeps
/// the search's result for other budgets.
void buildPlanPipeline(mlir::OpPassManager &module, const std::string &budget,
                       int64_t streamLimit = -1, int64_t streamHeld = 0,
                       const std::string &frontierFile = {});

/// Registers that pipeline as `tide-plan`, and those phases as `tide-stream`, `tide-prepare` and
/// `tide-place`.
void registerPlanPipeline();

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_PASSES_H
