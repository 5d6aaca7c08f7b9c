//===- Tiling.cpp - Find the ops that can share a loop over tiles ---------===//
//
// A tiling grows from a seed through every large storage that all its ops cut
// alike. A pass in program order then keeps those that need nothing from a
// finished loop: not a sum over the tiles, and no op outside that reads a tile.
// The others may wait for a further pass, which makes the large values again. It
// has the very same tiles, so it gets the very same bits.
//
//===----------------------------------------------------------------------===//

#include "Tiling.h"
#include "Large.h"
#include "lowtide/Dialect/DataSizes.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

bool Tiling::hides(Value storage) const {
  return llvm::all_of(getReaders(storage), [&](Operation *op) { return cuts.contains(op); });
}

bool tide::keepsOrder(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return call && !call.isRepeatable() && !call.races();
}

namespace {

/// A region whose loops have this many units needs no finer one.
constexpr int64_t kEnoughUnits = 64;
/// A region of more storages than this is grown only once. An unrolled recurrence is one region,
/// and seeding it everywhere is quadratic.
constexpr size_t kLongRegion = 512;
/// Each reduction across the tiles may cost a pass. More than this many are not worth it.
constexpr ptrdiff_t kMaxWaits = 8;
/// So that a tiling with one pass wins, if it hides about as much.
constexpr double kWorthOfPasses = 0.7;

/// Grows a region from one storage, by taking in each op around it that can be cut alike.
class Grower {
public:
  Grower(const Scope &scope, int64_t leastUnits, bool slides)
      : scope(scope), graph(scope.graph), large(scope.streamed.storages), leastUnits(leastUnits),
        slides(slides) {}

  std::optional<Tiling> grow(Value seed, const Size &period) {
    std::optional<Tiling> tiling = gather(seed, period);
    if (!tiling)
      return std::nullopt;
    if (arePassesWorthIt())
      findWaiting(*tiling);
    if (!tiling->isNeverWhole(seed) || failed(chooseTileOfAllPasses(*tiling)))
      return std::nullopt;
    tiling->savings *= tiling->waiting.empty() ? 1 : kWorthOfPasses;
    return tiling;
  }

  std::optional<Tiling> growAlike(Value seed, const Size &period, const Tiling &earlier,
                                  bool isLast) {
    fixedUnits = earlier.units;
    std::optional<Tiling> tiling = gather(seed, period);
    if (tiling) {
      if (!isLast)
        findWaiting(*tiling);
      tiling->units = earlier.units;
      tiling->tile = earlier.tile;
      tiling->share = earlier.share;
    }
    return tiling;
  }

  const DenseSet<Value> &getLinked() const { return linked; }
  /// Whether it met a large storage that its ops do not all cut alike.
  bool leaks() const { return hasLeak; }

private:
  bool isLong() const { return scope.limits.held > 0; }

  std::optional<Cut> cutAlong(Operation *op, Value storage, const Size &period) {
    if (slides)
      return findCut(graph, op, storage, period, Reach::Sliding);
    std::optional<Cut> cut =
        findCut(graph, op, storage, period, isLong() ? Reach::Folded : Reach::Plain);
    return cut && scope.streamed.suits(*cut) ? cut : std::nullopt;
  }

  /// Strips need no common factor, since the last may run past the end.
  bool isFineEnough(const Size &factor) {
    if (slides)
      return true;
    return fixedUnits ? factor.divideExactly(*fixedUnits).has_value()
                      : graph.bound(factor) >= leastUnits;
  }

  /// The first pass of a long region may be a small part of it.
  LogicalResult chooseTileOfAllPasses(Tiling &tiling) {
    if (!isLong() || tiling.waiting.empty())
      return chooseTile(scope, tiling);
    Tiling all{.units = tiling.units};
    auto [first, last] = findEnds();
    for (Operation *op = first; op != last->getNextNode(); op = op->getNextNode())
      if (auto candidate = candidates.find(op); candidate != candidates.end())
        all.cuts.insert(*candidate);
    LogicalResult result = chooseTile(scope, all);
    std::tie(tiling.tile, tiling.share, tiling.savings) =
        std::tie(all.tile, all.share, all.savings);
    tiling.units = all.units;
    return result;
  }

