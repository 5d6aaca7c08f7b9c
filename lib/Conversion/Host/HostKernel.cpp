//===- HostKernel.cpp - Vectorized loops for the host ---------------------===//
//
// A host kernel runs a range of tasks, so that any thread pool can share it out.
// The last dimension is vectorized, and its kind decides what a task is:
//
//   reduced    One row. Accumulators are vectors in registers. Values that are
//              dear and that a later pass needs again wait on the stack.
//   parallel   A strip of columns. Accumulators, if any, are an array as wide
//              as the strip, so that memory is still read along its rows.
//
//===----------------------------------------------------------------------===//

#include "../BodyEmitter.h"
#include "Interleaving.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// One AVX-512 register of f32, or two of AVX2. A row's sum must have one order in every kernel,
/// so its accumulator has this many lanes even where the loop has more.
constexpr int64_t kLanes = 16;
/// A kernel of this many points is worth longer code, and its operands outgrow the nearer caches.
constexpr int64_t kLargePoints = 1 << 18;
/// The width of a strip. A transposing one keeps a cache line open per column.
constexpr int64_t kStrip = 2048, kTransposingStrip = 32;
/// An f32 accumulator takes at most this many terms.
constexpr int64_t kLongSum = 1024;
/// A row's values are kept if they cost this many additions, and fit the stack.
constexpr double kWorthKeeping = 10, kLoadCost = 3;
constexpr int64_t kMaxKeptBytes = 1 << 18;
/// Rows between these lengths are fetched one ahead. Other loops fetch `kAhead` elements ahead,
/// since the processor's own prefetcher stops at the end of each page.
constexpr int64_t kLeastPrefetched = 256, kMostPrefetched = 65536, kAhead = 512;
/// Each pass over a row waits for the last one's total. So rows of up to `kShortRow` elements take
/// each pass in groups, whose waits overlap.
constexpr int64_t kShortRow = 256, kGroupedRows = 8;
constexpr int64_t kManyRoundings = 4;

bool isLarge(const Nest &nest, ArrayRef<int64_t> bounds) {
  return product(nest.extents).upperBound(bounds) >= kLargePoints;
}

/// Two registers at a time hide the latency of a polynomial, and four that of a chain of roundings
/// to bf16. Random numbers need four, to fill one with counters, and eight to hide Philox's
/// latency, which pays only where memory is not the limit. Lanes that a row's tail would waste are
/// given up.
int64_t countLanes(const Nest &nest, ArrayRef<int64_t> bounds) {
  static const bool hasWideRegisters = llvm::sys::getHostCPUFeatures().lookup("avx512f");
  auto isRandom = [](const Nest::Node &node) { return node.kind == Nest::Node::Kind::Random; };
  auto loadsHalves = [](const Nest::Node &node) {
    return node.kind == Nest::Node::Kind::Load && getElementBytes(node.type) == 2;
  };
  auto rounds = [](const Nest::Node &node) {
    return node.kind == Nest::Node::Kind::Arithmetic && node.type.isBF16();
  };
  int64_t width = nest.extents.back().upperBound(bounds), lanes = kLanes;
  if (isLarge(nest, bounds)) {
    lanes *= hasWideRegisters ? 2 : 1;
    if (llvm::any_of(nest.nodes, isRandom))
      lanes *= hasWideRegisters && llvm::any_of(nest.nodes, loadsHalves) ? 4 : 2;
    else if (hasWideRegisters && llvm::count_if(nest.nodes, rounds) >= kManyRoundings)
      lanes *= 2;
  }
  while (lanes > kLanes && static_cast<int64_t>(llvm::alignTo(width, lanes)) > width + width / 8)
    lanes /= 2;
  return std::clamp<int64_t>(std::bit_ceil<uint64_t>(width), 1, lanes);
}

