//===- NestFusion.cpp - The ways to combine and divide loop nests ---------===//

#include "NestFusion.h"
#include "lowtide/Nest/Identity.h"
#include "lowtide/Nest/NestBuilder.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Node = Nest::Node;

/// Splits `dim` so that its inner part has the extent `inner`, if that divides.
static bool trySplit(Nest &nest, unsigned dim, const Size &inner) {
  std::optional<Size> outer = nest.extents[dim].divideExactly(inner);
  if (!outer || *outer == 1 || inner == 1 || nest.getRank() >= kMaxRank)
    return false;
  nest.split(dim, *outer, inner);
  return true;
}

//===----------------------------------------------------------------------===//
// Inlining
//===----------------------------------------------------------------------===//

/// Finds the point of the producer that stores the element which `load` reads:
/// one linear function of the reader's indices for each producer dimension.
/// `order` lists those dimensions from the innermost.
static std::optional<SmallVector<Linear>> locate(const Layout &stored, ArrayRef<unsigned> order,
                                                 Nest &reader, size_t load) {
  auto findOwner = [&](const Size &step) {
    for (unsigned owner : llvm::reverse(order))
      if (std::optional<Size> multiple = step.divideExactly(stored.strides[owner]))
        return std::pair(owner, *multiple);
    llvm_unreachable("the innermost stride is 1");
  };
  SmallVector<Linear> point(stored.sizes.size());
  if (order.empty())
    return point;
  // A loop that would run past the end of a producer dimension is split there.
  for (unsigned dim = 0; dim < reader.getRank(); ++dim) {
    while (reader.nodes[load].at.coefficients[dim] != 0) {
      auto [owner, multiple] = findOwner(reader.nodes[load].at.coefficients[dim]);
      std::optional<Size> room = stored.sizes[owner].divideExactly(multiple);
      if (owner == order.back() || !room || !trySplit(reader, dim, *room))
        break;
    }
  }
  const Linear &at = reader.nodes[load].at;
  Size rest = at.offset;
  for (unsigned owner : llvm::reverse(order)) {
    point[owner].coefficients.assign(reader.getRank(), 0);
    std::tie(point[owner].offset, rest) = rest.divide(stored.strides[owner]);
  }
  for (auto [dim, step] : llvm::enumerate(at.coefficients)) {
    auto [owner, multiple] = findOwner(step);
    point[owner].coefficients[dim] = multiple;
  }
  // With no inner index out of range, nothing carries and the point is unique.
  for (unsigned owner : order.drop_back()) {
    Layout reach{reader.extents, point[owner].coefficients, point[owner].offset};
    if (!Size(0).isAtMost(reach.offset) || !reach.getSpan().isAtMost(stored.sizes[owner]))
      return std::nullopt;
  }
  return point;
}

static Linear substitute(const Linear &at, ArrayRef<Linear> point, unsigned rank) {
  Linear result{Sizes(rank, 0), at.offset};
  for (auto [coefficient, index] : llvm::zip_equal(at.coefficients, point)) {
    result.offset += coefficient * index.offset;
    for (auto [dim, step] : llvm::enumerate(index.coefficients))
      result.coefficients[dim] += coefficient * step;
  }
  return result;
}

/// Replaces node `load` of `reader` by the producer's nodes at `point`.
static void splice(const Nest &producer, ArrayRef<Linear> point, Nest &reader, int load) {
  std::vector<Node> copies = producer.nodes;
  for (Node &node : copies) {
    if (node.isIndexed())
      node.at = substitute(node.at, point, reader.getRank());
    for (int &operand : node.operands)
      operand += load;
  }
  auto renumber = [&](int &node) {
    if (node >= load)
      node += node == load ? producer.stores[0].node : static_cast<int>(copies.size()) - 1;
  };
  for (Node &node : reader.nodes)
    llvm::for_each(node.operands, renumber);
  for (Nest::Store &store : reader.stores)
    renumber(store.node);
  reader.nodes.insert(reader.nodes.erase(reader.nodes.begin() + load), copies.begin(),
                      copies.end());
}

