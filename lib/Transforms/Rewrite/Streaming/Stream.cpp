//===- Stream.cpp - Run regions tile by tile ------------------------------===//
//
// No schedule peaks below its largest value, such as a language model's logits.
// A loop that makes and consumes that value tile by tile never holds all of it.
//
// Backward goes first. It gets its own copy of every large value that it would
// have saved, so that its loops make those again tile by tile. Then forward has
// no reader left for them, and its loops need not keep them either.
//
//===----------------------------------------------------------------------===//

#include "../../Remarks.h"
#include "Advance.h"
#include "Inflated.h"
#include "Large.h"
#include "Rows.h"
#include "Ties.h"
#include "Tiling.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Runtime/Program.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_STREAMPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Far more than any tiling that is chosen can need.
constexpr int kMaxPasses = 64;
/// A smaller workspace is not worth a loop of its own, which must copy the call's results.
constexpr int64_t kLeastWorkspace = 1 << 30;
/// A tile of a widened call has an element for each operation that the host does in this time. So
/// a host with more threads has work for them all.
constexpr double kWideTileSeconds = 2e-6;
constexpr double kLeastWideTile = 1 << 18, kMostWideTile = 1 << 24;

/// Puts the ops around a set of large storages into loops, whose tiles have about `limit` elements.
class Streamer {
public:
  Streamer(GraphOp graph, DenseSet<Value> large, int64_t limit, const Remarks &remarks)
      : graph(graph), large(std::move(large)), limit(limit), remarks(remarks) {}

  LogicalResult run(bool recomputes) {
    if (recomputes) {
      advanceBackward(graph, large);
      copyIntoBackward();
    }
    if (failed(streamPhase(/*backward=*/true)))
      return failure();
    dropUnstreamedCopies();
    eraseDeadOps(graph);
    dropErased(graph, large);
    if (failed(streamPhase(/*backward=*/false)))
      return failure();
    eraseDeadOps(graph);
    return success();
  }

private:
  void copyIntoBackward() {
    Liveness liveness(graph);
    Copies copies = chooseCopies(graph, large);
    Recomputer recomputer(
        [&](Operation *reader, Value storage) { return copies.isCopiedFor(reader, storage); });
    for (Operation *op : liveness.getSteps().drop_front(liveness.getEndOfForward() + 1))
      recomputer.feed(op);
    for (auto [original, copy] : recomputer.getCopies()) {
      originals[copy] = original;
      if (large.contains(original))
        large.insert(copy);
    }
    tied = std::move(copies.tied);
  }

  /// A copy that no loop took is the scheduler's to make or not, unless a tie needs it made from
  /// what a loop made.
  void dropUnstreamedCopies() {
    DenseSet<Value> ofBackward;
    for (Operation *op = graph.getEndForward(); op; op = op->getNextNode()) {
      auto isTied = [&](Value result) { return tied.contains(originals.lookup(result)); };
      bool stays =
          llvm::any_of(op->getResults(), isTied) &&
          llvm::any_of(getStoragesRead(op), [&](Value read) { return ofBackward.contains(read); });
      for (Value result : op->getResults())
        if (Value original = originals.lookup(result); original && !stays)
          result.replaceAllUsesWith(original);
      ofBackward.insert_range(op->getResults());
    }
  }

  LogicalResult streamPhase(bool backward) {
    SmallVector<Value> seeds;
    DenseSet<Operation *> otherPhase;
    bool inBackward = false;
    for (Operation &op : *graph.getBody()) {
      inBackward |= isa<EndForwardOp>(op);
      if (inBackward != backward && !isa<ViewOp>(op))
        otherPhase.insert(&op);
      for (Value result : op.getResults())
        if (inBackward == backward && large.contains(result) && meetsCall(result))
          seeds.push_back(result);
    }
    std::ranges::stable_sort(seeds, std::greater(),
                             [&](Value seed) { return countElements(graph, seed); });
    DenseSet<Value> searched;
    for (Value seed : seeds) {
      if (!large.contains(seed) || searched.contains(seed))
        continue;
      std::optional<Tiling> tiling = findTiling(graph, seed, large, otherPhase, limit, searched);
      if (!tiling) {
        remarks.missed(seed.getLoc(), "NotStreamed",
                       "no loop that its producer and its readers share would save memory");
        continue;
      }
      remarks.passed(seed.getLoc(), "Streamed",
                     Twine(tiling->cuts.size()) + " ops of " + (backward ? "backward" : "forward") +
                         " run in " +
                         Twine(llvm::divideCeilSigned(graph.bound(tiling->units), tiling->tile)) +
                         " tiles");
      if (failed(outlinePasses(std::move(*tiling), otherPhase)))
        return failure();
    }
    return success();
  }

  void forget(Value gone) {
    large.erase(gone);
    originals.erase(gone);
  }

  /// A copy that a later pass failed to take would be made whole, with other bits than its tiles
  /// had. So that is a failure.
  LogicalResult outlinePasses(Tiling tiling, const DenseSet<Operation *> &otherPhase) {
    SmallVector<std::pair<Value, Size>> copies;
    for (int pass = 0; pass < kMaxPasses; ++pass) {
      feedWaiting(tiling, copies);
      if (!tiling.cuts.empty()) {
        GraphOp body = outline(graph, tiling, [&](Value gone) { forget(gone); }).getGraph();
        if (int64_t inner = tiling.innerLimit; inner > 0)
          return Streamer(body, findLarge(body, inner), inner, remarks).run(/*recomputes=*/false);
      }
      llvm::erase_if(copies, [&](const auto &copy) { return !large.contains(copy.first); });
      if (copies.empty())
        return success();
      auto &[seed, period] = copies.front();
      std::optional<Tiling> next = findNextPass(graph, seed, period, large, otherPhase, tiling);
      if (!next)
        break;
      tiling = std::move(*next);
    }
    return emitError(graph.getLoc(), "tide-stream found no loop for a further pass over the tiles");
  }

