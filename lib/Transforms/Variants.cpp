//===- Variants.cpp - The forms of a graph that the planner searches ------===//
//
// Passes can run only on the graph itself, so each variant is made in its body
// and then moved out.
//
//===----------------------------------------------------------------------===//

#include "Variants.h"
#include "Streaming/Large.h"
#include "Utils.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

LogicalResult tide::makeVariants(GraphOp graph, const VariantRecipe &recipe,
                                 SmallVectorImpl<OwningOpRef<GraphOp>> &variants) {
  auto keep = [&] {
    variants.emplace_back(graph.cloneWithoutRegions())->getRegion().takeBody(graph.getRegion());
    graph.getRegion().emplaceBlock();
  };
  auto restart = [&](GraphOp from) {
    IRMapping copies;
    graph.getBody()->erase();
    from.getRegion().cloneInto(&graph.getRegion(), copies);
  };
  auto runAll = [&](MutableArrayRef<OpPassManager> pipelines) {
    return success(llvm::all_of(
        pipelines, [&](OpPassManager &passes) { return succeeded(recipe.run(passes)); }));
  };
  auto stream = [&](int64_t limit) {
    OpPassManager passes(GraphOp::getOperationName());
    passes.addPass(createStreamPass({limit}));
    return recipe.preparation.empty() ? success() : recipe.run(passes);
  };
  auto listTiles = [&] {
    return llvm::map_to_vector(graph.getOps<StreamOp>(), [](StreamOp op) { return op.getTile(); });
  };
  SmallVector<int64_t> limits;
  if (!recipe.preparation.empty() && recipe.streamLimit < 0)
    limits = proposeLimits(graph);
  OwningOpRef<GraphOp> given = limits.empty() ? nullptr : graph.clone();

  if (failed(stream(std::max<int64_t>(recipe.streamLimit, 0))) ||
      failed(runAll(recipe.preparation)) || failed(requireFused(graph, "tide-rematerialize")))
    return failure();
  SmallVector<uint64_t> tiles = listTiles();
  keep();
  for (OpPassManager &passes : recipe.alternatives) {
    restart(*variants.front());
    OperationFingerPrint before(graph);
    if (failed(recipe.run(passes)))
      return failure();
    if (OperationFingerPrint(graph) != before)
      keep();
  }
  // Whoever streams is short of memory, so these take every alternative.
  for (int64_t limit : limits) {
    restart(*given);
    if (failed(stream(limit)))
      return failure();
    if (std::exchange(tiles, listTiles()) == listTiles())
      continue;
    if (failed(runAll(recipe.preparation)) || failed(runAll(recipe.alternatives)))
      return failure();
    keep();
  }
  return success();
}
