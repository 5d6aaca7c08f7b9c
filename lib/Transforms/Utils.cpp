//===- Utils.cpp - What several passes share ------------------------------===//

#include "Utils.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static LogicalResult refuse(GraphOp graph, StringRef pass, StringRef advice,
                            function_ref<bool(Operation *)> offends) {
  for (Operation &op : *graph.getBody())
    if (offends(&op))
      return op.emitError() << pass << " must run " << advice;
  return success();
}

LogicalResult tide::requireValues(GraphOp graph, StringRef pass) {
  return refuse(graph, pass, "before stages, buffers and releases are added",
                llvm::IsaPred<EndStageOp, BufferOp, DonateOp, SegmentOp, ReleaseOp>);
}

LogicalResult tide::requireFused(GraphOp graph, StringRef pass) {
  return refuse(graph, pass, "after tide-fuse",
                [](Operation *op) { return Nest::describes(op) && !isa<KernelOp>(op); });
}

LogicalResult tide::requireBuffers(GraphOp graph, StringRef pass) {
  return refuse(graph, pass, "after tide-assign-buffers", [](Operation *op) {
    auto compute = dyn_cast<ComputeOpInterface>(op);
    return compute ? compute.getBuffers().size() != op->getNumResults() : Nest::describes(op);
  });
}

void tide::eraseDeadOps(GraphOp graph) {
  for (ViewOp view : graph.getOps<ViewOp>())
    view.getSourceMutable().set(getStorage(view.getSource()));
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*graph.getBody()))) {
    auto call = dyn_cast<CallOp>(op);
    bool removable = call ? call.getEffect() == Effect::Pure || call.getEffect() == Effect::Opaque
                          : Nest::describes(&op) || isa<ViewOp, EmptyOp>(op);
    if (removable && op.use_empty())
      op.erase();
  }
}

Value tide::viewLike(OpBuilder &builder, Value tensor, Value storage) {
  auto view = tensor.getDefiningOp<ViewOp>();
  if (!view)
    return storage;
  return ViewOp::create(builder, view.getLoc(), view.getType(), storage, view.getLayoutAttr());
}

SmallVector<std::pair<int, int>> tide::findInPlacePairs(const Nest &nest,
                                                        function_ref<Size(int)> getBytes) {
  SmallVector<std::pair<int, int>> pairs;
  SmallVector<int> loaded = nest.getLoadedBuffers();
  for (auto [index, store] : llvm::enumerate(nest.stores))
    for (int buffer : loaded)
      if (getBytes(buffer) == nest.getFootprint(store.at, nest.nodes[store.node].type) &&
          nest.canOverwrite(store, buffer))
        pairs.emplace_back(index, buffer);
  return pairs;
}
