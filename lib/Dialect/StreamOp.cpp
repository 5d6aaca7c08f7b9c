//===- StreamOp.cpp - The loop over tiles, and the calls that allow it ----===//

#include "Verifiers.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

Size StreamOp::getCount(const Size &units, int64_t tile, size_t numSymbols) {
  return units.divideExactly(tile) ? Size(tile) : Size::symbol(numSymbols + 1);
}

GraphOp StreamOp::getGraph() { return cast<GraphOp>(getBody()->front()); }

bool StreamOp::isRepeatable() {
  return llvm::all_of(getGraph().getOps<ComputeOpInterface>(),
                      [](ComputeOpInterface op) { return op.isRepeatable(); });
}

Value StreamOp::getEdge(size_t index) {
  size_t inputs = getInputs().size();
  return index < inputs ? getInputs()[index] : getResult(index - inputs);
}

static LogicalResult verifyEdge(GraphOp graph, StreamOp stream, InputOp input) {
  Value whole = stream.getEdge(input.getIndex());
  int32_t dim = stream.getDims()[input.getIndex()];
  Layout tile = getLayout(whole);
  tile.offset = 0;
  if (dim < -1 || dim >= std::ssize(tile.sizes))
    return stream.emitOpError("cuts a dimension that tensor ") << input.getIndex() << " lacks";
  if (dim >= 0) {
    std::optional<Size> step = tile.sizes[dim].divideExactly(stream.getUnits());
    if (!step)
      return stream.emitOpError("cuts a dimension that its units do not divide");
    tile.sizes[dim] =
        *step * StreamOp::getCount(stream.getUnits(), static_cast<int64_t>(stream.getTile()),
                                   graph.getBounds().size());
  }
  if (input.getLayout() != tile || getElementTypeOrSelf(input) != getElementTypeOrSelf(whole))
    return input.emitOpError("is not a tile of the stream's tensor");
  if (input.getDonated() || isWritten(input) != (whole.getDefiningOp() == stream))
    return input.emitOpError("must be written exactly if it is a result of the stream");
  if (dim >= 0 && isWritten(input) &&
      !llvm::all_of(input->getUsers(), llvm::IsaPred<WriteOp, DonateOp, ReleaseOp>))
    return input.emitOpError("is a tile of a result, which cannot be read");
  return success();
}

LogicalResult tide::verifyStream(GraphOp graph, StreamOp stream) {
  auto outer = graph->getParentOfType<StreamOp>();
  if ((outer && outer->getParentOfType<StreamOp>()) || !llvm::hasSingleElement(*stream.getBody()) ||
      !isa<GraphOp>(stream.getBody()->front()))
    return stream.emitOpError("must hold one tide.graph, and be in at most one other stream");
  GraphOp body = stream.getGraph();
  auto tile = static_cast<int64_t>(stream.getTile());
  if (tile < 1 || !Size(0).isAtMost(stream.getUnits()) || graph.bound(stream.getUnits()) < 1)
    return stream.emitOpError("needs at least one unit, in all and in a tile");
  SmallVector<int64_t> bounds(graph.getBounds());
  bounds.append({llvm::divideCeilSigned(graph.bound(stream.getUnits()), tile), tile});
  if (body.getBounds() != ArrayRef(bounds) || body.getDevice() != graph.getDevice() ||
      body.getProductsAttr() != graph.getProductsAttr() ||
      body.getProductBounds() != graph.getProductBounds())
    return body.emitOpError(
        "needs the outer device and bounds, then the tiles and the units of one");

  size_t edges = stream.getInputs().size() + stream.getNumResults();
  auto inputs = llvm::to_vector(body.getOps<InputOp>());
  if (stream.getDims().size() != edges || inputs.size() != edges ||
      llvm::any_of(inputs, [&](InputOp input) { return input.getIndex() >= edges; }))
    return stream.emitOpError("needs a dimension and an input for each operand and result");
  for (InputOp input : inputs)
    if (failed(verifyEdge(graph, stream, input)))
      return failure();
  bool inBackward = false;
  for (Operation &op : *body.getBody()) {
    auto call = dyn_cast<CallOp>(op);
    auto end = dyn_cast<EndForwardOp>(op);
    if ((call && !call.isRepeatable() && !call.races()) || isa<CopyOp>(op) ||
        (end && !end.getOutputs().empty()) || (inBackward && !isa<ReleaseOp>(op)))
      return op.emitOpError("cannot be in a stream, which has no effects, outputs or backward");
    inBackward |= end != nullptr;
  }
  return success();
}
