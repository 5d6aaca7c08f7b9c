//===- Reduction.cpp - GPU kernels that reduce rows or columns ------------===//
//
// A block works on a few slots at a time, each with a team of threads. A slot
// is one row, or one chunk of columns. The members of a row's team are
// neighbours, while those of a column's are a stride apart:
//
//   Rows, teams of 4       Columns, teams of 4
//   slot    0000 1111      slot    01 01 01 01
//   member  0123 0123      member  00 11 22 33
//
// A team combines through shuffles within a warp, and shared memory between
// warps. The order is fixed and nothing is atomic, so results are reproducible.
//
//===----------------------------------------------------------------------===//

#include "Thread.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// An f32 accumulator takes at most this many terms.
constexpr int64_t kLongSum = 4096;

class ReductionEmitter {
public:
  ReductionEmitter(Thread &thread, const Mapping &mapping, ArrayRef<int64_t> bounds)
      : thread(thread), body(thread.body), nest(thread.nest), mapping(mapping),
        isRows(mapping.family == Mapping::Family::Rows), slots(mapping.threads / mapping.team),
        stride(isRows ? 1 : slots), slotWidth(isRows ? 1 : mapping.width),
        innerWidth(isRows ? mapping.width : 1),
        isLong(nest.count(nest.reduced).upperBound(bounds) > kLongSum * mapping.team),
        member(thread.remainder(thread.divide(thread.id, stride), mapping.team)),
        slot(isRows ? thread.divide(thread.id, mapping.team) : thread.remainder(thread.id, slots)) {
  }

  void emit(LoweredKernel &kernel) {
    DimSet parallel = nest.getAllDims() & ~nest.reduced;
    Size points = nest.count(parallel);
    Value count = thread.divide(body.evaluate(points), slotWidth);
    // Threads that wait for each other must go round the loop together, even past its end.
    bool staysTogether = !isRows && mapping.team > 1;
    thread.strideByGrid(count, slots, staysTogether ? body.constant(0) : slot, [&](Value position) {
      if (staysTogether)
        position = thread.add(position, slot);
      Chunk outer = thread.makeChunk({{Point(nest.getRank())}}, parallel, position, slotWidth);
      if (staysTogether && !points.divideExactly(slots * slotWidth))
        outer.inRange = thread.isBelow(position, count);
      for (ArrayRef<int> reduces : body.getPasses())
        emitPass(reduces, outer);
      emitStores(outer);
    });
    kernel.grid = {{points, slots * slotWidth}};
  }

private:
  using Visit = function_ref<void(Chunk &, MutableArrayRef<Value>)>;

  /// This member's chunks among the team's next `unroll` from `first` on.
  SmallVector<Chunk> makeBatch(const Chunk &outer, Value first) {
    Size points = nest.count(nest.reduced);
    Value count = thread.divide(body.evaluate(points), innerWidth);
    int64_t turnPoints = mapping.team * innerWidth;
    SmallVector<Chunk> batch;
    for (int64_t turn = 0; turn < mapping.unroll; ++turn) {
      Value position = thread.add(first, turn * mapping.team);
      batch.push_back(thread.makeChunk(outer, nest.reduced, position, innerWidth));
      bool isSure = mapping.isResident
                        ? Size((turn + 1) * turnPoints).isAtMost(points)
                        : turn == 0 || points.divideExactly(mapping.unroll * turnPoints);
      if (!isSure)
        batch.back().inRange = thread.both(outer.inRange, thread.isBelow(position, count));
    }
    return batch;
  }

  /// Visits this member's share of the slot, with what `roots` need fetched.
  SmallVector<Value> traverse(Chunk &outer, ArrayRef<int> roots, SmallVector<Value> carried,
                              Visit visit) {
    thread.fetch(roots, outer, nest.reduced);
    for (Point &point : outer.points)
      body.hoist(roots, nest.reduced, point);
    auto run = [&](MutableArrayRef<Chunk> batch, SmallVector<Value> values) {
      for (Chunk &chunk : batch)
        thread.fetch(roots, chunk);
      for (Chunk &chunk : batch)
        visit(chunk, values);
      return values;
    };
    if (!mapping.isResident)
      return body.loop(member, thread.divide(body.evaluate(nest.count(nest.reduced)), innerWidth),
                       body.constant(mapping.team * mapping.unroll), carried,
                       [&](Value first, ValueRange values) {
                         SmallVector<Chunk> batch = makeBatch(outer, first);
                         return run(batch, values);
                       });
    if (resident.empty())
      resident = makeBatch(outer, member);
    for (Chunk &chunk : resident)
      for (auto [lane, point] : llvm::enumerate(chunk.points))
        point.values.insert_range(outer.points[lane % slotWidth].values);
    return run(resident, std::move(carried));
  }

