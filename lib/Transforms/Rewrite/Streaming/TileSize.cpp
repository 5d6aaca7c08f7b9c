//===- TileSize.cpp - How large the tiles of a region are, and what they save ===//

#include "Large.h"
#include "Tiling.h"
#include "lowtide/Analysis/Cost.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// More tiles than this cost more than they save, until a tile has `kAmpleTile` elements. Beside
/// those, launches cost nothing, and so a tile never grows with the square of a length.
static constexpr int64_t kMaxTiles = 64, kAmpleTile = 1 << 26;
/// The queries, of all heads, that keep one multiprocessor busy for most of a call.
static constexpr int64_t kBusyQueries = 384;
/// The bytes of a workspace that count as one element.
static constexpr int64_t kWorkspaceBytes = 4;
/// Strips must hold at most this part of the whole, and do at most this many times its work.
static constexpr double kWidestStrip = 0.7, kMostOverlap = 2;

/// Equal tiles need no symbolic size, and multiples of eight keep vectors aligned.
int64_t tide::roundTile(const Size &units, int64_t most, int64_t trips) {
  auto isAligned = [](int64_t tile) { return tile < 16 || tile % 8 == 0; };
  for (int64_t more = trips; units.isStatic() && more < 2 * trips; ++more)
    if (most % more == 0 && isAligned(most / more))
      return most / more;
  int64_t tile = llvm::divideCeilSigned(most, trips);
  return isAligned(tile) ? tile : tile / 8 * 8;
}

/// A piece of a GPU's attention works through all the keys, so with few queries it would leave
/// most of the multiprocessors idle for long.
static int64_t limitTrips(GraphOp graph, const Cut &cut, int64_t trips) {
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

/// What each tile costs, in elements, for a storage that `op` does not cut. Two tiles share only
/// one matrix of a stack, but that may have to come over the link.
static int64_t countReadAgain(GraphOp graph, Operation *op, Value storage) {
  constexpr int64_t kLinkSlowdown = 16;
  auto call = dyn_cast<CallOp>(op);
  Value stack = call ? call.getStack() : Value();
  if (!stack || getStorage(stack) != storage)
    return countElements(graph, storage);
  const Sizes &sizes = getLayout(stack).sizes;
  return graph.bound(sizes[1] * sizes[2]) * (call.describe().isRemote() ? kLinkSlowdown : 1);
}

namespace {

/// The elements of a region's storages.
struct Tally {
  Tally(const Scope &scope, const Tiling &tiling) {
    DenseSet<Value> counted;
    for (const auto &[op, cut] : tiling.cuts) {
      for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes)) {
        if (!counted.insert(access.storage).second)
          continue;
        int64_t elements = countElements(scope.graph, access.storage);
        if (access.getPeriod() == 0) {
          shared += countReadAgain(scope.graph, op, access.storage);
        } else if (access.storage.getDefiningOp() == op &&
                   scope.streamed.storages.contains(access.storage)) {
          bool isHidden = tiling.isNeverWhole(access.storage), exists = meetsCall(access.storage);
          largest = std::max(largest, isHidden && exists ? elements : 0);
          hidden += isHidden && exists ? elements : 0;
          // Fusion would have spared this one, but the loop must write it whole.
          exposed += isHidden || exists ? 0 : elements;
        }
      }
    }
  }

  /// What is gained if a tile is this `part` of the whole.
  double getSavings(double part) const {
    return static_cast<double>(hidden) * static_cast<double>(hidden) /
           static_cast<double>(hidden + exposed) * (1 - part);
  }

  int64_t largest = 0, hidden = 0, exposed = 0, shared = 0;
};

/// The most elements that the values of a tile have at once, of those that fusion cannot spare.
class Holding {
public:
  Holding(GraphOp graph, const Tiling &tiling) {
    DenseMap<Value, size_t> places;
    for (auto [step, entry] : llvm::enumerate(tiling.cuts)) {
      for (const Access &read : entry.second.reads)
        if (auto place = places.find(read.storage); place != places.end())
          values[place->second].last = step;
      if (auto call = dyn_cast<CallOp>(entry.first); call && entry.second.factor.getFixed()) {
        int64_t bytes = graph.bound(call.getScratch() - entry.second.factor.getFixed().getValue());
        if (SlideAttr slide = entry.second.factor.getSlide())
          bytes += graph.bound(slide.getWorkspace().getValue());
        values.push_back(
            {&entry.second, std::max<int64_t>(bytes, 0) / kWorkspaceBytes, step, step});
      }
      for (const Access &write : entry.second.writes) {
        if (write.getPeriod() == 0 || !meetsCall(write.storage))
          continue;
        places[write.storage] = values.size();
        values.push_back({&entry.second, countElements(graph, write.storage), step, step});
      }
    }
    steps = tiling.cuts.size();
  }

