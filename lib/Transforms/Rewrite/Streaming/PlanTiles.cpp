//===- PlanTiles.cpp - Give the body of each loop its memory --------------===//

#include "../../Remarks.h"
#include "../../Schedule/Rematerializer.h"
#include "Large.h"
#include "Tiling.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Planning/Budget.h"
#include "lowtide/Runtime/Program.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_PLANTILESPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A GPU's kernels need aligned buffers, so the executor copies tiles that are not.
int64_t countCopiedBytes(StreamOp stream) {
  GraphOp body = stream.getGraph();
  int64_t copied = 0;
  for (InputOp input : body.getOps<InputOp>()) {
    const Layout &whole = getLayout(stream.getEdge(input.getIndex()));
    int32_t dim = stream.getDims()[input.getIndex()];
    Size step = dim < 0 ? 0
                        : *whole.sizes[dim].divideExactly(stream.getUnits()) * whole.strides[dim] *
                              static_cast<int64_t>(stream.getTile());
    auto isAligned = [&](const Size &elements) {
      return (elements * getElementBytes(getElementTypeOrSelf(input)))
          .divideExactly(runtime::kVectorBytes);
    };
    if (!isAligned(step) || !isAligned(whole.offset))
      copied += getPlannedBytes(body, input);
  }
  return copied;
}

/// Makes values again within a tile: where that is nearly free, and as far as it takes to come
/// down to a `share` of the peak. The last schedules gain little for much time, and are left out.
void rematerialize(GraphOp body, const planning::Device &device, double share) {
  constexpr double kMostSlowdown = 1.6;
  Rematerializer rematerializer(body, device);
  planning::Frontier frontier = planning::solveFrontier(rematerializer.getProblem());
  const planning::Schedule &fastest = frontier.front(), *picked = &fastest;
  for (const planning::Schedule &next : llvm::drop_begin(frontier)) {
    bool isOver =
        static_cast<double>(picked->peakBytes) > share * static_cast<double>(fastest.peakBytes) &&
        share < 1;
    if (next.seconds > fastest.seconds * (isOver ? kMostSlowdown : planning::kAutoSlowdown))
      break;
    picked = &next;
  }
  rematerializer.apply(picked->sequence);
}

OpPassManager makeFusion() {
  OpPassManager passes(GraphOp::getOperationName());
  passes.addPass(createFusePass());
  return passes;
}

OpPassManager makePlacement() {
  OpPassManager passes(GraphOp::getOperationName());
  passes.addPass(createAssignBuffersPass());
  passes.addPass(createInsertReleasesPass());
  passes.addPass(createAssignOffsetsPass());
  return passes;
}

struct PlanTilesPass : tide::impl::PlanTilesPassBase<PlanTilesPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    int64_t numTiles = 0;
    SmallVector<StreamOp> streams; // An inner one comes before the one around it.
    graph.walk([&](StreamOp stream) { streams.push_back(stream); });
    for (StreamOp stream : streams) {
      numTiles +=
          static_cast<int64_t>(std::ceil(countTiles(stream->getParentOfType<GraphOp>(), stream)));
      GraphOp body = stream.getGraph();
      if (body.getPeakBytes())
        continue;
      if (failed(runPipeline(fusion, body)))
        return signalPassFailure();
      if (auto share = dyn_cast_or_null<FloatAttr>(body->removeDiscardableAttr(kShare)))
        rematerialize(body, *device, share.getValueAsDouble());
      if (failed(runPipeline(placement, body)))
        return signalPassFailure();
      stream.setWorkspace(*body.getPeakBytes() + (device->isGpu ? countCopiedBytes(stream) : 0));
    }
    Remarks(graph, kStreaming).statistics({{"Streams", streams.size()}, {"Tiles", numTiles}});
  }

  OpPassManager fusion = makeFusion(), placement = makePlacement();
};

} // namespace