std::optional<Nest> tide::inlineProducer(const Nest &producer, Nest reader) {
  const Nest::Store &store = producer.stores[0];
  Layout stored{producer.extents, store.at.coefficients, 0};
  std::optional<SmallVector<unsigned>> order = stored.getDenseOrder();
  if (!order || stored.isEmpty() || product(reader.extents) == 0)
    return std::nullopt;
  for (size_t load = reader.nodes.size(); load-- > 0;) {
    const Node &node = reader.nodes[load];
    if (!node.loads(store.buffer))
      continue;
    if (!node.operands.empty() || node.type != producer.nodes[store.node].type)
      return std::nullopt;
    std::optional<SmallVector<Linear>> point = locate(stored, *order, reader, load);
    if (!point)
      return std::nullopt;
    splice(producer, *point, reader, static_cast<int>(load));
  }
  reader.simplify();
  return reader;
}

//===----------------------------------------------------------------------===//
// Merging
//===----------------------------------------------------------------------===//

static const Linear *findAccess(const Nest &nest, int buffer) {
  for (const Nest::Store &store : nest.stores)
    if (store.buffer == buffer)
      return &store.at;
  for (const Node &node : nest.nodes)
    if (node.loads(buffer))
      return &node.at;
  return nullptr;
}

/// Splits loops of both nests until their accesses to `buffer` pair them off.
/// Returns the paired dimensions of each.
static std::optional<std::array<SmallVector<unsigned>, 2>> pairDims(Nest &first, Nest &second,
                                                                    int buffer) {
  const Linear &a = *findAccess(first, buffer), &b = *findAccess(second, buffer);
  std::array<SmallVector<unsigned>, 2> paired;
  auto pairOne = [&] {
    for (unsigned i : llvm::seq(first.getRank())) {
      for (unsigned j : llvm::seq(second.getRank())) {
        if (a.coefficients[i] == 0 || a.coefficients[i] != b.coefficients[j] ||
            llvm::is_contained(paired[0], i) || llvm::is_contained(paired[1], j))
          continue;
        if (first.extents[i] != second.extents[j])
          return trySplit(first, i, second.extents[j]) || trySplit(second, j, first.extents[i]);
        paired[0].push_back(i);
        paired[1].push_back(j);
        return true;
      }
    }
    return false;
  };
  while (pairOne()) {
  }
  int count = static_cast<int>(paired[0].size());
  if (a.offset != b.offset || std::popcount(Nest::getDims(a)) != count ||
      std::popcount(Nest::getDims(b)) != count)
    return std::nullopt;
  return paired;
}

/// Puts the `paired` dimensions first. Returns the set of those that follow.
static DimSet putFirst(Nest &nest, SmallVector<unsigned> paired) {
  DimSet leading = (DimSet{1} << paired.size()) - 1;
  for (unsigned dim : llvm::seq(nest.getRank()))
    if (!llvm::is_contained(paired, dim))
      paired.push_back(dim);
  nest.permute(paired);
  return nest.getAllDims() & ~leading;
}

/// Gives both nests one space. A nest that runs once per row of the other
/// gains the reduced dimensions, and does not vary along them.
static bool unifySpaces(Nest &first, Nest &second, int buffer) {
  auto paired = pairDims(first, second, buffer);
  if (!paired)
    return false;
  DimSet firstRest = putFirst(first, (*paired)[0]), secondRest = putFirst(second, (*paired)[1]);
  if (firstRest == 0 && secondRest == 0) {
    if (first.reduced != 0 && second.reduced != 0)
      return first.reduced == second.reduced;
    first.reduced = second.reduced = first.reduced | second.reduced;
    return true;
  }
  Nest &full = firstRest != 0 ? first : second, &perRow = firstRest != 0 ? second : first;
  if ((firstRest != 0 && secondRest != 0) || full.reduced != (firstRest | secondRest) ||
      perRow.reduced != 0)
    return false;
  perRow.forEachLinear([&](Linear &at) { at.coefficients.resize(full.getRank(), 0); });
  perRow.extents = full.extents;
  perRow.reduced = full.reduced;
  return true;
}

