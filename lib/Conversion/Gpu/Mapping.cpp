//===- Mapping.cpp - How a nest is dealt out to a GPU's threads -----------===//

#include "Mapping.h"

#include "lowtide/Nest/Identity.h"
#include "lowtide/Runtime/Program.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Family = Mapping::Family;
using Kind = Nest::Node::Kind;
using runtime::kVectorBytes;

namespace {

/// With at most this many threads in a block, each may have 128 registers.
constexpr int64_t kMaxTeam = 512;
/// A simple kernel over longer rows gets twice the threads, each with half the registers. One such
/// block keeps a multiprocessor busy, and so few rows at a time are read again from the cache.
constexpr int64_t kWideTeam = 1024, kSimpleCode = 96, kSimpleAccumulators = 8;
/// The registers that a thread spends on loads in flight, and on a resident row.
constexpr int64_t kLoadRegisters = 32, kRowRegisters = 64;
/// The scalar operations in one unrolled loop body.
constexpr int64_t kMaxCode = 2048;
/// Enough threads to fill the largest GPUs.
constexpr int64_t kManyThreads = 131072;
/// A kernel may declare 48 KiB.
constexpr int64_t kSharedBytes = 49152;
/// The rows that one thread of a map takes, if they have values in common.
constexpr int64_t kMostRows = 4;
constexpr int64_t kLargeTile = 64, kSectorBytes = 32;

int64_t ceilPower(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(value, 1)));
}

int64_t floorPower(int64_t value) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(value, 1)));
}

int64_t getRegisters(Type type) { return getElementBytes(type) > 4 ? 2 : 1; }

/// A load or a store of the nest.
struct Access {
  Linear at;
  Type type;
  bool isStore, isMasked;
  int index;   ///< The number of the node or of the store.
  DimSet dims; ///< Those along which its address changes.
};

SmallVector<Access> getAccesses(const Nest &nest) {
  SmallVector<Access> accesses;
  SmallVector<DimSet> variation = nest.getVariation();
  for (auto [index, node] : llvm::enumerate(nest.nodes))
    if (node.kind == Kind::Load)
      accesses.push_back({node.at, node.type, false, !node.operands.empty(),
                          static_cast<int>(index),
                          node.isGather() ? variation[index] : Nest::getDims(node.at)});
  for (auto [index, store] : llvm::enumerate(nest.stores))
    accesses.push_back({store.at, nest.nodes[store.node].type, true, false, static_cast<int>(index),
                        Nest::getDims(store.at)});
  return accesses;
}

template <typename Op>
bool is(const Nest::Node &node) {
  return node.name && node.name.getValue() == Op::getOperationName();
}

bool reducesBy(const Nest::Node &node, Combiner combiner) {
  return node.kind == Kind::Reduce && static_cast<Combiner>(node.id) == combiner;
}

SmallVector<ShiftedSum> findShiftedSums(const Nest &nest) {
  SmallVector<ShiftedSum> found;
  for (auto [index, node] : llvm::enumerate(nest.nodes)) {
    if (!reducesBy(node, Combiner::Add) || !is<math::ExpOp>(nest.nodes[node.operands[0]]))
      continue;
    const Nest::Node &shifted = nest.nodes[nest.nodes[node.operands[0]].operands[0]];
    if (!is<arith::SubFOp>(shifted))
      continue;
    int term = shifted.operands[0], top = shifted.operands[1];
    if (reducesBy(nest.nodes[top], Combiner::Max) && nest.nodes[top].operands[0] == term)
      found.push_back({static_cast<int>(index), top, term});
  }
  return found;
}

/// Whether combining `value` by `reduce` changes nothing.
bool isIdentity(const Nest::Node &value, const Nest::Node &reduce) {
  return is<arith::ConstantOp>(value) &&
         value.attributes.get("value") ==
             getIdentityAttr(static_cast<Combiner>(reduce.id), reduce.type);
}

