//===- Variants.h - The forms of a graph that the planner searches --------===//
//
// Some rewrites save memory and cost time, so whether they pay depends on the
// budget. The planner therefore keeps several forms of the graph, and searches
// them all:
//
//   plain                 the graph, prepared
//   alternative 1, ...    the plain form after one more pipeline
//   streamed above N      the graph streamed at the limit N, prepared, and
//                         then taken through every alternative's pipeline
//   ..., holding M        the same with long regions, whose tiles hold M elements
//   form 1, ...           the graph after one more pipeline, plain and streamed
//
// A pass may run pipelines only on ops that are nested in its own. So while the
// search lasts, each variant is a tide.graph at the end of the original's body.
// The original's own ops are never touched, and a failure leaves it as it was.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_VARIANTS_H
#define LOWTIDE_TRANSFORMS_VARIANTS_H

#include "lowtide/Dialect/Tide.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/OwningOpRef.h"
#include "mlir/Pass/AnalysisManager.h"
#include "mlir/Pass/PassManager.h"

#include <map>

namespace lowtide::tide {

/// The phases that make variants from a graph.
struct VariantRecipe {
  /// The only limits at which to stream. If they are negative, some are proposed from the graph.
  Limits limits;
  /// Each gives one more graph to start from, if it changes the original.
  llvm::ArrayRef<mlir::OpPassManager> forms;
  /// Without a preparation the graph must be fused already, and nothing is streamed.
  llvm::ArrayRef<mlir::OpPassManager> preparation, alternatives;
};

/// Which of the variants that a `VariantRecipe` allows. It is enough to make that one again.
struct VariantKey {
  /// The number of the form that it starts from, or 0 for the original.
  size_t form = 0;
  /// The limits that the planner chose to stream it at, if any. A plan can do without it then.
  Limits proposed;
  /// The number of the one alternative that it takes, or 0.
  size_t alternative = 0;

  std::string getName() const;
};

/// One form of the graph. It computes what the original does.
struct Variant {
  mlir::OwningOpRef<GraphOp> graph;
  VariantKey key;
  /// Whether a pass has failed on it. Its graph may then be broken, and must not be read.
  bool isDropped = false;
};

/// Owns the variants of one graph, and runs pipelines on them.
class Variants {
public:
  /// This is `Pass::runPipeline` of the pass that is running on the original.
  using PipelineRunner = std::function<mlir::LogicalResult(mlir::OpPassManager &, GraphOp)>;

  Variants(GraphOp original, mlir::AnalysisManager analyses, PipelineRunner runner)
      : original(original), analyses(analyses), runner(std::move(runner)) {}

  /// Makes the variants, fused and verified, with the plain one first. An alternative that changes
  /// nothing gives no variant, and neither does a limit that streams nothing more.
  mlir::LogicalResult make(const VariantRecipe &recipe);
  /// Erases all variants, and makes the one of `key` just as `make` would. Null after a failure.
  Variant *remake(const VariantRecipe &recipe, const VariantKey &key);
  llvm::MutableArrayRef<Variant> getAll() { return variants; }

  /// Runs `pipelines` on `variant`, one after another.
  mlir::LogicalResult run(llvm::ArrayRef<mlir::OpPassManager> pipelines, Variant &variant);
  /// Runs `work`, which is on `variant`. If the variant is a proposed one, any error or crash
  /// becomes a warning of a fault, and the variant is dropped. The result is a failure either way.
  static mlir::LogicalResult runOrDrop(Variant &variant,
                                       llvm::function_ref<mlir::LogicalResult()> work);
  /// Forgets the variants that were dropped, and returns whether there were any.
  bool removeDropped();

  void clear();
  /// Gives the original the body and the attributes of `winner`, and erases all variants.
  void replaceOriginalBy(Variant &winner);

private:
  Variant nest(GraphOp copy, const VariantKey &key);
  mlir::LogicalResult addForms(const VariantRecipe &recipe);
  mlir::LogicalResult runOnEach(llvm::function_ref<mlir::LogicalResult(Variant &)> work);
  mlir::LogicalResult stream(const VariantRecipe &recipe);
  mlir::LogicalResult prepare(const VariantRecipe &recipe);
  mlir::LogicalResult addAlternativesAndVerify(llvm::ArrayRef<mlir::OpPassManager> alternatives);

  GraphOp original;
  mlir::AnalysisManager analyses;
  PipelineRunner runner;
  llvm::SmallVector<Variant> variants;
  /// By limit. They outlive their runs, because MLIR's timers tell passes apart by their addresses.
  std::map<Limits, mlir::OpPassManager> streaming;
};

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_VARIANTS_H