std::optional<Nest> tide::mergeNests(Nest first, Nest second, int buffer) {
  if (product(first.extents) == 0 || product(second.extents) == 0 ||
      !unifySpaces(first, second, buffer))
    return std::nullopt;
  return mergeAlike(std::move(first), std::move(second));
}

std::optional<Nest> tide::mergeAlike(Nest first, Nest second) {
  if (first.extents != second.extents || first.reduced != second.reduced)
    return std::nullopt;
  SmallVector<int> renamed;
  for (Node &node : second.nodes) {
    auto *source = llvm::find_if(
        first.stores, [&](const Nest::Store &store) { return node.loads(store.buffer); });
    if (source == first.stores.end()) {
      for (int &operand : node.operands)
        operand = renamed[operand];
      renamed.push_back(first.append(std::move(node)));
    } else if (node.at == source->at && node.operands.empty() &&
               node.type == first.nodes[source->node].type) {
      renamed.push_back(source->node);
    } else {
      return std::nullopt;
    }
  }
  for (Nest::Store &store : second.stores)
    first.stores.push_back({store.buffer, renamed[store.node], std::move(store.at)});
  first.simplify();
  return first;
}

//===----------------------------------------------------------------------===//
// Splitting reductions
//===----------------------------------------------------------------------===//

/// By what factor an arranged nest is short of parallel work.
static int64_t getShortfall(const Nest &nest, const planning::Device &device,
                            ArrayRef<int64_t> bounds) {
  int64_t wanted = nest.isReduced(nest.getRank() - 1) ? device.minRows : device.minColumns;
  return wanted / std::max<int64_t>(nest.count(~nest.reduced).upperBound(bounds), 1);
}

bool tide::isParallelEnough(Nest nest, const planning::Device &device, ArrayRef<int64_t> bounds,
                            int64_t shortfall) {
  nest.arrange(bounds);
  return nest.reduced == 0 || getShortfall(nest, device, bounds) <= shortfall;
}

/// The largest factor of `extent` that is at most `most`. It may have one of the first `symbols`.
static Size findFactor(const Size &extent, int64_t most, size_t symbols, ArrayRef<int64_t> bounds) {
  Size best = 1;
  auto tryMultiples = [&](const Size &base) {
    if (!extent.divideExactly(base))
      return;
    int64_t each = base.upperBound(bounds), found = best.upperBound(bounds), times = most / each;
    while (times * each > found && !extent.divideExactly(base * times))
      --times;
    if (times * each > found)
      best = base * times;
  };
  tryMultiples(1);
  for (uint32_t symbol : llvm::seq<uint32_t>(symbols))
    tryMultiples(Size::symbol(symbol));
  return best;
}

/// Lets `dim` of a nest with one reduction run past its extent: nothing is loaded there, and the
/// terms are the reduction's identity.
static void maskBeyondExtent(Nest &nest, unsigned dim) {
  NestBuilder b(nest.nodes.front().type.getContext(), nest);
  std::vector<Node> old = std::exchange(nest.nodes, {});
  int inside = b.isWithin(dim, 0, nest.extents[dim]);
  SmallVector<int> renamed;
  for (Node &node : old) {
    for (int &operand : node.operands)
      operand = renamed[operand];
    if (node.kind == Node::Kind::Load && !node.operands.empty()) {
      node.operands[0] = b.conjoin(node.operands[0], inside);
    } else if (node.kind == Node::Kind::Load && node.at.coefficients[dim] != 0) {
      node.operands = {inside};
    } else if (node.kind == Node::Kind::Reduce) {
      int identity = b.constant(getIdentityAttr(static_cast<Combiner>(node.id), node.type));
      node.operands = {b.apply<arith::SelectOp>(node.type, {inside, node.operands[0], identity})};
    }
    renamed.push_back(nest.append(std::move(node)));
  }
  nest.stores[0].node = renamed[nest.stores[0].node];
}