/// Finds the cutoff of a nest whose terms all have the form `position < limit ? term : identity`.
std::optional<Cutoff> findCutoff(const Nest &nest) {
  if (llvm::any_of(nest.stores, [&](const Nest::Store &store) {
        return Nest::getDims(store.at) & nest.reduced;
      }))
    return std::nullopt;
  std::optional<int> mask;
  for (const Nest::Node &node : nest.nodes) {
    if (node.kind != Kind::Reduce)
      continue;
    const Nest::Node &term = nest.nodes[node.operands[0]];
    if (!is<arith::SelectOp>(term) || !isIdentity(nest.nodes[term.operands[2]], node) ||
        mask.value_or(term.operands[0]) != term.operands[0])
      return std::nullopt;
    mask = term.operands[0];
  }
  if (!mask || !is<arith::CmpIOp>(nest.nodes[*mask]))
    return std::nullopt;
  const Nest::Node &test = nest.nodes[*mask];
  const Nest::Node &position = nest.nodes[test.operands[0]], &limit = nest.nodes[test.operands[1]];
  auto predicate = test.attributes.getAs<arith::CmpIPredicateAttr>("predicate");
  auto isNatural = [](const Size &size) { return Size(0).isAtMost(size); };
  if (predicate.getValue() != arith::CmpIPredicate::ult || position.kind != Kind::Index ||
      limit.kind != Kind::Index || Nest::getDims(limit.at) != 0 || position.at.offset != 0 ||
      !llvm::all_of(position.at.coefficients, isNatural))
    return std::nullopt;
  int outermost = std::countr_zero(nest.reduced);
  const Size &step = position.at.coefficients[outermost];
  if (!step.isStatic() || step == 0)
    return std::nullopt;
  return Cutoff{limit.at.offset, nest.count(nest.reduced & ~(DimSet{1} << outermost)),
                step.getConstant()};
}

/// For each node, how many passes along the reduced dimensions it waits for.
SmallVector<unsigned> findDepths(const Nest &nest, ArrayRef<ShiftedSum> shiftedSums) {
  SmallVector<unsigned> depth;
  for (const Nest::Node &node : nest.nodes) {
    unsigned before = 0;
    for (int operand : node.operands)
      before = std::max(before, depth[operand]);
    bool waits = node.kind == Kind::Reduce && llvm::none_of(shiftedSums, [&](ShiftedSum each) {
                   return std::cmp_equal(each.sum, depth.size());
                 });
    depth.push_back(before + (waits ? 1 : 0));
  }
  return depth;
}

bool canStoreInLastPass(const Nest &nest, ArrayRef<unsigned> depth) {
  unsigned passes = *llvm::max_element(depth);
  return passes > 0 && llvm::all_of(nest.stores, [&](const Nest::Store &store) {
           return (Nest::getDims(store.at) & nest.reduced) == 0 || depth[store.node] < passes;
         });
}

/// For each node, a bit for each pass that needs it.
SmallVector<uint64_t> findPasses(const Nest &nest, ArrayRef<ShiftedSum> shiftedSums) {
  SmallVector<DimSet> variation = nest.getVariation();
  SmallVector<unsigned> depth = findDepths(nest, shiftedSums);
  unsigned storing = *llvm::max_element(depth) - (canStoreInLastPass(nest, depth) ? 1 : 0);
  auto getBit = [](unsigned pass) { return uint64_t{1} << std::min(pass, 63U); };
  SmallVector<uint64_t> passes(nest.nodes.size(), 0);
  for (const Nest::Store &store : nest.stores)
    if (variation[store.node] & nest.reduced)
      passes[store.node] = getBit(storing);
  for (size_t node = passes.size(); node-- > 0;)
    for (int operand : nest.nodes[node].operands)
      if (variation[operand] & nest.reduced)
        passes[operand] |=
            nest.nodes[node].kind == Kind::Reduce ? getBit(depth[node] - 1) : passes[node];
  return passes;
}

/// Picks the family of a nest, and then the sizes of its chunks, teams and blocks.
class Chooser {
public:
  Chooser(const Nest &nest, ArrayRef<int64_t> bounds)
      : nest(nest), bounds(bounds), accesses(getAccesses(nest)), last(nest.getRank() - 1) {
    for (const Nest::Node &node : nest.nodes) {
      code += node.kind == Kind::Random ? 16 : node.getCost() > 8 ? 8 : 1;
      if (node.kind == Kind::Load && (nest.reduced == 0 || Nest::getDims(node.at) & nest.reduced))
        loaded += getRegisters(node.type);
      if (node.kind == Kind::Reduce)
        accumulators += 2;
    }
  }