  /// The ops of the first pass. The one that makes `seed` is among them.
  std::optional<Tiling> gather(Value seed, const Size &period) {
    pending = {{seed, period}};
    while (!pending.empty()) {
      auto [storage, itsPeriod] = pending.pop_back_val();
      if (linked.insert(storage).second)
        link(storage, itsPeriod);
    }
    if (candidates.empty())
      return std::nullopt;
    Tiling tiling = trim(sweep());
    if (!fixedUnits && !tiling.cuts.contains(seed.getDefiningOp()))
      return std::nullopt;
    return tiling;
  }

  bool arePassesWorthIt() {
    int64_t made = 0, given = 0;
    ptrdiff_t waits = 0;
    for (auto &[op, cut] : candidates) {
      for (const Access &read : cut.reads)
        if (read.getPeriod() != 0 && !candidates.contains(read.storage.getDefiningOp()))
          given = std::max(given, countElements(graph, read.storage));
      for (const Access &write : cut.writes) {
        made = std::max(made, countElements(graph, write.storage));
        waits += cut.nest && write.getPeriod() == 0 ? 1 : 0;
      }
    }
    return (isLong() || waits <= kMaxWaits) && made >= kLeastGrowth * given;
  }

  void findWaiting(Tiling &tiling) {
    llvm::SetVector<Operation *> waiting;
    for (auto &[op, cut] : tiling.cuts) {
      for (const Access &write : cut.writes) {
        SmallVector<Operation *> readers = getReaders(write.storage);
        auto isCandidate = [&](Operation *reader) { return candidates.contains(reader); };
        if (!large.contains(write.storage) || write.getPeriod() == 0 ||
            !llvm::all_of(readers, isCandidate) ||
            countElements(graph, write.storage) <= scope.limits.held / kSmallShare)
          continue;
        auto follows = [&](Operation *reader) {
          return candidates.at(reader).follows(write.storage, write.getPeriod());
        };
        if (!llvm::all_of(readers, follows))
          continue;
        tiling.remade[write.storage] = write.getPeriod();
        for (Operation *reader : readers)
          if (!tiling.cuts.contains(reader))
            waiting.insert(reader);
      }
    }
    if (slides && !waiting.empty())
      remakePicks(tiling, waiting);
    tiling.waiting = llvm::to_vector(waiting);
    if (waiting.empty())
      tiling.remade.clear();
    else
      tiling.units = getCommonFactor(tiling.units, units);
  }

  /// The strips of two passes differ, and so may their last bits. What was picked from a value that
  /// is made again, such as the largest of its channels, must then be picked again.
  void remakePicks(Tiling &tiling, llvm::SetVector<Operation *> &waiting) {
    auto isRemade = [&](const Access &read) { return tiling.remade.contains(read.storage); };
    for (auto &[op, cut] : tiling.cuts) {
      if (isProduct(op) || llvm::none_of(cut.reads, isRemade))
        continue;
      for (const Access &write : cut.writes) {
        if (write.getPeriod() == 0 ||
            !tiling.remade.insert({write.storage, write.getPeriod()}).second)
          continue;
        for (Operation *reader : getReaders(write.storage))
          if (!tiling.cuts.contains(reader) &&
              (candidates.contains(reader) || feedsCandidate(reader)))
            waiting.insert(reader);
      }
    }
  }

  bool feedsCandidate(Operation *op) {
    return Nest::describes(op) && !scope.otherPhase.contains(op) &&
           llvm::any_of(getReaders(op->getResult(0)),
                        [&](Operation *reader) { return candidates.contains(reader); });
  }

  /// Outputs must not depend on the plan.
  bool changesOutputs(const Cut &cut) const {
    return cut.getPiece() && cut.getPiece().getRounds() && scope.isForward;
  }

