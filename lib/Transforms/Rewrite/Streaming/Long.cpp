//===- Long.cpp - Regions that go on through the values between blocks ----===//

#include "Long.h"
#include "Large.h"
#include "lowtide/Analysis/Liveness.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetOperations.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// An axis with fewer units cannot make tiles small, so windows must do that.
constexpr int64_t kLeastUnits = 8;
/// Each storage that is needed whole, and each sum of forward, may cost a pass over all before it.
constexpr size_t kMostStalls = 16;
/// A region has narrowed to its end where it holds this many times less than it once did.
constexpr int64_t kNeck = 256;
/// Tiles that hold less spend their time in launches, and those that hold more gain no more speed.
constexpr int64_t kLeastHeld = 1 << 18, kMostHeld = int64_t{1} << 31;
/// The coarsest tiles hold one part in this many of forward's values, and each further size a
/// quarter of the one before. A graph too huge for the coarsest has one more.
constexpr int64_t kCoarsest = 8, kSizes = 3;
/// With more steps than this, that further size would spend nearly all its time in launches.
constexpr size_t kFewSteps = 1000;

/// All that one axis, such as the samples, runs through in forward and in backward.
struct Axis {
  llvm::MapVector<Value, Size> periods;
  /// Some op needs these whole: it cannot be cut alike, or it sums over the axis to make them.
  DenseSet<Value> blocked, sums;
  Size units;
  size_t stalls = 0;
  int64_t elements = 0;
};

class AxisFinder {
public:
  AxisFinder(GraphOp graph, Limits limits) : graph(graph), limits(limits), liveness(graph) {}

  Streamed run() {
    SmallVector<Value> seeds;
    for (auto &[storage, range] : liveness.getStorages())
      if (isIntermediate(storage, range) && countElements(graph, storage) > limits.large)
        seeds.push_back(storage);
    found.storages.insert_range(seeds);
    DenseSet<Value> kept;
    std::ranges::stable_sort(seeds, std::greater(),
                             [&](Value seed) { return countElements(graph, seed); });
    for (Value seed : seeds) {
      if (found.periods.contains(seed) || !meetsCall(seed))
        continue;
      if (std::optional<Axis> axis = findBest(seed)) {
        found.periods.insert_range(axis->periods);
        found.storages.insert_range(axis->periods.keys());
        kept.insert_range(axis->blocked);
        kept.insert_range(axis->sums);
        kept.insert_range(findNecks(*axis));
      }
    }
    for (Value storage : kept)
      found.erase(storage);
    return std::move(found);
  }

private:
  std::optional<Axis> findBest(Value seed) {
    std::optional<Axis> best;
    const Layout &layout = getLayout(seed);
    SmallVector<unsigned> order = layout.getDenseOrder().value_or(SmallVector<unsigned>());
    for (unsigned dim : llvm::reverse(order)) {
      std::optional<Axis> axis = follow(seed, layout.sizes[dim] * layout.strides[dim]);
      if (axis && (!best || axis->elements > best->elements))
        best = std::move(axis);
    }
    return best;
  }

  bool isFollowed(Value storage) {
    const auto *range = liveness.getStorages().find(storage);
    return range != liveness.getStorages().end() && isIntermediate(storage, range->second) &&
           !found.periods.contains(storage);
  }

  /// Whether a far larger value is made from `sum`, as it is from a norm's mean.
  bool feedsBack(Value sum) {
    llvm::SmallSetVector<Value, 8> made;
    made.insert(sum);
    for (size_t next = 0; next < made.size() && next < kMostStalls; ++next) {
      if (countElements(graph, made[next]) >= kLeastUnits * countElements(graph, sum))
        return true;
      for (Operation *reader : getReaders(made[next]))
        made.insert_range(reader->getResults());
    }
    return false;
  }