  Mapping run() {
    mapping.needsWideIndices = needsWideIndices();
    if (nest.reduced == 0 && chooseTranspose())
      return mapping;
    chooseWidth();
    if (nest.reduced == 0)
      chooseMap();
    else if (nest.isReduced(last))
      chooseRows();
    else
      chooseColumns();
    if (nest.reduced != 0)
      choosePasses();
    return mapping;
  }

private:
  int64_t count(DimSet dims) const { return nest.count(dims).upperBound(bounds); }
  bool isLarge(const Access &access) const {
    return count(access.dims) * 4 >= count(nest.getAllDims());
  }

  bool needsWideIndices() const {
    constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
    auto magnitude = [&](const Size &size) {
      return std::max(size.upperBound(bounds), (size * -1).upperBound(bounds));
    };
    auto isWide = [&](const Linear &at) {
      int64_t reach = magnitude(at.offset);
      for (auto [step, extent] : llvm::zip_equal(at.coefficients, nest.extents))
        reach = saturatingAdd(reach, saturatingMul(magnitude(step), magnitude(extent)));
      return reach > kLargest;
    };
    // A loop steps past its end by up to a grid, each of whose threads takes up to 8 chunks.
    return count(nest.getAllDims()) + 8 * runtime::kMaxGridThreads > kLargest ||
           llvm::any_of(nest.nodes,
                        [&](const Nest::Node &node) {
                          return (node.isIndexed() && isWide(node.at)) ||
                                 magnitude(node.step) > kLargest;
                        }) ||
           llvm::any_of(nest.stores, [&](const Nest::Store &store) { return isWide(store.at); });
  }

  int64_t countPointsEach(int64_t tile) const { return tile * tile / mapping.threads; }

  /// A row of halves fills a cache line only in a large tile. `staged` is the bytes that one point
  /// takes in shared memory.
  void chooseTile(int64_t staged) {
    bool hasHalves = llvm::any_of(accesses, [&](const Access &access) {
      return isLarge(access) && getElementBytes(access.type) < 4;
    });
    int64_t points = countPointsEach(kLargeTile);
    bool takesLarge =
        hasHalves && staged <= 4 && loaded * points <= 2 * kLoadRegisters &&
        code * points <= kMaxCode &&
        std::min(count(DimSet{1} << mapping.across), count(DimSet{1} << last)) >= kLargeTile;
    mapping.tile = takesLarge ? kLargeTile : mapping.tile;
    mapping.width = takesLarge ? 8 : 4;
    while (!nest.extents[last].divideExactly(mapping.width) ||
           !nest.extents[mapping.across].divideExactly(mapping.width))
      mapping.width /= 2;
  }

  bool chooseTranspose() {
    auto isTransposed = [&](const Access &access, unsigned dim) {
      const Size &step = access.at.coefficients[last];
      return !access.isMasked && isLarge(access) && step != 0 && step != 1 &&
             access.at.coefficients[dim] == 1;
    };
    constexpr int64_t kLeastSide = 8;
    int64_t most = 0;
    for (unsigned dim : llvm::seq(last)) {
      int64_t votes =
          llvm::count_if(accesses, [&](const Access &a) { return isTransposed(a, dim); });
      if (votes > most && std::min(count(DimSet{1} << dim), count(DimSet{1} << last)) >= kLeastSide)
        std::tie(most, mapping.across) = std::pair(votes, dim);
    }
    if (most == 0 || code * countPointsEach(mapping.tile) > kMaxCode)
      return false;
    int64_t staged = 0;
    for (const Access &access : accesses)
      staged += isTransposed(access, mapping.across) ? getElementBytes(access.type) : 0;
    chooseTile(staged);
    int64_t shared = 0;
    for (const Access &access : accesses) {
      if (!isTransposed(access, mapping.across))
        continue;
      shared += mapping.tile * (mapping.tile + 1) * getElementBytes(access.type);
      if (shared <= kSharedBytes)
        (access.isStore ? mapping.stagedStores : mapping.stagedLoads).push_back(access.index);
    }
    mapping.family = Family::Transpose;
    return true;
  }

  /// The points of one 128-bit access to the narrowest numbers. Booleans ride along.
  int64_t getFullWidth() const {
    int64_t bytes = 8;
    for (const Access &access : accesses)
      if (isLarge(access) && access.at.coefficients[last] == 1)
        bytes =
            std::min(bytes, getElementBytes(access.type) == 1 ? 4 : getElementBytes(access.type));
    for (const Nest::Node &node : nest.nodes)
      if (node.kind == Kind::Random)
        bytes = std::min<int64_t>(bytes, node.isCoarse ? 2 : 4);
    return kVectorBytes / bytes;
  }

