//===- Fuse.cpp - Decide which nests become one kernel --------------------===//
//
// A value that stays in registers costs neither memory nor a trip to it. So
// every generic starts as a nest of its own, and sweeps combine them.
// Inlining removes values that need never exist. Splitting gives narrow
// reductions enough parallel work. Merging then joins nests that walk the same
// memory, rows before columns, since a value can be merged with only one kind.
//
//===----------------------------------------------------------------------===//

#include "../Remarks.h"
#include "../Utils.h"
#include "FusionGraph.h"
#include "NestFusion.h"
#include "Variance.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_FUSEPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A nest with fewer points than this is dominated by its launch.
constexpr int64_t kSmallSpace = 65536;
/// Every layer may read one mask or one weight, so only the nearest readers are tried.
constexpr int kMaxSiblings = 16;
/// A nest this many times smaller than another may not cut that one's rows below this width.
constexpr int64_t kMuchSmaller = 32, kLeastWidth = 32;
/// The most nests between a variance and the partial sums of its mean.
constexpr int kMaxStepsToCenter = 6;

/// Decides on a `FusionGraph` which nests to combine, and then has it rewrite the IR once.
class Fuser {
public:
  Fuser(GraphOp op, const planning::Device &device, Remarks remarks)
      : graph(op), device(device), bounds(op.getBounds()), products(op.listProductBounds()),
        remarks(remarks) {}

  void run() {
    size_t nests = graph.groups.size();
    sweep([&](int group) { inlineIntoReaders(group); });
    sweep([&](int group) { split(group); });
    for (bool columns : {false, true})
      sweep([&](int group) { mergeIntoEarlier(group, columns); });
    sweep([&](int group) { mergeTotals(group); });
    graph.rewrite();
    auto isKernel = [](const FusionGraph::Group &group) { return !group.isDead(); };
    remarks.statistics({{"Nests", nests},
                        {"Inlined", numInlined},
                        {"Split", numSplit},
                        {"Merged", numMerged},
                        {"Kernels", llvm::count_if(graph.groups, isKernel)}});
  }

private:
  void sweep(function_ref<void(int)> visit) {
    auto order = llvm::to_vector(llvm::seq(static_cast<int>(graph.groups.size())));
    std::ranges::stable_sort(order, {}, [&](int group) { return graph.groups[group].position; });
    for (int group : order)
      if (!graph.groups[group].isDead())
        visit(group);
  }

  int64_t countPoints(const Nest &nest) const {
    return product(nest.extents).upperBound(bounds, products);
  }

  /// The bytes that stay alive only because `group` is delayed to `position`.
  int64_t getBytesKept(int group, double position) const {
    int64_t bytes = 0;
    for (int id : graph.groups[group].nest.getLoadedBuffers()) {
      const FusionGraph::Storage &storage = graph.storages[id];
      if (graph.getLastRead(id) < position &&
          !(storage.value && storage.value.getDefiningOp<InputOp>()))
        bytes += storage.bytes;
    }
    return bytes;
  }

  int64_t getBytesStored(int group) const {
    int64_t bytes = 0;
    for (const Nest::Store &store : graph.groups[group].nest.stores)
      bytes += graph.storages[store.buffer].bytes;
    return bytes;
  }

  /// Whether `group` can run at the later `position` without holding more
  /// bytes over a call than its results would.
  bool isCheapToDelay(int group, double position) const {
    return !graph.hasCallBetween(graph.groups[group].position, position) ||
           getBytesKept(group, position) <= getBytesStored(group) * 9 / 8;
  }