/// Rows as short as a pixel's colours or a pair would leave most lanes idle. A nest then takes
/// its vectors across them. Of the sums, only a pair's has the same order either way.
Nest avoidShortRows(Nest nest, ArrayRef<int64_t> bounds) {
  auto getExtent = [&](unsigned dim) { return nest.extents[dim].upperBound(bounds); };
  unsigned last = nest.getRank() - 1;
  bool reducesPairs = nest.reduced == DimSet{1} << last && nest.extents[last] == 2;
  if ((nest.reduced != 0 && !reducesPairs) || getExtent(last) > kMostInterleaved ||
      !isLarge(nest, bounds))
    return nest;
  if (!reducesPairs && nest.extents[last].isStatic()) {
    nest.unroll(last);
    nest.arrange(bounds);
  }
  auto order = llvm::to_vector(llvm::seq(nest.getRank()));
  auto longer = std::find_if(order.rbegin(), order.rend(),
                             [&](unsigned dim) { return getExtent(dim) >= kLanes; });
  if (longer != order.rend())
    std::rotate(longer.base() - 1, longer.base(), order.end());
  nest.permute(order);
  return nest;
}

/// Divides a nest into tasks, and emits the loops of one range of them.
class HostEmitter {
public:
  HostEmitter(ImplicitLocOpBuilder &builder, const Nest &nest, ArrayRef<int64_t> bounds,
              KernelArguments arguments)
      : b(builder), body(builder, nest, std::move(arguments), builder.getI64Type()), nest(nest),
        bounds(bounds), last(nest.getRank() - 1), width(nest.extents[last].upperBound(bounds)),
        lanes(countLanes(nest, bounds)), sumLanes(std::min(lanes, kLanes)),
        entry(builder.getInsertionBlock()) {
    for (unsigned dim : llvm::seq(last))
      (nest.isReduced(dim) ? reducedDims : taskDims).push_back(dim);
  }

  void emit(Value begin, Value end, LoweredKernel &kernel) {
    if (nest.isReduced(last))
      emitRows(begin, end, kernel);
    else
      emitStrips(begin, end, kernel);
  }

private:
  using Visit = function_ref<SmallVector<Value>(Point &, ValueRange)>;