  /// Takes in all the ops that touch `storage`, or none.
  void link(Value storage, const Size &period) {
    SmallVector<Operation *> ops = getReaders(storage);
    ops.push_back(storage.getDefiningOp());
    if (llvm::any_of(ops, [&](Operation *op) { return scope.otherPhase.contains(op); }))
      return;
    std::vector<Cut> cuts;
    Size common = units;
    for (Operation *op : ops) {
      auto known = candidates.find(op);
      std::optional<Cut> cut =
          known != candidates.end() ? known->second : cutAlong(op, storage, period);
      if (!cut || !cut->follows(storage, period) || changesOutputs(*cut)) {
        hasLeak = true;
        return;
      }
      common = getCommonFactor(common, cut->extent);
      cuts.push_back(std::move(*cut));
    }
    if (!isFineEnough(common))
      return;
    units = common;
    for (Cut &cut : cuts) {
      for (const Access &access : llvm::concat<Access>(cut.reads, cut.writes))
        if (large.contains(access.storage) && access.getPeriod() != 0)
          pending.emplace_back(access.storage, access.getPeriod());
      candidates.try_emplace(cut.op, std::move(cut));
    }
  }

  /// Small generated ops, such as those on a row's statistics, may join on trial.
  std::optional<Cut> findMemberCut(Operation *op, ArrayRef<Value> tiled) {
    std::optional<Cut> cut;
    if (auto known = candidates.find(op); known != candidates.end())
      cut = known->second;
    else if (!tiled.empty() && Nest::describes(op))
      cut = cutAlong(op, tiled[0], periods.at(tiled[0]));
    if (!cut || !isFineEnough(getCommonFactor(units, cut->extent)) ||
        !llvm::all_of(tiled, [&](Value read) { return cut->follows(read, periods.at(read)); }))
      return std::nullopt;
    return cut;
  }

  /// The first and last candidates. `isBeforeInBlock` would renumber the whole graph after every
  /// loop that is outlined, so this walks outwards from one of them.
  std::pair<Operation *, Operation *> findEnds() const {
    Operation *first = candidates.begin()->first, *last = first, *up = first, *down = first;
    for (size_t unseen = candidates.size() - 1; unseen > 0;) {
      up = up ? up->getPrevNode() : nullptr;
      down = down ? down->getNextNode() : nullptr;
      for (auto [op, end] : {std::pair(up, &first), std::pair(down, &last)}) {
        if (candidates.contains(op)) {
          *end = op;
          --unseen;
        }
      }
    }
    return {first, last};
  }

  std::vector<Cut> sweep() {
    auto [first, last] = findEnds();
    std::vector<Cut> members;
    DenseSet<Value> late; // What exists only after the loop.
    bool delaysEffects = false;
    for (Operation *op = first; op != last->getNextNode() && !isa<WriteOp, GradientOp>(op);
         op = op->getNextNode()) {
      SmallVector<Value> tiled = getStoragesRead(op);
      bool waits = (delaysEffects && keepsOrder(op)) ||
                   llvm::any_of(tiled, [&](Value read) { return late.contains(read); });
      llvm::erase_if(tiled, [&](Value read) { return !periods.contains(read); });
      if (std::optional<Cut> cut = waits ? std::nullopt : findMemberCut(op, tiled)) {
        for (const Access &write : cut->writes) {
          if (write.getPeriod() == 0)
            late.insert(write.storage);
          else
            periods[write.storage] = write.getPeriod();
        }
        members.push_back(std::move(*cut));
      } else if (waits || !tiled.empty()) {
        if (definesSize(op)) // Any op may use that size, so none may come ahead of this one.
          break;
        late.insert_range(op->getResults());
        delaysEffects |= keepsOrder(op);
      }
    }
    return members;
  }

  /// Drops the ops on trial that no candidate needs, since they fuse better outside.
  Tiling trim(std::vector<Cut> members) const {
    DenseSet<Operation *> needed;
    for (const Cut &cut : llvm::reverse(members)) {
      if (!candidates.contains(cut.op) && !needed.contains(cut.op))
        continue;
      needed.insert(cut.op);
      for (const Access &read : cut.reads)
        needed.insert(read.storage.getDefiningOp());
    }
    Tiling tiling;
    for (Cut &cut : members) {
      if (!needed.contains(cut.op))
        continue;
      tiling.units = getCommonFactor(tiling.units, cut.extent);
      tiling.cuts.try_emplace(cut.op, std::move(cut));
    }
    return tiling;
  }