  /// Whether computing `producer` wherever it is read beats storing it.
  bool isCheapToRepeat(const Nest &producer) const {
    int buffer = producer.stores[0].buffer;
    const FusionGraph::Storage &storage = graph.storages[buffer];
    double evaluations = 0, cost = 0,
           points = std::max(1.0, static_cast<double>(countPoints(producer)));
    for (int reader : llvm::make_second_range(storage.readers)) {
      const Nest &nest = graph.groups[reader].nest;
      for (const Nest::Node &node : nest.nodes)
        evaluations += node.loads(buffer) ? static_cast<double>(countPoints(nest)) : 0;
    }
    if (evaluations <= points)
      return true;
    for (const Nest::Node &node : producer.nodes)
      cost += node.getCost();
    if (evaluations > 4 * points)
      return cost <= 4 && producer.getLoadedBuffers().size() <= 1;
    // The work counts the store too, so this allows reading a little more than it.
    return cost <= 16 &&
           producer.getWork(bounds, products).bytes <= 2.25 * static_cast<double>(storage.bytes);
  }

  /// Whether combining `small` with `large` into `both` cuts the innermost loop too short for a
  /// vector, as statistics for each group of channels would. A small value is cheaper to store.
  bool narrows(const Nest &small, const Nest &large, const Nest &both) const {
    if (both.getRank() <= large.getRank() || countPoints(large) <= kSmallSpace ||
        countPoints(small) > countPoints(large) / kMuchSmaller)
      return false;
    auto getWidth = [&](Nest nest) {
      nest.arrange(bounds);
      return nest.extents.back().upperBound(bounds);
    };
    int64_t width = getWidth(both);
    return width < kLeastWidth && width < getWidth(large);
  }

  void inlineIntoReaders(int id) {
    const FusionGraph::Group &group = graph.groups[id];
    if (group.nest.reduced != 0 || group.nest.stores.size() != 1)
      return;
    const FusionGraph::Storage &storage = graph.storages[group.nest.stores[0].buffer];
    bool isConstant = group.nest.getLoadedBuffers().empty() && group.nest.nodes.size() <= 2;
    auto refuse = [&](StringRef reason) { remarks.missed(group.loc, "NotInlined", reason); };
    if (!isConstant && !storage.otherReads.empty())
      return refuse("a call or the caller needs it in memory");
    if (!isConstant && !isCheapToRepeat(group.nest))
      return refuse("its readers would repeat too much work");
    std::vector<std::pair<int, Nest>> inlined;
    for (auto [position, reader] : storage.readers) {
      // If one reader needs it stored, every reader may as well load it. Only a constant is
      // inlined wherever it can be.
      if (!isConstant && graph.hasBarrierBetween(group.position, position))
        return refuse("forward ends, or an input changes, before it is read");
      if (!isConstant && !isCheapToDelay(id, position))
        return refuse("its operands would stay alive across a call");
      std::optional<Nest> nest = inlineProducer(group.nest, graph.groups[reader].nest);
      if (nest && !isConstant && narrows(group.nest, graph.groups[reader].nest, *nest))
        return refuse("a reader's innermost loop would grow too short");
      if (nest && !isTooLarge(*nest))
        inlined.emplace_back(reader, std::move(*nest));
      else if (!isConstant)
        return refuse(nest ? "a reader's kernel would grow too large"
                           : "a reader's loops cannot be lined up with its own");
    }
    if (!inlined.empty()) {
      remarks.passed(group.loc, "Inlined", "it is computed where it is read");
      ++numInlined;
    }
    for (auto &[reader, nest] : inlined)
      graph.replace(reader, std::move(nest));
    graph.prune(id);
  }

  /// Whether one of `buffers` is made from the total of a split reduction over `source`.
  bool awaitsTotal(ArrayRef<int> buffers, int source, int depth = kMaxStepsToCenter) const {
    return depth > 0 && llvm::any_of(buffers, [&](int buffer) {
             const FusionGraph::Storage &storage = graph.storages[buffer];
             if (storage.producer < 0)
               return false;
             SmallVector<int> read = graph.groups[storage.producer].nest.getLoadedBuffers();
             return storage.value ? awaitsTotal(read, source, depth - 1)
                                  : llvm::is_contained(read, source);
           });
  }

