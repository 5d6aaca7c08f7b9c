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
#include "lowtide/Analysis/Cost.h"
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
  return call && !call.isRepeatable();
}

namespace {

/// More tiles than this cost more than they save, until a tile has `kAmpleTile` elements. Beside
/// those, launches cost nothing, and so a tile never grows with the square of a length.
constexpr int64_t kMaxTiles = 64, kAmpleTile = 1 << 26;
/// A region of more storages than this is grown only once. An unrolled recurrence is one region,
/// and seeding it everywhere is quadratic.
constexpr size_t kLongRegion = 512;

/// The queries, of all heads, that keep one multiprocessor busy for most of a call.
constexpr int64_t kBusyQueries = 384;
/// Each reduction across the tiles may cost a pass. More than this many are not worth it.
constexpr ptrdiff_t kMaxWaits = 8;
/// So that a tiling with one pass wins, if it hides about as much.
constexpr double kWorthOfPasses = 0.7;

/// Equal tiles need no symbolic size, and multiples of eight keep vectors aligned.
int64_t roundTile(const Size &units, int64_t most, int64_t trips) {
  auto isAligned = [](int64_t tile) { return tile < 16 || tile % 8 == 0; };
  for (int64_t more = trips; units.isStatic() && more < 2 * trips; ++more)
    if (most % more == 0 && isAligned(most / more))
      return most / more;
  int64_t tile = llvm::divideCeilSigned(most, trips);
  return isAligned(tile) ? tile : tile / 8 * 8;
}

/// Grows a region from one storage, by taking in each op around it that can be cut alike.
class Grower {
public:
  Grower(GraphOp graph, const DenseSet<Value> &large, const DenseSet<Operation *> &otherPhase,
         int64_t limit, int64_t leastUnits)
      : graph(graph), large(large), otherPhase(otherPhase), limit(limit), leastUnits(leastUnits) {}

  std::optional<Tiling> grow(Value seed, const Size &period) {
    std::optional<Tiling> tiling = gather(seed, period);
    if (!tiling)
      return std::nullopt;
    if (arePassesWorthIt())
      findWaiting(*tiling);
    if (!isNeverWhole(*tiling, seed) || !chooseTile(*tiling))
      return std::nullopt;
    return tiling;
  }

  std::optional<Tiling> growAlike(Value seed, const Size &period, const Tiling &earlier) {
    fixedUnits = earlier.units;
    std::optional<Tiling> tiling = gather(seed, period);
    if (tiling) {
      findWaiting(*tiling);
      tiling->units = earlier.units;
      tiling->tile = earlier.tile;
    }
    return tiling;
  }

  const DenseSet<Value> &getLinked() const { return linked; }

private:
  bool isFineEnough(const Size &factor) {
    return fixedUnits ? factor.divideExactly(*fixedUnits).has_value()
                      : graph.bound(factor) >= leastUnits;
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
    return waits <= kMaxWaits && made >= kLeastGrowth * given;
  }