  const Scope &scope;
  GraphOp graph;
  const DenseSet<Value> &large;
  int64_t leastUnits;
  bool slides, hasLeak = false;
  SmallVector<std::pair<Value, Size>> pending;
  DenseSet<Value> linked;
  DenseMap<Operation *, Cut> candidates;
  DenseMap<Value, Size> periods; // The period of each storage that the region makes so far.
  Size units;
  std::optional<Size> fixedUnits; // Those of the pass before, if there is one.
};

} // namespace

std::optional<Tiling> tide::findTiling(const Scope &scope, Value seed, DenseSet<Value> &searched) {
  const Layout &layout = getLayout(seed);
  // A seed's axis may lie within one of its dimensions.
  Sizes periods;
  if (scope.streamed.periods.contains(seed))
    periods.push_back(scope.streamed.periods.at(seed));
  SmallVector<unsigned> order = layout.getDenseOrder().value_or(SmallVector<unsigned>());
  for (unsigned dim : llvm::reverse(order))
    if (Size period = layout.sizes[dim] * layout.strides[dim]; !llvm::is_contained(periods, period))
      periods.push_back(period);
  auto [limit, held] = scope.limits;
  int64_t trips = std::clamp<int64_t>(
      countElements(scope.graph, seed) / std::max<int64_t>(limit, 1), 2, kEnoughUnits);
  std::optional<Tiling> best;
  DenseSet<Value> linked;
  bool isBestClosed = false;
  auto tryEachDimension = [&](int64_t leastUnits, bool slides) {
    for (const Size &period : periods) {
      Grower grower(scope, leastUnits, slides);
      std::optional<Tiling> found = grower.grow(seed, period);
      if (grower.getLinked().size() > kLongRegion)
        linked.insert_range(grower.getLinked());
      if (found && (!best || found->savings > 1.1 * best->savings)) {
        isBestClosed = !grower.leaks() && found->share > 0.5;
        best = std::move(found);
      }
    }
  };
  // An op with a short loop makes all the tiles coarse, so it may be better left out.
  for (int64_t leastUnits :
       llvm::SmallSetVector<int64_t, 2>(llvm::from_range, ArrayRef<int64_t>{trips, 2}))
    tryEachDimension(leastUnits, /*slides=*/false);
  if (held > 0 && !isBestClosed)
    tryEachDimension(/*leastUnits=*/0, /*slides=*/true);
  // Of a long region, only a part may have been ready to run.
  if (held == 0 || !best)
    searched.insert_range(linked);
  return best;
}

std::optional<Tiling> tide::findLoneTiling(GraphOp graph, CallOp call, int64_t bytes) {
  if (!call.getWorkspaceAttr() || call.getNumResults() == 0)
    return std::nullopt;
  std::optional<Tiling> best;
  int64_t whole = graph.bound(call.getWorkspaceAttr().getValue()), mostTrips = 1;
  const Layout &layout = getLayout(call.getResult(0));
  for (auto [size, stride] : llvm::zip_equal(layout.sizes, layout.strides)) {
    std::optional<Cut> cut = findCut(graph, call, call.getResult(0), size * stride);
    // A piece or a sum over the tiles would round otherwise than the whole call.
    if (!cut || cut->factor.getKind() != FactorKind::Parallel || !cut->factor.getFixed())
      continue;
    int64_t shrinking = whole - graph.bound(cut->factor.getFixed().getValue());
    int64_t most = graph.bound(cut->extent);
    int64_t trips = std::min(llvm::divideCeilSigned(shrinking, bytes), most);
    if (trips <= mostTrips)
      continue;
    mostTrips = trips;
    best = Tiling{.units = cut->extent, .tile = roundTile(cut->extent, most, trips)};
    best->cuts.try_emplace(call, std::move(*cut));
  }
  return best;
}

std::optional<Tiling> tide::findNextPass(const Scope &scope, Value seed, const Size &period,
                                         const Tiling &earlier, bool slides, bool isLast) {
  return Grower(scope, /*leastUnits=*/0, slides).growAlike(seed, period, earlier, isLast);
}