  void split(int id) {
    if (graph.groups[id].nest.reduced == 0)
      return;
    Nest nest = graph.groups[id].nest;
    auto partials = static_cast<int>(graph.storages.size());
    std::optional<Nest> total = splitReduction(nest, partials, device, bounds);
    if (!total)
      return;
    remarks.passed(graph.groups[id].loc, "Split",
                   "it has too little parallel work, so a second kernel combines partial results");
    ++numSplit;
    if (std::optional<Variance> variance = findVariance(nest);
        variance && awaitsTotal(variance->centers, variance->buffer))
      centerPartsApart(*variance, nest, *total, partials + 1);
    for (const Nest::Store &store : nest.stores)
      graph.addStorage({.layout = Layout::contiguous(nest.count(~nest.reduced)),
                        .bytes = nest.getFootprint(store.at, nest.nodes[store.node].type)
                                     .upperBound(bounds, products)});
    graph.replace(id, std::move(nest));
    graph.addGroup({std::move(*total), graph.groups[id].position + 0.5, graph.groups[id].loc});
  }

  /// Finds where the two groups could run as one: after all that `second`
  /// reads, and before all else that reads `first`.
  std::optional<double> findPosition(int first, int second) const {
    double early = graph.groups[first].position, late = graph.groups[second].position;
    if (graph.hasBarrierBetween(early, late))
      return std::nullopt;
    double ready = graph.getSizesKnown(second), deadline = late + 1;
    int64_t handedOver = 0;
    for (int storage : graph.groups[second].nest.getLoadedBuffers()) {
      if (graph.storages[storage].producer != first)
        ready = std::max(ready, graph.getDefinition(storage));
      if (graph.getLastRead(storage) <= late)
        handedOver += graph.storages[storage].bytes;
    }
    for (const Nest::Store &store : graph.groups[first].nest.stores) {
      const FusionGraph::Storage &storage = graph.storages[store.buffer];
      if (!storage.otherReads.empty())
        deadline = std::min(deadline, storage.otherReads.front());
      auto other = llvm::find_if(storage.readers, [&](auto read) { return read.second != second; });
      if (other != storage.readers.end())
        deadline = std::min(deadline, other->first);
    }
    double position = ready < early ? early : deadline > late ? late : (ready + deadline) / 2;
    if (!(ready < position && position < deadline) || !isCheapToDelay(first, position))
      return std::nullopt;
    int64_t allowance = handedOver + countPoints(graph.groups[second].nest) / 2;
    if (graph.hasCallBetween(position, late) && getBytesStored(second) > allowance)
      return std::nullopt;
    return position;
  }

  bool reducesColumns(Nest nest) const {
    if (nest.reduced == 0)
      return false;
    nest.arrange(bounds);
    return !nest.isReduced(nest.getRank() - 1);
  }

  /// Whether it would be reduced with neighbouring threads or lanes far apart in memory. Only
  /// pointwise kernels turn their tiles.
  bool isUncoalesced(Nest nest) const {
    if (nest.reduced == 0 || countPoints(nest) <= kSmallSpace)
      return false;
    nest.arrange(bounds);
    auto isStrided = [&](const Linear &at) {
      return Nest::getDims(at) == nest.getAllDims() && at.coefficients.back() != 1 &&
             llvm::is_contained(at.coefficients, Size(1));
    };
    return llvm::any_of(nest.stores,
                        [&](const Nest::Store &store) { return isStrided(store.at); }) ||
           llvm::any_of(nest.nodes, [&](const Nest::Node &node) {
             return node.kind == Nest::Node::Kind::Load && isStrided(node.at);
           });
  }

  /// A split reduction may cut across the dimensions that a pointwise nest was traced with. They
  /// still line up once those are joined.
  std::optional<Nest> merge(Nest a, Nest b, int buffer) const {
    if (buffer < 0) {
      a.arrange(bounds);
      b.arrange(bounds);
      return mergeAlike(std::move(a), std::move(b));
    }
    std::optional<Nest> merged = mergeNests(a, b, buffer);
    if (merged || (a.reduced == 0) == (b.reduced == 0) || countPoints(a) != countPoints(b))
      return merged;
    (a.reduced == 0 ? a : b).arrange(bounds);
    return mergeNests(std::move(a), std::move(b), buffer);
  }