  /// Gives the waiting ops their own `copies` of the large storages, and takes out of `tiling` what
  /// only they needed.
  void feedWaiting(Tiling &tiling, SmallVectorImpl<std::pair<Value, Size>> &copies) {
    if (tiling.waiting.empty())
      return;
    Recomputer recomputer(
        [&](Operation *, Value storage) { return tiling.remade.contains(storage); });
    llvm::sort(tiling.waiting, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
    for (Operation *op : tiling.waiting)
      recomputer.feed(op);
    for (auto &[original, period] : tiling.remade) {
      if (Value copy = recomputer.getCopies().lookup(original)) {
        large.insert(copy);
        copies.emplace_back(copy, period);
      }
    }
    DenseSet<Operation *> dead;
    for (Operation *op : llvm::reverse(tiling.cuts.keys())) {
      if (!llvm::all_of(op->getResults(), [](Value result) { return getReaders(result).empty(); }))
        continue;
      for (Value result : op->getResults())
        forget(result);
      dead.insert(op);
      eraseWithViews(op);
    }
    tiling.cuts.remove_if([&](const auto &entry) { return dead.contains(entry.first); });
  }

  GraphOp graph;
  DenseSet<Value> large;
  int64_t limit;
  const Remarks &remarks;
  DenseMap<Value, Value>
      originals;        ///< The storage of forward that each of backward's copies is of.
  DenseSet<Value> tied; ///< The originals that lie on the way to a tie.
};

/// A library's workspace can be several times the size of the call's operands.
void streamWorkspaces(GraphOp graph, int64_t bytes) {
  for (CallOp call : llvm::to_vector(graph.getOps<CallOp>()))
    if (std::optional<Tiling> tiling = findLoneTiling(graph, call, bytes))
      outline(graph, *tiling, [](Value) {});
}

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

/// A body is not searched. Its order is good as it is, and a smaller tile beats recomputing in it.
OpPassManager makeBodyPlanning() {
  OpPassManager passes(GraphOp::getOperationName());
  passes.addPass(createFusePass());
  passes.addPass(createAssignBuffersPass());
  passes.addPass(createInsertReleasesPass());
  passes.addPass(createAssignOffsetsPass());
  return passes;
}

struct StreamPass : tide::impl::StreamPassBase<StreamPass> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<arith::ArithDialect>();
  }

  LogicalResult stream(GraphOp graph) {
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return failure();
    if (limit < 0)
      return emitError(graph.getLoc(), "the limit of tide-stream cannot be negative");
    eraseDeadOps(graph);
    Remarks remarks(graph, getArgument());
    if (limit > 0) {
      mergeEqualProducts(graph, limit);
      widenRows(graph, joinRows(graph, limit), limit);
      eraseDeadOps(graph);
      keepTransientSources(graph, limit);
      copyInflatedToReaders(graph, limit);
      eraseDeadOps(graph);
      if (failed(Streamer(graph, findLarge(graph, limit), limit, remarks).run(/*recomputes=*/true)))
        return failure();
      streamWorkspaces(graph, std::max(2 * limit, kLeastWorkspace));
    }
    auto streamAtAnyLimit = [&](DenseSet<Value> found, int64_t tile) {
      return found.empty() ||
             succeeded(Streamer(graph, std::move(found), tile, remarks).run(/*recomputes=*/false));
    };
    auto wideTile = static_cast<int64_t>(
        std::clamp(device->flopsPerSecond * kWideTileSeconds, kLeastWideTile, kMostWideTile));
    if (limit > 0) // A widened call holds several tiles at once, each of twice the bytes.
      wideTile = std::min<int64_t>(wideTile, (limit - 1) / 4 + 1);
    if (!streamAtAnyLimit(findUnfolded(graph), kUnfoldedTile) ||
        (!device->isGpu && !streamAtAnyLimit(findWidened(graph, wideTile), wideTile)))
      return failure();

    int64_t numTiles = 0;
    SmallVector<StreamOp> streams; // An inner one comes before the one around it.
    graph.walk([&](StreamOp stream) { streams.push_back(stream); });
    for (StreamOp stream : streams) {
      numTiles +=
          static_cast<int64_t>(std::ceil(countTiles(stream->getParentOfType<GraphOp>(), stream)));
      GraphOp body = stream.getGraph();
      if (body.getPeakBytes())
        continue;
      if (failed(runPipeline(bodyPlanning, body)))
        return failure();
      stream.setWorkspace(*body.getPeakBytes() + (device->isGpu ? countCopiedBytes(stream) : 0));
    }
    remarks.statistics({{"Streams", streams.size()}, {"Tiles", numTiles}});
    return success();
  }

  void runOnOperation() override {
    if (failed(stream(getOperation())))
      signalPassFailure();
  }

  OpPassManager bodyPlanning = makeBodyPlanning();
};

} // namespace