  void findWaiting(Tiling &tiling) {
    llvm::SetVector<Operation *> waiting;
    for (auto &[op, cut] : tiling.cuts) {
      for (const Access &write : cut.writes) {
        SmallVector<Operation *> readers = getReaders(write.storage);
        auto isCandidate = [&](Operation *reader) { return candidates.contains(reader); };
        if (!large.contains(write.storage) || write.getPeriod() == 0 ||
            !llvm::all_of(readers, isCandidate))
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
    tiling.waiting = llvm::to_vector(waiting);
    if (waiting.empty())
      tiling.remade.clear();
    else
      tiling.units = getCommonFactor(tiling.units, units);
  }

  static bool isNeverWhole(const Tiling &tiling, Value storage) {
    return tiling.hides(storage) || tiling.remade.contains(storage);
  }

  /// Outputs must not depend on the plan.
  bool changesOutputs(const Cut &cut) {
    return cut.getPiece() && cut.getPiece().getRounds() &&
           otherPhase.contains(graph.getEndForward());
  }

  /// Takes in all the ops that touch `storage`, or none.
  void link(Value storage, const Size &period) {
    SmallVector<Operation *> ops = getReaders(storage);
    ops.push_back(storage.getDefiningOp());
    if (llvm::any_of(ops, [&](Operation *op) { return otherPhase.contains(op); }))
      return;
    std::vector<Cut> cuts;
    Size common = units;
    for (Operation *op : ops) {
      auto known = candidates.find(op);
      std::optional<Cut> cut =
          known != candidates.end() ? known->second : findCut(graph, op, storage, period);
      if (!cut || !cut->follows(storage, period) || changesOutputs(*cut))
        return;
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
      cut = findCut(graph, op, tiled[0], periods.at(tiled[0]));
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

  /// A piece of a GPU's attention works through all the keys, so with few queries it would leave
  /// most of the multiprocessors idle for long.
  int64_t limitTrips(const Cut &cut, int64_t trips) {
    const planning::Device &device = *getDevice(graph);
    if (!device.isGpu || !isProduct(cut.op))
      return trips;
    planning::Work work = getWork(graph, cut.op, device);
    bool isAttention = work.algorithm != planning::Algorithm::Product &&
                       work.algorithm != planning::Algorithm::Other;
    if (!isAttention || cut.reads.front().dim != 2)
      return trips;
    auto queries = static_cast<int64_t>(work.matrices * work.rows);
    return std::min(trips, std::max<int64_t>(queries / (kBusyQueries * device.multiprocessors), 2));
  }

  bool chooseTile(Tiling &tiling) {
    int64_t largest = 0, hidden = 0, exposed = 0, shared = 0;
    DenseSet<Value> counted;
    for (auto &[op, cut] : tiling.cuts) {
      for (const Access &access : llvm::concat<Access>(cut.reads, cut.writes)) {
        if (!counted.insert(access.storage).second)
          continue;
        int64_t elements = countElements(graph, access.storage);
        if (access.getPeriod() == 0) {
          shared += elements;
        } else if (access.storage.getDefiningOp() == op && large.contains(access.storage)) {
          bool isHidden = isNeverWhole(tiling, access.storage);
          if (isHidden && meetsCall(access.storage)) {
            largest = std::max(largest, elements);
            hidden += elements;
          }
          // Fusion would have spared this one, but the loop must write it whole.
          exposed += isHidden || meetsCall(access.storage) ? 0 : elements;
        }
      }
    }
    // Every tile reads the weights and the sums again, and those exist whole anyway.
    int64_t wanted = std::max(
        std::clamp<int64_t>(std::max(limit, largest / kMaxTiles), 1, kAmpleTile), shared / 4);
    int64_t most = graph.bound(tiling.units);
    int64_t trips = std::min(llvm::divideCeilSigned(largest, wanted), most);
    for (auto &[op, cut] : tiling.cuts)
      trips = limitTrips(cut, trips);
    if (trips < 2)
      return false;
    tiling.tile = roundTile(tiling.units, most, trips);
    tiling.savings = static_cast<double>(hidden) * static_cast<double>(hidden) /
                     static_cast<double>(hidden + exposed) *
                     (1 - static_cast<double>(tiling.tile) / static_cast<double>(most)) *
                     (tiling.waiting.empty() ? 1 : kWorthOfPasses);
    // An inner loop has sums of its own, and several passes must have the very same tiles.
    if (tiling.tile == 1 && largest / most > 2 * wanted && hidden / most > 2 * shared &&
        tiling.waiting.empty() && !graph->getParentOfType<StreamOp>())
      tiling.innerLimit = wanted;
    return true;
  }

  GraphOp graph;
  const DenseSet<Value> &large;
  const DenseSet<Operation *> &otherPhase;
  int64_t limit, leastUnits;
  SmallVector<std::pair<Value, Size>> pending;
  DenseSet<Value> linked;
  DenseMap<Operation *, Cut> candidates;
  DenseMap<Value, Size> periods; // The period of each storage that the region makes so far.
  Size units;
  std::optional<Size> fixedUnits; // Those of the pass before, if there is one.
};

} // namespace

std::optional<Tiling> tide::findTiling(GraphOp graph, Value seed, const DenseSet<Value> &large,
                                       const DenseSet<Operation *> &otherPhase, int64_t limit,
                                       DenseSet<Value> &searched) {
  const Layout &layout = getLayout(seed);
  SmallVector<unsigned> order = layout.getDenseOrder().value_or(SmallVector<unsigned>());
  int64_t trips =
      std::clamp<int64_t>(countElements(graph, seed) / std::max<int64_t>(limit, 1), 2, kMaxTiles);
  std::optional<Tiling> best;
  // An op with a short loop makes all the tiles coarse, so it may be better left out.
  for (int64_t leastUnits :
       llvm::SmallSetVector<int64_t, 2>(llvm::from_range, ArrayRef<int64_t>{trips, 2})) {
    for (unsigned dim : llvm::reverse(order)) {
      Grower grower(graph, large, otherPhase, limit, leastUnits);
      std::optional<Tiling> found = grower.grow(seed, layout.sizes[dim] * layout.strides[dim]);
      if (grower.getLinked().size() > kLongRegion)
        searched.insert_range(grower.getLinked());
      if (found && (!best || found->savings > 1.1 * best->savings))
        best = std::move(found);
    }
  }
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

std::optional<Tiling> tide::findNextPass(GraphOp graph, Value seed, const Size &period,
                                         const DenseSet<Value> &large,
                                         const DenseSet<Operation *> &otherPhase,
                                         const Tiling &earlier) {
  return Grower(graph, large, otherPhase, /*limit=*/0, /*leastUnits=*/0)
      .growAlike(seed, period, earlier);
}