/// Deals the iterations of `dim` out to `parts` in rounds, the last of which may be incomplete.
/// Returns the dimension that counts the parts.
static unsigned dealOut(Nest &nest, unsigned dim, int64_t parts, ArrayRef<int64_t> bounds) {
  // Along memory, each part takes a run of neighbours at a time.
  int64_t run = dim + 1 == nest.getRank() ? 1024 : 1;
  unsigned dealt = nest.getRank();
  maskBeyondExtent(nest, dim);
  nest.split(dim, llvm::divideCeilSigned(nest.extents[dim].upperBound(bounds), parts * run),
             parts * run);
  if (run > 1)
    nest.split(dealt, parts, run);
  return dealt;
}

/// Makes up to `parts` of the outer reduced iterations parallel. Equal parts come first, since
/// only those can merge with pointwise work. A GPU that they leave mostly idle gets unequal ones.
static DimSet freeOuterIterations(Nest &nest, int64_t parts, bool isGpu, ArrayRef<int64_t> bounds) {
  constexpr int64_t kMaxShortfall = 4;
  DimSet freed = 0;
  for (unsigned dim : llvm::seq(nest.getRank())) {
    if (!nest.isReduced(dim))
      continue;
    Size extent = nest.extents[dim];
    int64_t taken = extent.upperBound(bounds);
    if (taken > parts) {
      Size factor = findFactor(extent, parts, isGpu ? bounds.size() : 0, bounds);
      taken = factor.upperBound(bounds);
      if (isGpu && parts / taken > kMaxShortfall && nest.getRank() + 2 <= kMaxRank) {
        freed |= DimSet{1} << dealOut(nest, dim, parts, bounds);
        break;
      }
      if (!trySplit(nest, dim, extent.divide(factor).first))
        continue;
    }
    freed |= DimSet{1} << dim;
    parts /= taken;
  }
  nest.reduced &= ~freed;
  return freed;
}

std::optional<Nest> tide::splitReduction(Nest &nest, int partials, const planning::Device &device,
                                         ArrayRef<int64_t> bounds) {
  auto isReduce = [](const Node &node) { return node.kind == Node::Kind::Reduce; };
  if (nest.stores.size() != 1 || !isReduce(nest.nodes[nest.stores[0].node]) ||
      llvm::count_if(nest.nodes, isReduce) != 1 || product(nest.extents).upperBound(bounds) < 65536)
    return std::nullopt;
  nest.arrange(bounds);
  int64_t leastPerPart = nest.isReduced(nest.getRank() - 1) ? 4096 : 32;
  int64_t parts = std::min(getShortfall(nest, device, bounds),
                           nest.count(nest.reduced).upperBound(bounds) / leastPerPart);
  DimSet freed = parts < 2 ? 0 : freeOuterIterations(nest, parts, device.isGpu, bounds);
  if (freed == 0) {
    nest.simplify();
    return std::nullopt;
  }
  Nest::Store &store = nest.stores[0];
  Nest total{.extents = nest.extents, .reduced = freed, .stores = {store}};
  Size stride = nest.count(Nest::getDims(store.at));
  for (unsigned dim : llvm::seq(nest.getRank())) {
    if (freed >> dim & 1) {
      store.at.coefficients[dim] = stride;
      stride *= nest.extents[dim];
    } else if (nest.isReduced(dim)) {
      total.extents[dim] = 1;
    }
  }
  store.buffer = partials;
  const Node &reduce = nest.nodes[store.node];
  NestBuilder b(reduce.type.getContext(), total);
  total.stores[0].node =
      b.reduce(static_cast<Combiner>(reduce.id), b.load(partials, reduce.type, store.at));
  total.simplify();
  return total;
}
