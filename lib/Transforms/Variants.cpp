//===- Variants.cpp - The forms of a graph that the planner searches ------===//
//
// Each variant is a copy outside the module, so that they are made side by side
// and verified once, not after every pass.
//
//===----------------------------------------------------------------------===//

#include "Variants.h"
#include "Streaming/Large.h"
#include "Utils.h"

#include "mlir/IR/Threading.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

LogicalResult tide::runUnverified(ArrayRef<OpPassManager> pipelines, GraphOp graph) {
  return success(llvm::all_of(pipelines, [&](const OpPassManager &pipeline) {
    auto passes = PassManager::on<GraphOp>(graph.getContext());
    static_cast<OpPassManager &>(passes) = pipeline;
    passes.enableVerifier(false);
    return succeeded(passes.run(graph));
  }));
}

static LogicalResult stream(GraphOp graph, int64_t limit) {
  OpPassManager passes(GraphOp::getOperationName());
  passes.addPass(createStreamPass({limit}));
  return runUnverified(passes, graph);
}

static LogicalResult addAlternatives(ArrayRef<OpPassManager> alternatives,
                                     SmallVectorImpl<OwningOpRef<GraphOp>> &variants) {
  for (const OpPassManager &passes : alternatives) {
    OwningOpRef<GraphOp> copy = variants.front()->clone();
    OperationFingerPrint before(*copy);
    if (failed(runUnverified(passes, *copy)))
      return failure();
    if (OperationFingerPrint(*copy) != before)
      variants.push_back(std::move(copy));
  }
  return success();
}

LogicalResult tide::makeVariants(GraphOp graph, const VariantRecipe &recipe,
                                 SmallVectorImpl<OwningOpRef<GraphOp>> &variants) {
  MLIRContext *context = graph.getContext();
  SmallVector<int64_t> limits = {std::max<int64_t>(recipe.streamLimit, 0)};
  if (!recipe.preparation.empty() && recipe.streamLimit < 0)
    limits.append(proposeLimits(graph));
  SmallVector<OwningOpRef<GraphOp>> streamed;
  while (streamed.size() + 1 < limits.size())
    streamed.emplace_back(graph.clone());
  streamed.emplace_back(graph.cloneWithoutRegions())->getRegion().takeBody(graph.getRegion());
  graph.getRegion().emplaceBlock();
  if (!recipe.preparation.empty() &&
      failed(failableParallelForEachN(context, 0, limits.size(), [&](size_t index) {
        return stream(*streamed[index], limits[index]);
      })))
    return failure();

  auto listTiles = [](const OwningOpRef<GraphOp> &variant) {
    return llvm::map_to_vector(variant.get().getOps<StreamOp>(),
                               [](StreamOp op) { return op.getTile(); });
  };
  auto repeats = std::ranges::unique(streamed, {}, listTiles);
  streamed.erase(repeats.begin(), repeats.end());
  variants.push_back(std::move(streamed.front()));
  if (failed(failableParallelForEachN(context, 0, streamed.size(), [&](size_t index) {
        GraphOp variant = index == 0 ? *variants.front() : *streamed[index];
        if (failed(runUnverified(recipe.preparation, variant)) ||
            failed(requireFused(variant, "tide-rematerialize")))
          return failure();
        // Whoever streams is short of memory, so those take every alternative.
        return index == 0 ? addAlternatives(recipe.alternatives, variants)
                          : runUnverified(recipe.alternatives, variant);
      })))
    return failure();
  std::move(streamed.begin() + 1, streamed.end(), std::back_inserter(variants));
  return failableParallelForEach(context, variants,
                                 [](OwningOpRef<GraphOp> &variant) { return verify(*variant); });
}
