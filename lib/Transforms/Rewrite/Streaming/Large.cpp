//===- Large.cpp - The storages that are worth streaming ------------------===//

#include "Large.h"
#include "../../Utils.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Dialect/DataSizes.h"

#include "mlir/IR/TypeUtilities.h"

#include <set>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// Smaller tiles spend their time in launches.
static constexpr int64_t kLeastLimit = 1 << 15;
/// An early gradient of more than this many times the limit is made in backward after all. That is
/// slower, and a little leaner.
static constexpr int64_t kEarlyLimits = 8;
/// Each limit costs a search.
static constexpr size_t kMaxLimits = 3;
/// What is read in more places than this, such as an attention mask, would tie all their layers
/// together. Readers with no product between them are in one place.
static constexpr size_t kMaxPlaces = 8;
/// Sizes that differ by less than one part in this many count as equal, for finding waists.
static constexpr int64_t kAlike = 8;
/// More equal waists in a row than this are what repeated blocks hand on to each other.
static constexpr ptrdiff_t kLongPlateau = 6;

LogicalResult tide::requireLimit(GraphOp graph, StringRef pass, int64_t limit) {
  if (!getDevice(graph) || failed(requireLinearLoads(graph, pass)))
    return failure();
  if (limit < 0)
    return emitError(graph.getLoc(), "the limit of ") << pass << " cannot be negative";
  return success();
}

bool tide::isProduct(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return call && call.getFlopsAttr() && call.describe().getKind() != CallKind::Other;
}

int64_t tide::countElements(GraphOp graph, Value storage) {
  int64_t parts = isa<ComplexType>(getElementTypeOrSelf(storage)) ? 2 : 1;
  return graph.bound(getLayout(storage).getSpan()) * parts;
}

bool tide::meetsCall(Value storage) {
  return storage.getDefiningOp<CallOp>() ||
         llvm::any_of(getReaders(storage), llvm::IsaPred<CallOp>);
}

static DenseSet<Value> findWidelyRead(ArrayRef<Operation *> steps) {
  DenseMap<Value, std::pair<size_t, size_t>> places; // Their number, and the last.
  DenseSet<Value> found;
  size_t place = 1;
  for (Operation *op : steps) {
    for (Value storage : getStoragesRead(op)) {
      auto &[count, last] = places[storage];
      if (std::exchange(last, place) != place && ++count > kMaxPlaces)
        found.insert(storage);
    }
    place += isProduct(op) ? 1 : 0;
  }
  return found;
}

/// Products that are smaller than their operands, and what is made from those alone. The partial
/// gradients of a shared weight are such, and are live across whole layers.
static DenseSet<Operation *> findSums(GraphOp graph, ArrayRef<Operation *> steps) {
  DenseSet<Operation *> sums;
  for (Operation *op : steps) {
    SmallVector<Value> reads = getStoragesRead(op);
    auto call = dyn_cast<CallOp>(op);
    auto isSummed = [&](Value read) {
      return call ? call.describe().addsProducts() &&
                        countElements(graph, call.getResult(0)) < countElements(graph, read)
                  : sums.contains(read.getDefiningOp());
    };
    if (!reads.empty() && llvm::all_of(reads, isSummed))
      sums.insert(op);
  }
  return sums;
}

/// The weights' gradients that forward has summed ahead of backward. To make one again in tiles
/// would repeat its whole region, and it must exist whole in the end.
static DenseSet<Value> findEarlyGradients(const Liveness &liveness) {
  DenseSet<Value> leadOn, found;
  auto leadsOn = [&](Value storage) { return leadOn.contains(storage); };
  auto isFound = [&](Value storage) { return found.contains(storage); };
  for (Operation *op : llvm::reverse(liveness.getSteps()))
    if (isProduct(op) || isa<EndForwardOp>(op) || llvm::any_of(op->getResults(), leadsOn))
      leadOn.insert_range(getStoragesRead(op));
  for (Operation *op : liveness.getSteps().take_front(liveness.getEndOfForward()))
    if (llvm::none_of(op->getResults(), leadsOn) &&
        (isProduct(op) || llvm::any_of(getStoragesRead(op), isFound)))
      found.insert_range(op->getResults());
  return found;
}