  void chooseWidth() {
    auto fits = [&](int64_t width) {
      // Only a flat map has a tail, since any other chunk would straddle two rows.
      if (!nest.extents[last].divideExactly(width) && (last > 0 || nest.reduced != 0))
        return false;
      int64_t held = loaded + (nest.isReduced(last) ? 0 : 2 * accumulators);
      if (held * width > 3 * kLoadRegisters || code * width > kMaxCode)
        return false;
      return llvm::all_of(accesses, [&](const Access &access) {
        const Size &step = access.at.coefficients[last];
        if (access.isMasked || !isLarge(access) || step == 0)
          return true;
        return getAccessWidth(access.at, access.type, width) ==
               std::min(width, kVectorBytes / getElementBytes(access.type));
      });
    };
    for (mapping.width = getFullWidth(); mapping.width > 1 && !fits(mapping.width);)
      mapping.width /= 2;
  }

  /// The chunks that make up to `points` points, as far as registers and code allow.
  int64_t getUnroll(int64_t points) const {
    points = std::min({points, kLoadRegisters / std::max<int64_t>(loaded, 1), kMaxCode / code});
    return floorPower(points / mapping.width);
  }

  /// The most registers that one point needs from one pass to the next.
  int64_t getCarriedRegisters() const {
    SmallVector<uint64_t> passes = findPasses(nest, {});
    SmallVector<int> until(passes.size(), 0);
    for (auto [node, needs] : llvm::zip_equal(nest.nodes, passes))
      for (int operand : node.operands)
        if (needs != 0)
          until[operand] = std::max(until[operand], std::countr_zero(needs));
    for (const Nest::Store &store : nest.stores)
      until[store.node] = static_cast<int>(std::bit_width(passes[store.node])) - 1;
    int64_t most = 1;
    for (int pass = 0; pass <= *llvm::max_element(until); ++pass) {
      int64_t held = 0;
      for (auto [node, needs, end] : llvm::zip_equal(nest.nodes, passes, until)) {
        int first = std::countr_zero(needs);
        if (needs != 0 && first <= pass &&
            (pass < end || (first == pass && node.kind == Kind::Load)))
          held += getRegisters(node.type);
      }
      most = std::max(most, held);
    }
    return most;
  }

  void chooseUnroll(int64_t chunks) {
    int64_t each = std::max<int64_t>(llvm::divideCeilSigned(chunks, mapping.team), 1);
    int64_t points = each * mapping.width;
    int64_t registers = mapping.team > kMaxTeam ? kRowRegisters / 2 : kRowRegisters;
    mapping.isResident = each == 1 || (points <= 32 && points * code <= kMaxCode &&
                                       points * getCarriedRegisters() <= registers);
    mapping.unroll = mapping.isResident ? each : std::min(getUnroll(16), floorPower(each));
  }

  void choosePasses() {
    // A pass over registers is cheaper than scaling a sum.
    if (!mapping.isResident) {
      mapping.shiftedSums = findShiftedSums(nest);
      mapping.cutoff = findCutoff(nest);
    }
    SmallVector<unsigned> depth = findDepths(nest, mapping.shiftedSums);
    mapping.storesInLastPass = canStoreInLastPass(nest, depth);
    mapping.passes.resize(*llvm::max_element(depth));
    for (auto [index, node] : llvm::enumerate(nest.nodes))
      if (node.kind == Kind::Reduce)
        mapping.passes[depth[index] - 1].push_back(static_cast<int>(index));
  }

  /// What is the same for every row, such as a norm's weights, comes from the cache, which is only
  /// a few times faster than memory. If there is much of it, a thread keeps it for several rows.
  void chooseMap() {
    mapping.unroll = getUnroll(getFullWidth());
    if (last == 0)
      return;
    int64_t same = 0, differing = 0, registers = 0;
    for (const Access &access : accesses) {
      if ((access.dims >> last & 1) == 0)
        continue;
      bool differs = (access.dims >> (last - 1) & 1) != 0;
      (differs ? differing : same) += getElementBytes(access.type);
      registers += differs && !access.isStore ? getRegisters(access.type) : 0;
    }
    int64_t rows = floorPower(
        std::min({kMostRows, count(DimSet{1} << (last - 1)) / 8, kMaxCode / (code * mapping.width),
                  2 * kLoadRegisters / std::max<int64_t>(registers * mapping.width, 1)}));
    if (same * 2 >= differing && rows > 1)
      std::tie(mapping.unroll, mapping.unrollsRows) = std::pair(rows, true);
  }