  Value allocate(Type type, int64_t count) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(entry);
    return LLVM::AllocaOp::create(b, LLVM::LLVMPointerType::get(b.getContext()), b.getI8Type(),
                                  body.constant(count * getElementBytes(type)), 64);
  }

  int64_t getPaddedWidth() const { return static_cast<int64_t>(llvm::alignTo(width, lanes)); }

  void fetchAhead(const Point &point) {
    if (isLarge(nest, bounds))
      body.prefetch(point, last, kAhead);
  }

  /// Visits [begin, end) of the last dimension a vector at a time.
  SmallVector<Value> alongLast(Point outer, Value begin, Value end, ArrayRef<int> roots,
                               ValueRange carried, Visit visit) {
    body.hoist(roots, DimSet{1} << last, outer);
    auto run = [&](Value from, Value to, ValueRange values, bool masked) {
      return body.loop(from, to, body.constant(lanes), values, [&](Value index, ValueRange inner) {
        Point point = outer;
        point.indices[last] = index;
        point.lanes = lanes;
        point.scratchIndex = b.createOrFold<arith::AddIOp>(index, outer.scratchIndex);
        if (masked) {
          Value left =
              arith::IndexCastOp::create(b, b.getIndexType(), arith::SubIOp::create(b, end, index));
          point.laneMask = vector::CreateMaskOp::create(b, withLanes(b.getI1Type(), lanes), left);
        }
        return visit(point, inner);
      });
    };
    if (nest.extents[last].divideExactly(lanes))
      return run(begin, end, carried, false);
    Value whole = b.createOrFold<arith::AndIOp>(end, body.constant(-lanes));
    return run(whole, end, run(begin, whole, carried, false), true);
  }

  /// Visits [begin, end) of the last dimension at each point of `reducedDims`.
  SmallVector<Value> alongReduced(Point outer, Value begin, Value end, ArrayRef<int> roots,
                                  ValueRange carried, Visit visit) {
    body.hoist(roots, nest.reduced | DimSet{1} << last, outer);
    Value rows = body.evaluate(nest.count(nest.reduced & ~(DimSet{1} << last)));
    return body.loop(
        body.constant(0), rows, body.constant(1), carried, [&](Value row, ValueRange values) {
          Point point = outer;
          body.unflatten(row, reducedDims, point);
          if (nest.isReduced(last))
            point.scratchIndex = b.createOrFold<arith::AddIOp>(
                arith::MulIOp::create(b, row, body.constant(getPaddedWidth())), outer.scratchIndex);
          return alongLast(point, begin, end, roots, values, visit);
        });
  }

  void emitFullStores(const Point &point, Value begin, Value end) {
    SmallVector<Nest::Store> stores = body.getStores(/*perRow=*/false);
    if (stores.empty())
      return;
    alongReduced(point, begin, end, getNodes(stores), {}, [&](Point &inner, ValueRange) {
      if (body.getPasses().empty())
        fetchAhead(inner);
      body.emitStores(stores, inner);
      return SmallVector<Value>();
    });
  }

  /// For each pass, the nodes that it should leave on the stack for later ones.
  SmallVector<SmallVector<int>> chooseKept(int64_t rowElements) const {
    size_t numPasses = body.getPasses().size();
    SmallVector<size_t> firstPass(nest.nodes.size(), numPasses), lastPass(nest.nodes.size(), 0);
    auto need = [&](int node, size_t pass) {
      firstPass[node] = std::min(firstPass[node], pass);
      lastPass[node] = std::max(lastPass[node], pass);
    };
    for (int node : getNodes(nest.stores))
      need(node, numPasses);
    for (auto [pass, reduces] : llvm::enumerate(body.getPasses()))
      for (int term : body.getTerms(reduces))
        need(term, pass);
    for (int node = static_cast<int>(nest.nodes.size()) - 1; node >= 0; --node)
      if (body.variesAlong(node, nest.reduced))
        for (int operand : nest.nodes[node].operands)
          need(operand, firstPass[node]);

    SmallVector<SmallVector<int>> kept(numPasses);
    SmallVector<double> cost(nest.nodes.size(), 0);
    int64_t bytes = 0;
    for (auto [index, node] : llvm::enumerate(nest.nodes)) {
      if (!body.variesAlong(static_cast<int>(index), DimSet{1} << last))
        continue;
      cost[index] = node.kind == Nest::Node::Kind::Load ? kLoadCost : node.getCost();
      for (int operand : node.operands)
        cost[index] += cost[operand];
      int64_t more = rowElements * getElementBytes(node.type);
      if (firstPass[index] < lastPass[index] && cost[index] >= kWorthKeeping &&
          bytes + more <= kMaxKeptBytes) {
        kept[firstPass[index]].push_back(static_cast<int>(index));
        cost[index] = kLoadCost;
        bytes += more;
      }
    }
    return kept;
  }

  Value combineLanes(int reduce, Value accumulator) {
    for (int64_t half = sumLanes / 2; half > 0; half /= 2) {
      auto part = [&](int64_t first) -> Value {
        return vector::ShuffleOp::create(b, accumulator, accumulator,
                                         llvm::to_vector(llvm::seq(first, first + half)));
      };
      Value low = part(0);
      accumulator = body.combine(reduce, low, part(half));
    }
    return lanes == 1 ? accumulator : vector::ExtractOp::create(b, accumulator, 0);
  }

  void emitRowPass(ArrayRef<int> reduces, ArrayRef<int> kept, int64_t rowElements, int64_t group,
                   Point &point) {
    bool fetchesRows =
        !taskDims.empty() && width >= kLeastPrefetched && rowElements <= kMostPrefetched;
    SmallVector<Value> accumulators, memories;
    for (int reduce : reduces) {
      Type type = body.getAccumulatorType(reduce, rowElements > kLongSum * sumLanes);
      accumulators.push_back(body.widen(body.getIdentity(reduce, type), sumLanes));
    }
    for (int node : kept)
      memories.push_back(allocate(nest.nodes[node].type, rowElements * group));
    accumulators =
        alongReduced(point, body.constant(0), body.evaluate(nest.extents[last]),
                     body.getTerms(reduces), accumulators, [&](Point &inner, ValueRange values) {
                       // The last pass works from the cache, while memory would stand idle.
                       if (fetchesRows && reduces.equals(body.getPasses().back()))
                         body.prefetch(inner, taskDims.back(), 1);
                       if (!fetchesRows && reduces.equals(body.getPasses().front()))
                         fetchAhead(inner);
                       SmallVector<Value> next;
                       for (auto [reduce, value] : llvm::zip_equal(reduces, values))
                         next.push_back(body.accumulate(reduce, value, inner));
                       for (auto [node, memory] : llvm::zip_equal(kept, memories))
                         body.storeScratch(memory, body.emit(node, inner), inner);
                       return next;
                     });
    for (auto [node, memory] : llvm::zip_equal(kept, memories))
      body.readFromScratch(node, memory, nest.nodes[node].type);
    for (auto [reduce, accumulator] : llvm::zip_equal(reduces, accumulators))
      point.values[reduce] = body.narrow(reduce, combineLanes(reduce, accumulator));
  }

  Point placeRow(Value task, Value scratchIndex) {
    Point point(nest.getRank());
    body.unflatten(task, taskDims, point);
    point.scratchIndex = scratchIndex;
    return point;
  }

  void emitRows(Value begin, Value end, LoweredKernel &kernel) {
    kernel.tasks = nest.count(~nest.reduced);
    kernel.taskElements = nest.count(nest.reduced);
    int64_t rowElements = saturatingMul(
        nest.count(nest.reduced & ~(DimSet{1} << last)).upperBound(bounds), getPaddedWidth());
    bool waits = body.getPasses().size() > 1 || !body.getStores(/*perRow=*/false).empty();
    int64_t group = waits && rowElements <= kShortRow && isLarge(nest, bounds) ? kGroupedRows : 1;
    body.loop(begin, end, body.constant(group), {}, [&](Value first, ValueRange) {
      Point only = placeRow(first, body.constant(0));
      SmallVector<std::pair<int, Value>> totals; // Those of a group wait on the stack.
      auto forEachRow = [&](ArrayRef<int> reduces, function_ref<void(Point &)> visit) {
        if (group == 1)
          return visit(only);
        Value count =
            arith::MinSIOp::create(b, arith::SubIOp::create(b, end, first), body.constant(group));
        body.loop(body.constant(0), count, body.constant(1), {}, [&](Value row, ValueRange) {
          Point slot(nest.getRank()),
              point = placeRow(arith::AddIOp::create(b, first, row),
                               arith::MulIOp::create(b, row, body.constant(rowElements)));
          slot.scratchIndex = row;
          for (auto [reduce, memory] : totals)
            point.values[reduce] = body.loadScratch(memory, nest.nodes[reduce].type, slot);
          visit(point);
          for (int reduce : reduces) {
            totals.emplace_back(reduce, allocate(nest.nodes[reduce].type, group));
            body.storeScratch(totals.back().second, point.values[reduce], slot);
          }
          return SmallVector<Value>();
        });
      };
      for (auto [reduces, kept] : llvm::zip_equal(body.getPasses(), chooseKept(rowElements)))
        forEachRow(reduces,
                   [&](Point &point) { emitRowPass(reduces, kept, rowElements, group, point); });
      forEachRow({}, [&](Point &point) {
        emitFullStores(point, body.constant(0), body.evaluate(nest.extents[last]));
        body.emitStores(body.getStores(/*perRow=*/true), point);
      });
      return SmallVector<Value>();
    });
  }

  /// A task dimension along which some access is contiguous although it is
  /// strided along the last one.
  std::optional<unsigned> findTransposedDim() const {
    std::optional<unsigned> found;
    Nest(nest).forEachLinear([&](Linear &at) {
      for (unsigned dim : taskDims)
        if (at.coefficients[dim] == 1 && at.coefficients[last] != 0)
          found = dim;
    });
    return found;
  }

  void emitStripPass(ArrayRef<int> reduces, int64_t strip, const Point &point, Value begin,
                     Value end) {
    bool isLong = nest.count(nest.reduced).upperBound(bounds) > kLongSum;
    auto getType = [&](int reduce) { return body.getAccumulatorType(reduce, isLong); };
    auto memories =
        llvm::map_to_vector(reduces, [&](int reduce) { return allocate(getType(reduce), strip); });
    alongLast(point, begin, end, {}, {}, [&](Point &inner, ValueRange) {
      for (auto [reduce, memory] : llvm::zip_equal(reduces, memories))
        body.storeScratch(memory, body.getIdentity(reduce, getType(reduce)), inner);
      return SmallVector<Value>();
    });
    alongReduced(point, begin, end, body.getTerms(reduces), {}, [&](Point &inner, ValueRange) {
      fetchAhead(inner);
      for (auto [reduce, memory] : llvm::zip_equal(reduces, memories)) {
        Value before = body.loadScratch(memory, getType(reduce), inner);
        body.storeScratch(memory, body.accumulate(reduce, before, inner), inner);
      }
      return SmallVector<Value>();
    });
    for (auto [reduce, memory] : llvm::zip_equal(reduces, memories))
      body.readFromScratch(reduce, memory, getType(reduce));
  }

  void emitStrips(Value begin, Value end, LoweredKernel &kernel) {
    // Tasks that follow each other should share the cache lines of a transpose.
    std::optional<unsigned> fastest = findTransposedDim();
    if (fastest)
      llvm::erase(taskDims, *fastest);
    int64_t strip = std::max(fastest ? kTransposingStrip : kStrip, lanes);
    strip = std::clamp(getPaddedWidth(), lanes, strip);
    // Strips are counted at the bound. Those beyond a smaller size are empty.
    int64_t strips = std::max<int64_t>(llvm::divideCeilSigned(width, strip), 1);
    kernel.tasks = nest.count(~nest.reduced & ~(DimSet{1} << last)) * strips;
    kernel.taskElements = nest.count(nest.reduced) * strip;
    body.loop(begin, end, body.constant(1), {}, [&](Value task, ValueRange) {
      Point point(nest.getRank());
      auto take = [&](const Size &extent) {
        Value count = body.evaluate(extent == 0 ? 1 : extent);
        Value index = b.createOrFold<arith::RemUIOp>(task, count);
        task = b.createOrFold<arith::DivUIOp>(task, count);
        return index;
      };
      if (fastest)
        point.indices[*fastest] = take(nest.extents[*fastest]);
      Value extent = body.evaluate(nest.extents[last]);
      Value from = b.createOrFold<arith::MulIOp>(take(strips), body.constant(strip));
      Value to = b.createOrFold<arith::MinSIOp>(
          b.createOrFold<arith::AddIOp>(from, body.constant(strip)), extent);
      to = b.createOrFold<arith::MaxSIOp>(from, to);
      body.unflatten(task, taskDims, point);
      point.scratchIndex = b.createOrFold<arith::SubIOp>(body.constant(0), from);
      for (ArrayRef<int> reduces : body.getPasses())
        emitStripPass(reduces, strip, point, from, to);
      emitFullStores(point, from, to);
      if (SmallVector<Nest::Store> stores = body.getStores(/*perRow=*/true); !stores.empty())
        alongLast(point, from, to, getNodes(stores), {}, [&](Point &inner, ValueRange) {
          body.emitStores(stores, inner);
          return SmallVector<Value>();
        });
      return SmallVector<Value>();
    });
  }

  ImplicitLocOpBuilder &b;
  BodyEmitter body;
  const Nest &nest;
  ArrayRef<int64_t> bounds;
  unsigned last;
  int64_t width, lanes, sumLanes;
  Block *entry;
  SmallVector<unsigned> taskDims, reducedDims; // Neither includes the last.
};

} // namespace