/// Each storage that is nearly all that `steps` have live just after they make it.
static SmallVector<Value> findDominant(GraphOp graph, ArrayRef<Operation *> steps,
                                       const DenseSet<Value> &widelyRead) {
  DenseMap<Value, Operation *> lastReads;
  for (Operation *op : steps)
    if (!isa<EndForwardOp, GradientOp>(op))
      for (Value storage : getStoragesRead(op))
        lastReads[storage] = op;
  SmallVector<Value> dominant;
  DenseSet<Value> made;
  DenseSet<Operation *> sums = findSums(graph, steps);
  int64_t live = 0;
  for (Operation *op : steps) {
    for (Value storage : getStoragesRead(op))
      if (lastReads.lookup(storage) == op && made.contains(storage))
        live -= countElements(graph, storage);
    for (Value result : op->getResults())
      if (lastReads.contains(result) && !sums.contains(op) && !widelyRead.contains(result)) {
        made.insert(result);
        live += countElements(graph, result);
      }
    for (Value result : op->getResults())
      if (made.contains(result) && countElements(graph, result) * 3 > live * 2)
        dominant.push_back(result);
  }
  return dominant;
}

/// A waist is a dominant storage between larger ones.
static void addWaists(GraphOp graph, ArrayRef<Operation *> steps, const DenseSet<Value> &widelyRead,
                      DenseSet<Value> &waists) {
  SmallVector<Value> dominant = findDominant(graph, steps, widelyRead);
  auto size = [&](Value storage) { return countElements(graph, storage); };
  for (auto *begin = dominant.begin(); begin != dominant.end();) {
    auto *end = std::find_if(begin, dominant.end(), [&](Value other) {
      return std::abs(size(other) - size(*begin)) > size(*begin) / kAlike;
    });
    bool isFirst = begin == dominant.begin(), isLast = end == dominant.end();
    bool isLowest = !(isFirst && isLast) && (isFirst || size(begin[-1]) > size(*begin)) &&
                    (isLast || size(*end) > size(*begin));
    if (isLowest || std::count_if(begin, end, meetsCall) > kLongPlateau)
      waists.insert(begin, end);
    begin = end;
  }
}

bool tide::isIntermediate(Value storage, const Liveness::Range &range) {
  return !isa<InputOp, TangentOp>(storage.getDefiningOp()) && !range.isGradient;
}

DenseSet<Value> tide::findLarge(GraphOp graph, int64_t limit) {
  Liveness liveness(graph);
  DenseSet<Value> waists, large, widelyRead = findWidelyRead(liveness.getSteps());
  addWaists(graph, liveness.getSteps().take_front(liveness.getEndOfForward()), widelyRead, waists);
  addWaists(graph, liveness.getSteps().drop_front(liveness.getEndOfForward()), widelyRead, waists);
  // A value whose size depends on data may dominate only at its bound.
  DataSizes dataSizes(graph);
  for (auto &[storage, range] : liveness.getStorages())
    if (isIntermediate(storage, range) && countElements(graph, storage) > limit &&
        (!waists.contains(storage) || dataSizes.dependsOnData(getStorageBytes(storage))) &&
        !widelyRead.contains(storage))
      large.insert(storage);
  for (Value gradient : findEarlyGradients(liveness))
    if (countElements(graph, gradient) / kEarlyLimits <= limit)
      large.erase(gradient);
  return large;
}

DenseSet<Value> tide::findTemporaries(GraphOp graph, StringRef mark) {
  DenseSet<Value> found;
  auto getWidth = [](Value tensor) { return getElementBytes(getElementTypeOrSelf(tensor)); };
  for (Operation &op : *graph.getBody()) {
    if (!op.hasAttr(mark) || !Nest::describes(&op) || op.getNumOperands() == 0)
      continue;
    Value source = getStorage(op.getOperand(0)), result = op.getResult(0);
    found.insert(getWidth(result) < getWidth(source) ? source : result);
  }
  return found;
}

void tide::dropErased(GraphOp graph, DenseSet<Value> &storages) {
  DenseSet<Value> live;
  for (Operation &op : *graph.getBody())
    for (Value result : op.getResults())
      if (storages.contains(result))
        live.insert(result);
  storages = std::move(live);
}

SmallVector<int64_t> tide::proposeLimits(GraphOp graph) {
  Liveness liveness(graph);
  DenseSet<Value> unfolded = findTemporaries(graph, kUnfolded);
  std::set<int64_t> sizes = {0};
  for (auto &[storage, range] : liveness.getStorages())
    if (isIntermediate(storage, range) && !unfolded.contains(storage) && meetsCall(storage))
      sizes.insert(countElements(graph, storage));
  // Tiles need be no smaller than the next size down, which stays whole.
  SmallVector<int64_t> limits;
  for (int64_t limit = *sizes.rbegin(); limits.size() < kMaxLimits && limit >= 3 * kLeastLimit;) {
    int64_t next = *std::prev(sizes.upper_bound(limit / 3));
    limit = std::max({next, limit / 16, kLeastLimit});
    limits.push_back(limit);
  }
  return limits;
}
