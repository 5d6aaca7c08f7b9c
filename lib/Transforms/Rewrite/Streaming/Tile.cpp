//===- Tile.cpp - Run regions tile by tile --------------------------------===//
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
#include "Large.h"
#include "Ties.h"
#include "Tiling.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_TILEPASS
#define GEN_PASS_DEF_TILETEMPORARIESPASS
#define GEN_PASS_DEF_TILEWORKSPACESPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Far more than any tiling that is chosen can need.
constexpr int kMaxPasses = 64;
/// Each pass of a long region runs all that came before it, so after these it leaves values whole.
constexpr int kMostLongPasses = 16;
/// The seeds of long regions count as equally large within this many powers of two.
constexpr int64_t kAlikeBits = 3;
/// A smaller workspace is not worth a loop of its own, which must copy the call's results.
constexpr int64_t kLeastWorkspace = 1 << 30;
/// A tile of a widened call has an element for each operation that the host does in this time. So
/// a host with more threads has work for them all.
constexpr double kWideTileSeconds = 2e-6;
constexpr double kLeastWideTile = 1 << 18, kMostWideTile = 1 << 24;

/// Puts the ops around a set of large storages into loops.
class Streamer {
public:
  Streamer(GraphOp graph, Streamed streamed, Limits limits, const Remarks &remarks)
      : graph(graph), streamed(std::move(streamed)), limits(limits), remarks(remarks) {}

  LogicalResult run(bool recomputes) {
    if (recomputes)
      copyIntoBackward();
    if (failed(streamPhase(/*backward=*/true)))
      return failure();
    dropUnstreamedCopies();
    eraseDeadOps(graph);
    dropErased(graph, large);
    for (Value storage : llvm::to_vector(streamed.periods.keys()))
      if (!large.contains(storage))
        streamed.erase(storage);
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
      streamed.addCopy(original, copy);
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
        if (inBackward == backward && large.contains(result) && meetsCall(result) &&
            (limits.held == 0 || countElements(graph, result) > limits.large))
          seeds.push_back(result);
    }
    // A long region grows from its start, since what comes later may have to wait for a sum.
    int64_t largest = 1;
    for (Value seed : seeds)
      largest = std::max(largest, countElements(graph, seed));
    std::ranges::stable_sort(seeds, {}, [&](Value seed) {
      int64_t elements = countElements(graph, seed);
      return limits.held == 0 ? -elements : llvm::Log2_64(largest / elements) / kAlikeBits;
    });
    Scope scope{graph, streamed, otherPhase, limits, !backward};
    DenseSet<Value> searched;
    for (Value seed : seeds) {
      if (!large.contains(seed) || searched.contains(seed))
        continue;
      std::optional<Tiling> tiling = findTiling(scope, seed, searched);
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
      if (failed(outlinePasses(scope, std::move(*tiling))))
        return failure();
    }
    return success();
  }

  void forget(Value gone) {
    streamed.erase(gone);
    originals.erase(gone);
  }

  /// A copy that a later pass failed to take would be made whole, with other bits than its tiles
  /// had. So that is a failure, except among strips, where nothing relies on those bits.
  LogicalResult outlinePasses(const Scope &scope, Tiling tiling) {
    SmallVector<std::pair<Value, Size>> copies;
    bool slides = tiling.slides();
    for (int pass = 1; pass <= kMaxPasses; ++pass) {
      feedWaiting(tiling, copies);
      if (slides && !tiling.cuts.empty())
        (void)chooseTile(scope, tiling);
      if (!tiling.cuts.empty() && (!slides || tiling.halos)) {
        GraphOp body = outline(graph, tiling, [&](Value gone) { forget(gone); }).getGraph();
        if (int64_t inner = tiling.innerLimit; inner > 0)
          return Streamer(body, {findLarge(body, inner)}, {inner}, remarks)
              .run(/*recomputes=*/false);
      }
      llvm::erase_if(copies, [&](const auto &copy) { return !large.contains(copy.first); });
      if (copies.empty())
        return success();
      auto &[seed, period] = copies.front();
      bool isLast = limits.held > 0 && pass >= kMostLongPasses;
      std::optional<Tiling> next = findNextPass(scope, seed, period, tiling, slides, isLast);
      if (!next)
        break;
      tiling = std::move(*next);
    }
    if (slides)
      return success();
    return emitError(graph.getLoc(), "tide-tile found no loop for a further pass over the tiles");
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
  Streamed streamed;
  DenseSet<Value> &large = streamed.storages;
  Limits limits;
  const Remarks &remarks;
  DenseMap<Value, Value>
      originals;        ///< The storage of forward that each of backward's copies is of.
  DenseSet<Value> tied; ///< The originals that lie on the way to a tie.
};

struct TilePass : tide::impl::TilePassBase<TilePass> {
  using Base::Base;

  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLimit(graph, getArgument(), std::min<int64_t>(limit, held))))
      return signalPassFailure();
    Remarks remarks(graph, kStreaming);
    Limits limits{limit, held};
    if (limit > 0 &&
        failed(
            Streamer(graph, findStreamed(graph, limits), limits, remarks).run(/*recomputes=*/true)))
      signalPassFailure();
  }
};

struct TileWorkspacesPass : tide::impl::TileWorkspacesPassBase<TileWorkspacesPass> {
  using Base::Base;

  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLimit(graph, getArgument(), limit)))
      return signalPassFailure();
    if (limit == 0)
      return;
    int64_t bytes = std::max(2 * std::min<int64_t>(limit, kMaxSize), kLeastWorkspace);
    for (CallOp call : llvm::to_vector(graph.getOps<CallOp>()))
      if (std::optional<Tiling> tiling = findLoneTiling(graph, call, bytes))
        outline(graph, *tiling, [](Value) {});
  }
};

struct TileTemporariesPass : tide::impl::TileTemporariesPassBase<TileTemporariesPass> {
  using Base::Base;

  void runOnOperation() override {
    GraphOp graph = getOperation();
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireLimit(graph, getArgument(), limit)))
      return signalPassFailure();
    eraseDeadOps(graph);
    Remarks remarks(graph, kStreaming);
    auto stream = [&](DenseSet<Value> found, int64_t tile) {
      return found.empty() ||
             succeeded(
                 Streamer(graph, {std::move(found)}, {tile}, remarks).run(/*recomputes=*/false));
    };
    auto wideTile = static_cast<int64_t>(
        std::clamp(device->flopsPerSecond * kWideTileSeconds, kLeastWideTile, kMostWideTile));
    if (limit > 0) // A widened call holds several tiles at once, each of twice the bytes.
      wideTile = std::min<int64_t>(wideTile, (limit - 1) / 4 + 1);
    if (!stream(findTemporaries(graph, kUnfolded), kUnfoldedTile))
      return signalPassFailure();
    DenseSet<Value> widened;
    for (Value storage : findTemporaries(graph, kWidened))
      if (countElements(graph, storage) > wideTile)
        widened.insert(storage);
    if (!stream(std::move(widened), wideTile))
      signalPassFailure();
  }
};

} // namespace