  /// The nests are lined up by `buffer`, unless that is negative.
  bool tryMerge(int first, int second, int buffer, bool columns) {
    const Nest &a = graph.groups[first].nest, &b = graph.groups[second].nest;
    std::optional<double> position = findPosition(first, second);
    if (!position)
      return false;
    std::optional<Nest> merged = merge(a, b, buffer);
    if (!merged || isTooLarge(*merged) || narrows(a, b, *merged) || narrows(b, a, *merged) ||
        (isUncoalesced(*merged) && !isUncoalesced(a) && !isUncoalesced(b)))
      return false;
    // Pointwise work gives up its own parallelism when it joins a reduction.
    const Nest &pointwise = a.reduced == 0 ? a : b;
    if (pointwise.reduced == 0 && countPoints(pointwise) == countPoints(*merged)) {
      if (!columns && reducesColumns(*merged))
        return false;
      if (countPoints(*merged) > kSmallSpace && !isParallelEnough(*merged, device, bounds, 4))
        return false;
    }
    remarks.passed(graph.groups[second].loc, "Merged", "it shares the loops of an earlier kernel");
    ++numMerged;
    graph.replace(second, {});
    graph.replace(first, std::move(*merged));
    graph.move(first, *position);
    graph.prune(first);
    return true;
  }

  void mergeIntoEarlier(int id, bool columns) {
    // Producers rank before siblings, then those that share more bytes, and then the nearer.
    struct Candidate {
      std::tuple<bool, int64_t, double> rank;
      int group, buffer;
    };
    SmallVector<Candidate> candidates;
    double position = graph.groups[id].position;
    for (int buffer : graph.groups[id].nest.getLoadedBuffers()) {
      const FusionGraph::Storage &storage = graph.storages[buffer];
      if (storage.producer >= 0)
        candidates.push_back(
            {{true, storage.bytes, graph.getDefinition(buffer)}, storage.producer, buffer});
      auto end = storage.readers.lower_bound({position, 0}), begin = end;
      for (int count = 0; count < kMaxSiblings && begin != storage.readers.begin(); ++count)
        --begin;
      for (auto [at, sibling] : llvm::make_range(begin, end))
        candidates.push_back({{false, storage.bytes, at}, sibling, buffer});
    }
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::rank);
    for (const Candidate &candidate : candidates)
      if (tryMerge(candidate.group, id, candidate.buffer, columns))
        return mergeIntoEarlier(candidate.group, columns);
  }

  /// Split reductions that share a kernel share another for their totals.
  void mergeTotals(int id) {
    SmallVector<int> totals;
    for (const Nest::Store &store : graph.groups[id].nest.stores)
      if (const FusionGraph::Storage &storage = graph.storages[store.buffer]; !storage.value)
        totals.append(llvm::to_vector(llvm::make_second_range(storage.readers)));
    std::ranges::stable_sort(totals, {}, [&](int total) { return graph.groups[total].position; });
    for (int total : totals)
      if (total != totals.front() && !graph.groups[total].isDead() &&
          graph.groups[totals.front()].position <= graph.groups[total].position)
        tryMerge(totals.front(), total, /*buffer=*/-1, /*columns=*/true);
  }

  FusionGraph graph;
  const planning::Device &device;
  ArrayRef<int64_t> bounds;
  std::vector<ProductBound> products;
  Remarks remarks;
  int64_t numInlined = 0, numSplit = 0, numMerged = 0;
};

struct FusePass : tide::impl::FusePassBase<FusePass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    const planning::Device *device = getDevice(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    eraseDeadOps(graph);
    Fuser(graph, *device, Remarks(graph, getArgument())).run();
  }
};

} // namespace