  /// `getPart` gives the part of an op's loop that a tile runs.
  double count(function_ref<double(const Cut &)> getPart) const {
    std::vector<double> changes(steps + 1);
    for (const Held &value : values) {
      double elements = static_cast<double>(value.elements) * getPart(*value.maker);
      changes[value.first] += elements;
      changes[value.last + 1] -= elements;
    }
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return std::ranges::max(changes);
  }

  double countWhole() const {
    return count([](const Cut &) { return 1.0; });
  }

private:
  struct Held {
    const Cut *maker;
    int64_t elements;
    size_t first, last;
  };

  std::vector<Held> values;
  size_t steps;
};

LogicalResult chooseStrips(const Scope &scope, Tiling &tiling, const Tally &tally) {
  std::optional<Halos> halos = findHalos(tiling.cuts);
  if (!halos)
    return failure();
  Holding holding(scope.graph, tiling);
  auto countHeld = [&](int64_t tile) {
    return holding.count([&](const Cut &cut) {
      return static_cast<double>(halos->strips[cut.op].count(tile)) /
             static_cast<double>(cut.extent.getConstant());
    });
  };
  auto getOverlap = [&](int64_t tile) {
    double own = 0, all = 0;
    for (const auto &[op, cut] : tiling.cuts) {
      const Strip &strip = halos->strips[op];
      auto elements = static_cast<double>(countElements(scope.graph, cut.writes[0].storage));
      own += elements;
      all += elements * static_cast<double>(strip.count(tile)) /
             static_cast<double>(strip.steps * tile);
    }
    return all / own;
  };
  auto wanted = static_cast<double>(scope.limits.held);
  auto tiles = llvm::seq<int64_t>(1, std::max<int64_t>(halos->units / 2, 1));
  int64_t tile = *llvm::partition_point(tiles, [&](int64_t each) {
    return countHeld(each + 1) <= wanted || getOverlap(each) > kMostOverlap;
  });
  tiling.units = halos->units;
  tiling.tile = roundTile(tiling.units, halos->units, llvm::divideCeilSigned(halos->units, tile));
  for (const auto &[op, cut] : tiling.cuts) {
    const Strip &strip = halos->strips[op];
    if (SlideAttr slide = cut.factor ? cut.factor.getSlide() : SlideAttr())
      tiling.tile = std::max(
          tiling.tile, llvm::divideCeilSigned(slide.getLeast() - strip.count(0), strip.steps));
  }
  tiling.tile = std::min(tiling.tile, halos->units);
  double held = countHeld(tiling.tile), part = held / std::max(holding.countWhole(), 1.0);
  tiling.share = std::min(wanted / std::max(held, 1.0), 1.0);
  bool saves = tally.hidden > 0 && part <= kWidestStrip && tiling.tile < halos->units;
  tiling.savings = saves ? tally.getSavings(part) / getOverlap(tiling.tile) : 0;
  tiling.halos = std::move(halos);
  return success(saves);
}

} // namespace

double Tiling::getSkew(GraphOp graph) const {
  double skew = 1;
  if (graph.getProductsAttr())
    for (const auto &[op, cut] : cuts)
      for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes))
        if (access.getPeriod() != 0)
          skew = std::max(skew, graph.getSkew(getLayout(access.storage).getSpan(), units));
  return skew;
}

LogicalResult tide::chooseTile(const Scope &scope, Tiling &tiling) {
  Tally tally(scope, tiling);
  if (tiling.slides())
    return chooseStrips(scope, tiling, tally);
  GraphOp graph = scope.graph;
  auto [limit, held] = scope.limits;
  // Every tile reads the weights and the sums again, and those exist whole anyway.
  int64_t whole = tally.largest;
  int64_t wanted = std::max(std::clamp<int64_t>(std::max(limit, whole / kMaxTiles), 1, kAmpleTile),
                            tally.shared / 4);
  if (held > 0 && whole > 0) {
    whole = static_cast<int64_t>(Holding(graph, tiling).countWhole());
    wanted = std::max(held, tally.shared / 4);
  }
  int64_t most = graph.bound(tiling.units);
  double skew = tiling.getSkew(graph);
  whole = std::llround(static_cast<double>(whole) * skew); // As if every unit were at its largest.
  int64_t trips = std::min(llvm::divideCeilSigned(whole, wanted), most);
  for (auto &[op, cut] : tiling.cuts)
    trips = limitTrips(graph, cut, trips);
  if (trips < 2)
    return failure();
  tiling.tile = roundTile(tiling.units, most, trips);
  double part = static_cast<double>(tiling.tile) / static_cast<double>(most);
  tiling.savings = tally.getSavings(std::min(part * skew, 1.0));
  // An inner loop has sums of its own, and several passes must have the very same tiles.
  if (held > 0)
    tiling.share = std::min(static_cast<double>(held) / (part * static_cast<double>(whole)), 1.0);
  else if (tiling.tile == 1 && whole / most > 2 * wanted &&
           tally.hidden / most > 2 * tally.shared && tiling.waiting.empty() &&
           !graph->getParentOfType<StreamOp>())
    tiling.innerLimit = wanted;
  return success();
}