  /// The lanes that execute this thread's shuffles with it.
  Value getShuffleMask() {
    auto word = [&](int64_t bits) { return arith::ConstantIntOp::create(thread.b, bits, 32); };
    if (!isRows || mapping.team >= kWarp)
      return word(-1);
    Value leader = thread.remainder(thread.multiply(slot, mapping.team), kWarp);
    return arith::ShLIOp::create(thread.b, word((1 << mapping.team) - 1), body.resize(leader, 32));
  }

  /// Gives every member the combination of the whole team's `values`, which
  /// are by reduction and then by point of the slot.
  void combineTeam(ArrayRef<int> reduces, MutableArrayRef<Value> values) {
    auto combine = [&](size_t index, Value x, Value y) {
      return body.combine(reduces[index / slotWidth], x, y);
    };
    int64_t reach = stride * mapping.team, group = std::max(stride, kWarp);
    Value members = getShuffleMask();
    for (int64_t distance = stride; distance < std::min(reach, kWarp); distance *= 2)
      for (auto [index, value] : llvm::enumerate(values))
        value = combine(index, value, thread.shuffle(value, distance, members));
    if (reach <= group)
      return;

    int64_t groups = reach / group;
    Value column = thread.remainder(thread.id, stride);
    auto shared = llvm::map_to_vector(values, [&](Value value) {
      return thread.allocateShared(value.getType(), groups * stride);
    });
    thread.guard(thread.isBelow(thread.remainder(thread.id, group), body.constant(stride)), [&] {
      Value at = thread.add(thread.multiply(thread.divide(thread.id, group), stride), column);
      for (auto [memory, value] : llvm::zip_equal(shared, values))
        thread.writeShared(memory, at, value);
      return SmallVector<Value>();
    });
    thread.barrier();
    for (auto [index, value] : llvm::enumerate(values)) {
      value = thread.readShared(shared[index], column);
      for (int64_t other = 1; other < groups; ++other)
        value = combine(index, value,
                        thread.readShared(shared[index], thread.add(column, other * stride)));
    }
    // The next slot writes this memory again. Another pass's barrier would hold it back.
    if (body.getPasses().size() == 1)
      thread.barrier();
  }

  void emitPass(ArrayRef<int> reduces, Chunk &outer) {
    SmallVector<Value> sums;
    for (int reduce : reduces)
      sums.append(slotWidth, body.getIdentity(reduce, body.getAccumulatorType(reduce, isLong)));
    SmallVector<Nest::Store> stores;
    if (mapping.storesInLastPass && reduces.data() == body.getPasses().back().data())
      stores = body.getStores(/*perRow=*/false);
    auto accumulate = [&](Chunk &chunk, MutableArrayRef<Value> values) {
      for (auto [index, value] : llvm::enumerate(values)) {
        Value sum = value;
        for (size_t lane = index % slotWidth; lane < chunk.points.size(); lane += slotWidth)
          sum = body.accumulate(reduces[index / slotWidth], sum, chunk.points[lane]);
        value = chunk.inRange ? arith::SelectOp::create(thread.b, chunk.inRange, sum, value) : sum;
      }
      if (!stores.empty())
        thread.store(stores, chunk);
    };
    SmallVector<int> roots = body.getTerms(reduces);
    llvm::append_range(roots, getNodes(stores));
    sums = traverse(outer, roots, std::move(sums), accumulate);
    combineTeam(reduces, sums);
    for (auto [index, sum] : llvm::enumerate(sums)) {
      int reduce = reduces[index / slotWidth];
      outer.points[index % slotWidth].values[reduce] = body.narrow(reduce, sum);
    }
  }

  void emitStores(Chunk &outer) {
    if (SmallVector<Nest::Store> full = body.getStores(/*perRow=*/false);
        !full.empty() && !mapping.storesInLastPass)
      traverse(outer, getNodes(full), {},
               [&](Chunk &chunk, MutableArrayRef<Value>) { thread.store(full, chunk); });
    if (SmallVector<Nest::Store> perRow = body.getStores(/*perRow=*/true); !perRow.empty()) {
      outer.inRange = thread.both(outer.inRange, thread.isBelow(member, body.constant(1)));
      thread.fetch(getNodes(perRow), outer);
      thread.store(perRow, outer);
    }
  }

  Thread &thread;
  BodyEmitter &body;
  const Nest &nest;
  const Mapping &mapping;
  bool isRows;
  int64_t slots, stride;         // In a block, and between the members of a team.
  int64_t slotWidth, innerWidth; // The points of a chunk across the reduction, and along it.
  bool isLong;
  Value member, slot;
  SmallVector<Chunk> resident;
};

} // namespace

void tide::emitReduction(Thread &thread, const Mapping &mapping, ArrayRef<int64_t> bounds,
                         LoweredKernel &kernel) {
  ReductionEmitter(thread, mapping, bounds).emit(kernel);
}