void tide::emitHostKernel(const Nest &nest, ArrayRef<int64_t> bounds, LoweredKernel &kernel) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(kernel.module.getLoc(), kernel.module.getBody());
  Type pointer = LLVM::LLVMPointerType::get(b.getContext()), i64 = b.getI64Type();
  auto function =
      func::FuncOp::create(b, kernel.name, b.getFunctionType({pointer, pointer, i64, i64}, {}));
  b.setInsertionPointToStart(function.addEntryBlock());
  auto unpack = [&](unsigned argument, Type type, size_t first, size_t count) {
    SmallVector<Value> values;
    for (size_t index : llvm::seq(first, first + count)) {
      LLVM::GEPArg position = static_cast<int32_t>(index);
      values.push_back(
          LLVM::LoadOp::create(b, type,
                               LLVM::GEPOp::create(b, pointer, type, function.getArgument(argument),
                                                   ArrayRef(position))));
    }
    return values;
  };
  KernelArguments arguments{.buffers = unpack(0, pointer, 0, kernel.numBuffers),
                            .symbols = unpack(1, i64, 1, bounds.size()),
                            .sequences = unpack(1, i64, 1 + bounds.size(), kernel.numStreams),
                            .seed = unpack(1, i64, 0, 1).front()};
  Value begin = function.getArgument(2), end = function.getArgument(3);
  if (!tryHostTranspose(b, nest, bounds, arguments, begin, end, kernel))
    HostEmitter(b, avoidShortRows(nest, bounds), bounds, std::move(arguments))
        .emit(begin, end, kernel);
  func::ReturnOp::create(b);
}