  void add(Axis &axis, const Cut &cut) {
    axis.units = getCommonFactor(axis.units, cut.extent);
    for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes))
      if (access.getPeriod() != 0 && access.staysInTile() && isFollowed(access.storage))
        axis.periods.try_emplace(access.storage, access.getPeriod());
    for (const Access &write : cut.writes)
      if (write.getPeriod() == 0 && axis.sums.insert(write.storage).second && cut.nest &&
          sumsFloats(*cut.nest) && cut.op->isBeforeInBlock(graph.getEndForward()) &&
          feedsBack(write.storage))
        ++axis.stalls;
  }

  std::optional<Axis> follow(Value seed, const Size &period) {
    Axis axis;
    axis.periods[seed] = period;
    DenseMap<Operation *, Cut> cuts;
    for (size_t next = 0; next < axis.periods.size() && !refused.contains({seed, period}); ++next) {
      auto [storage, its] = axis.periods.begin()[next];
      SmallVector<Operation *> ops = getReaders(storage);
      ops.push_back(storage.getDefiningOp());
      for (Operation *op : ops) {
        std::optional<Cut> cut =
            cuts.contains(op) ? std::nullopt : findCut(graph, op, storage, its, Reach::Folded);
        if (cut && found.suits(*cut) &&
            graph.bound(getCommonFactor(axis.units, cut->extent)) >= kLeastUnits)
          add(axis, cuts.try_emplace(op, std::move(*cut)).first->second);
        if (auto known = cuts.find(op); known == cuts.end() || !known->second.follows(storage, its))
          axis.blocked.insert(storage);
      }
      int64_t elements = countElements(graph, storage);
      bool isBlocked = axis.blocked.contains(storage) && elements > kLeastHeld / kNeck;
      axis.elements += elements;
      axis.stalls += isBlocked && elements * kNeck > countElements(graph, seed) ? 1 : 0;
      if (axis.stalls > kMostStalls || (isBlocked && 2 * elements > countElements(graph, seed)))
        for (const auto &[each, itsPeriod] : axis.periods)
          refused.insert({each, itsPeriod});
    }
    return refused.contains({seed, period}) ? std::nullopt : std::optional(std::move(axis));
  }

  /// The values that are all that is left of the axis after a block, such as pooled embeddings.
  /// Backward reads them from forward, since they take a whole region to make.
  SmallVector<Value> findNecks(const Axis &axis) {
    ArrayRef<Operation *> steps = liveness.getSteps().take_front(liveness.getEndOfForward());
    DenseMap<Value, Operation *> lastReads;
    for (Operation *op : steps)
      for (Value read : getStoragesRead(op))
        if (axis.periods.contains(read))
          lastReads[read] = op;
    SmallVector<Value> necks;
    int64_t live = 0, most = 0;
    for (Operation *op : steps) {
      for (Value read : getStoragesRead(op))
        live -= lastReads.lookup(read) == op ? countElements(graph, read) : 0;
      for (Value result : op->getResults())
        live += lastReads.contains(result) ? countElements(graph, result) : 0;
      most = std::max(most, live);
      if (live <= most / kNeck || (most > limits.held && live <= limits.held / kSmallShare))
        llvm::copy_if(op->getResults(), std::back_inserter(necks),
                      [&](Value result) { return axis.periods.contains(result); });
    }
    return necks;
  }

  GraphOp graph;
  Limits limits;
  Liveness liveness;
  Streamed found;
  /// The cuts that lead to an axis which will not do, so that it is followed only once.
  struct Refused {
    bool contains(const std::pair<Value, Size> &cut) const {
      return llvm::is_contained(periods.lookup(cut.first), cut.second);
    }
    void insert(const std::pair<Value, Size> &cut) { periods[cut.first].push_back(cut.second); }

    DenseMap<Value, Sizes> periods;
  } refused;
};

/// Whether `op` has windows or scatters, whose regions are finer if they are long.
bool spreads(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return call && llvm::any_of(call.describe().getFactors(), [](FactorAttr factor) {
           return factor.getSlide() || factor.getKind() == FactorKind::Carried;
         });
}

/// A short region ends at a product of small values. These are the large ones that pass it by.
DenseSet<Value> findBypasses(GraphOp graph, const DenseSet<Value> &large) {
  DenseSet<Value> found, open, passing;
  for (Operation &op : *graph.getBody()) {
    if (isa<EndForwardOp>(op))
      break;
    SmallVector<Value> touched = getStoragesRead(&op);
    found.insert_range(
        llvm::make_filter_range(touched, [&](Value read) { return passing.contains(read); }));
    llvm::append_range(touched, op.getResults());
    llvm::erase_if(touched, [&](Value each) { return !large.contains(each); });
    open.insert_range(touched);
    if (touched.empty() && isProduct(&op))
      passing.insert_range(std::exchange(open, {}));
  }
  return found;
}

/// Whether long regions could hide much that short ones leave whole.
bool gains(GraphOp graph, Limits limits, int64_t total) {
  DenseSet<Value> inShort = findLarge(graph, limits.large);
  llvm::set_subtract(inShort, findBypasses(graph, inShort));
  int64_t gained = 0;
  for (Value storage : findStreamed(graph, limits).storages)
    if (meetsCall(storage) &&
        (!inShort.contains(storage) || llvm::any_of(getReaders(storage), spreads)))
      gained += countElements(graph, storage);
  return gained >= total / kCoarsest;
}

} // namespace

bool Streamed::suits(const Cut &cut) const {
  return llvm::all_of(llvm::concat<const Access>(cut.reads, cut.writes), [&](const Access &access) {
    auto known = periods.find(access.storage);
    return known == periods.end() || access.getPeriod() == 0 || access.getPeriod() == known->second;
  });
}

void Streamed::addCopy(Value original, Value copy) {
  if (storages.contains(original))
    storages.insert(copy);
  if (periods.contains(original))
    periods[copy] = periods.lookup(original);
}

void Streamed::erase(Value storage) {
  storages.erase(storage);
  periods.erase(storage);
}

Streamed tide::findStreamed(GraphOp graph, Limits limits) {
  return limits.held == 0 ? Streamed{findLarge(graph, limits.large)}
                          : AxisFinder(graph, limits).run();
}

SmallVector<Limits> tide::proposeVariants(GraphOp graph) {
  SmallVector<int64_t> proposed = proposeLimits(graph);
  auto variants = llvm::map_to_vector(proposed, [](int64_t limit) { return Limits{limit}; });
  Liveness liveness(graph);
  int64_t total = 0, gradients = 0;
  for (auto &[storage, range] : liveness.getStorages()) {
    gradients += range.isGradient ? countElements(graph, storage) : 0;
    if (isIntermediate(storage, range) && range.first < liveness.getEndOfForward() &&
        meetsCall(storage))
      total += countElements(graph, storage);
  }
  // A loop holds the sums of all its gradients from its first tile on.
  int64_t least = std::max(gradients / 2, kLeastHeld), coarsest = total / kCoarsest;
  int64_t held = std::min(coarsest, std::max(kMostHeld, 4 * least));
  if (proposed.empty() || held < least || !gains(graph, {proposed.front(), held}, total))
    return variants;
  bool hasFurther = coarsest > kMostHeld && liveness.getSteps().size() <= kFewSteps;
  for (size_t size = 0; size < kSizes + (hasFurther ? 1 : 0) && held >= least; ++size, held /= 4)
    variants.push_back({proposed[std::min(size, proposed.size() - 1)], held});
  return variants;
}
