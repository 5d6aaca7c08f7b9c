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

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// An f32 accumulator takes at most this many terms.
constexpr int64_t kLongSum = 4096;

/// Emits the body of a kernel of the families Rows and Columns.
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
      for (ArrayRef<int> reduces : mapping.passes)
        emitPass(reduces, outer);
      emitStores(outer);
    });
    kernel.grid = {{points, slots * slotWidth}};
  }

private:
  using Visit = function_ref<void(MutableArrayRef<Chunk>, MutableArrayRef<Value>)>;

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

  /// The chunks of a slot, as far as any has a term.
  Value countChunks() {
    Value points = body.evaluate(nest.count(nest.reduced));
    if (const std::optional<Cutoff> &cutoff = mapping.cutoff) {
      Value rounds = thread.divide(body.evaluate(cutoff->limit + cutoff->step - 1), cutoff->step);
      Value needed = arith::MulIOp::create(thread.b, rounds, body.evaluate(cutoff->roundPoints));
      points = arith::MinUIOp::create(thread.b, points, thread.add(needed, innerWidth - 1));
    }
    return thread.divide(points, innerWidth);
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
      visit(batch, values);
      return values;
    };
    if (!mapping.isResident)
      return body.loop(member, countChunks(), body.constant(mapping.team * mapping.unroll), carried,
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

    if (isRows)
      combineWarps(reduces, values);
    else
      combineColumns(reduces, values);
  }

  /// A row's team is a whole block. Each lane reads one warp's result, and shuffles do the rest.
  void combineWarps(ArrayRef<int> reduces, MutableArrayRef<Value> values) {
    int64_t warps = mapping.team / kWarp;
    auto shared = llvm::map_to_vector(
        values, [&](Value value) { return thread.allocateShared(value.getType(), warps); });
    thread.guard(thread.isBelow(thread.remainder(thread.id, kWarp), body.constant(1)), [&] {
      for (auto [memory, value] : llvm::zip_equal(shared, values))
        thread.writeShared(memory, thread.divide(thread.id, kWarp), value);
      return SmallVector<Value>();
    });
    thread.barrier();
    for (auto [reduce, memory, value] : llvm::zip_equal(reduces, shared, values)) {
      value = thread.readShared(memory, thread.remainder(thread.id, warps));
      for (int64_t distance = 1; distance < warps; distance *= 2)
        value = body.combine(reduce, value, thread.shuffle(value, distance, getShuffleMask()));
    }
    // The next slot writes this memory again. Another combination's barrier would hold it back.
    if (mapping.passes.size() == 1 && mapping.shiftedSums.empty())
      thread.barrier();
  }

  /// One thread combines each of the block's columns. If every member did so for its own, reading
  /// all the parts would take more registers than the loop before it.
  void combineColumns(ArrayRef<int> reduces, MutableArrayRef<Value> values) {
    int64_t group = std::max(slots, kWarp), groups = mapping.threads / group;
    int64_t columns = slots * slotWidth;
    SmallVector<Value> parts, totals;
    for (size_t first = 0; first < values.size(); first += slotWidth) {
      parts.push_back(thread.allocateShared(values[first].getType(), groups * columns));
      totals.push_back(thread.allocateShared(values[first].getType(), columns));
    }
    auto getColumn = [&](size_t index) {
      return thread.add(slot, static_cast<int64_t>(index) % slotWidth * slots);
    };
    thread.guard(thread.isBelow(thread.remainder(thread.id, group), body.constant(slots)), [&] {
      Value start = thread.multiply(thread.divide(thread.id, group), columns);
      for (auto [index, value] : llvm::enumerate(values))
        thread.writeShared(parts[index / slotWidth], thread.add(start, getColumn(index)), value);
      return SmallVector<Value>();
    });
    thread.barrier();
    body.loop(thread.id, body.constant(columns), body.constant(mapping.threads), {},
              [&](Value column, ValueRange) {
                for (auto [reduce, from, to] : llvm::zip_equal(reduces, parts, totals)) {
                  Value total = thread.readShared(from, column);
                  for (int64_t other = 1; other < groups; ++other)
                    total =
                        body.combine(reduce, total,
                                     thread.readShared(from, thread.add(column, other * columns)));
                  thread.writeShared(to, column, total);
                }
                return SmallVector<Value>();
              });
    thread.barrier();
    for (auto [index, value] : llvm::enumerate(values))
      value = thread.readShared(totals[index / slotWidth], getColumn(index));
  }

  /// exp(`value` - `shift`), in the type of `sum`.
  Value getPower(Value value, Value shift, Value sum) {
    Value power = math::ExpOp::create(thread.b, arith::SubFOp::create(thread.b, value, shift));
    return power.getType() == sum.getType() ? power
                                            : arith::ExtFOp::create(thread.b, sum.getType(), power);
  }

  /// Adds to `sum` what `add` makes of the batch's points in `column` of the slot.
  Value fold(MutableArrayRef<Chunk> batch, size_t column, Value sum,
             function_ref<Value(Value, Point &)> add) {
    for (Chunk &chunk : batch) {
      Value more = sum;
      for (size_t lane = column; lane < chunk.points.size(); lane += slotWidth)
        more = add(more, chunk.points[lane]);
      sum = chunk.inRange ? arith::SelectOp::create(thread.b, chunk.inRange, more, sum) : more;
    }
    return sum;
  }

  /// Extends a sum that is relative to the maximum `before` by a batch that raises it to `after`.
  Value foldShifted(const ShiftedSum &shifted, MutableArrayRef<Chunk> batch, size_t column,
                    Value sum, Value before, Value after) {
    ImplicitLocOpBuilder &b = thread.b;
    // A start of masked terms must leave the sum at zero, and not make it NaN.
    Value isEmpty = arith::CmpFOp::create(b, arith::CmpFPredicate::OEQ, after,
                                          body.getIdentity(shifted.top, after.getType()));
    Value zero = arith::ConstantOp::create(b, b.getZeroAttr(after.getType()));
    Value shift = arith::SelectOp::create(b, isEmpty, zero, after);
    sum = arith::MulFOp::create(b, sum, getPower(before, shift, sum));
    return fold(batch, column, sum, [&](Value total, Point &point) -> Value {
      return arith::AddFOp::create(b, total,
                                   getPower(body.emit(shifted.term, point), shift, total));
    });
  }

  /// Gives each point of the slot its team's result of `reduces`, from the members' `values`.
  void finish(ArrayRef<int> reduces, SmallVector<Value> values, Chunk &outer) {
    combineTeam(reduces, values);
    for (auto [index, value] : llvm::enumerate(values)) {
      int reduce = reduces[index / slotWidth];
      outer.points[index % slotWidth].values[reduce] = body.narrow(reduce, value);
    }
  }

  /// The accumulators are by reduction and then by point of the slot, with the shifted sums last.
  void emitPass(ArrayRef<int> reduces, Chunk &outer) {
    auto shifted = llvm::filter_to_vector(mapping.shiftedSums, [&](ShiftedSum each) {
      return llvm::is_contained(reduces, each.sum);
    });
    auto sums = llvm::map_to_vector(shifted, [](ShiftedSum each) { return each.sum; });
    auto plain = llvm::filter_to_vector(
        reduces, [&](int reduce) { return !llvm::is_contained(sums, reduce); });
    size_t numPlain = plain.size() * slotWidth;
    auto forEachShifted = [&](function_ref<void(const ShiftedSum &, size_t, size_t)> visit) {
      for (auto [number, each] : llvm::enumerate(shifted))
        for (int64_t column = 0; column < slotWidth; ++column)
          visit(each, numPlain + number * slotWidth + column,
                (llvm::find(plain, each.top) - plain.begin()) * slotWidth + column);
    };

    SmallVector<Value> totals;
    for (int reduce : llvm::concat<int>(plain, sums))
      totals.append(slotWidth, body.getIdentity(reduce, body.getAccumulatorType(reduce, isLong)));
    SmallVector<Nest::Store> stores;
    if (mapping.storesInLastPass && reduces.data() == mapping.passes.back().data())
      stores = body.getStores(/*perRow=*/false);
    auto accumulate = [&](MutableArrayRef<Chunk> batch, MutableArrayRef<Value> values) {
      SmallVector<Value> before(values);
      for (size_t first = 0; first < batch.size(); ++first) {
        for (size_t index = 0; index < numPlain; ++index)
          values[index] = fold(batch.slice(first, 1), index % slotWidth, values[index],
                               [&](Value total, Point &point) {
                                 return body.accumulate(plain[index / slotWidth], total, point);
                               });
        if (!stores.empty())
          thread.store(stores, batch[first]);
      }
      forEachShifted([&](const ShiftedSum &each, size_t sum, size_t top) {
        values[sum] =
            foldShifted(each, batch, sum % slotWidth, values[sum], before[top], values[top]);
      });
    };
    SmallVector<int> roots = body.getTerms(plain);
    llvm::append_range(roots, getNodes(stores));
    totals = traverse(outer, roots, std::move(totals), accumulate);
    finish(plain, SmallVector<Value>(ArrayRef(totals).take_front(numPlain)), outer);
    if (sums.empty())
      return;
    // Each member's sum is relative to its own maximum, and becomes relative to the team's.
    forEachShifted([&](const ShiftedSum &each, size_t sum, size_t top) {
      Value highest = outer.points[sum % slotWidth].values[each.top];
      totals[sum] =
          arith::MulFOp::create(thread.b, totals[sum], getPower(totals[top], highest, totals[sum]));
    });
    finish(sums, SmallVector<Value>(ArrayRef(totals).drop_front(numPlain)), outer);
  }

  void emitStores(Chunk &outer) {
    if (SmallVector<Nest::Store> full = body.getStores(/*perRow=*/false);
        !full.empty() && !mapping.storesInLastPass)
      traverse(outer, getNodes(full), {},
               [&](MutableArrayRef<Chunk> batch, MutableArrayRef<Value>) {
                 for (Chunk &chunk : batch)
                   thread.store(full, chunk);
               });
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
  int64_t slots, stride;         // A block's slots, and the distance within a team.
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