  void chooseRows() {
    mapping.family = Family::Rows;
    int64_t chunks = count(nest.reduced) / mapping.width, rows = count(~nest.reduced);
    int64_t points =
        std::min({int64_t{16}, kRowRegisters / getCarriedRegisters(), kMaxCode / code});
    int64_t team = ceilPower(llvm::divideCeilSigned(chunks, floorPower(points / mapping.width)));
    // A team reads whole cache lines, and grows while there are too few to fill the device.
    int64_t wanted = std::max(kWarp / std::min<int64_t>(mapping.width, 4),
                              floorPower(kManyThreads / std::max<int64_t>(rows, 1)));
    mapping.team = std::min(std::max(team, std::min(wanted, ceilPower(chunks))), kMaxTeam);
    chooseUnroll(chunks);
    if (!mapping.isResident && mapping.team == kMaxTeam && chunks >= 2 * kWideTeam &&
        *llvm::max_element(findDepths(nest, {})) > 1 && code <= kSimpleCode &&
        accumulators <= kSimpleAccumulators && loaded * mapping.width <= kLoadRegisters / 2) {
      mapping.team = kWideTeam;
      chooseUnroll(chunks);
    }
    mapping.threads = mapping.team > kWarp ? mapping.team : 4 * kWarp;
  }

  void chooseColumns() {
    mapping.family = Family::Columns;
    int64_t slots = std::max<int64_t>(count(~nest.reduced) / mapping.width, 1);
    int64_t length = count(nest.reduced);
    // The threads side by side still read a whole sector, or all the columns there are.
    int64_t abreast = std::min(ceilPower(slots), std::max<int64_t>(8 / mapping.width, 2));
    mapping.team = std::min(
        {ceilPower(kManyThreads / slots), floorPower(length / 4), mapping.threads / abreast});
    auto getSharedBytes = [&] {
      int64_t side = mapping.threads / mapping.team;
      return 4 * accumulators * mapping.width * side *
             (mapping.threads / std::max(side, kWarp) + 1);
    };
    if (getSharedBytes() > kSharedBytes)
      mapping.team = 1;
    chooseUnroll(length);
  }

  const Nest &nest;
  ArrayRef<int64_t> bounds;
  SmallVector<Access> accesses;
  unsigned last;
  /// For one point: its operations, and the registers of its loads and accumulators.
  int64_t code = 1, loaded = 0, accumulators = 0;
  Mapping mapping;
};

} // namespace

Mapping tide::chooseMapping(const Nest &nest, ArrayRef<int64_t> bounds) {
  return Chooser(nest, bounds).run();
}

StringRef tide::getFamilyName(Family family) {
  static constexpr StringRef kNames[] = {"map", "rows", "columns", "transpose"};
  return kNames[static_cast<int>(family)];
}

int64_t tide::getAccessWidth(const Linear &at, Type type, int64_t width) {
  if (at.coefficients.back() != 1)
    return 1;
  width = std::min(width, kVectorBytes / getElementBytes(type));
  auto isAligned = [&](const Size &size) { return size.divideExactly(width).has_value(); };
  while (!isAligned(at.offset) || !llvm::all_of(ArrayRef(at.coefficients).drop_back(), isAligned))
    width /= 2;
  return width;
}

Linear tide::turn(Linear at, std::optional<unsigned> dim) {
  if (dim)
    std::swap(at.coefficients[*dim], at.coefficients.back());
  return at;
}

double tide::estimateTraffic(const Nest &nest, const Mapping &mapping, ArrayRef<int64_t> bounds) {
  SmallVector<uint64_t> passes = findPasses(nest, mapping.shiftedSums);
  double total = 0;
  for (const Access &access : getAccesses(nest)) {
    int64_t bytes = getElementBytes(access.type);
    if (!llvm::is_contained(access.isStore ? mapping.stagedStores : mapping.stagedLoads,
                            access.index))
      bytes =
          std::clamp(access.at.coefficients.back().upperBound(bounds) * bytes, bytes, kSectorBytes);
    bool repeats =
        !access.isStore && !mapping.isResident && Nest::getDims(access.at) == nest.getAllDims();
    total += static_cast<double>(nest.count(Nest::getDims(access.at)).upperBound(bounds) * bytes) *
             (repeats ? std::max(std::popcount(passes[access.index]), 1) : 1);
  }
  return total;
}
