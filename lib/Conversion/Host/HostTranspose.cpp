//===- HostTranspose.cpp - Pointwise host kernels that transpose ----------===//
//
// Some accesses are contiguous along the last dimension, and some along another.
// The kernel works on squares of 16 or 32. An access of the second kind goes
// through a square on the stack, which is turned in registers, so that memory is
// only ever read and written in whole vectors.
//
//===----------------------------------------------------------------------===//

#include "../BodyEmitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The side of a square, and of a task.
constexpr int64_t kSide = 16, kTaskSide = 256;

bool isTurned(const Linear &at, unsigned dim) {
  return at.coefficients[dim] == 1 && at.coefficients.back() != 0 && at.coefficients.back() != 1;
}

Nest swapWithLast(Nest nest, unsigned dim) {
  auto order = llvm::to_vector(llvm::seq(nest.getRank()));
  std::swap(order[dim], order.back());
  nest.permute(order);
  return nest;
}

/// Emits the loops of a pointwise nest that is contiguous along both `dim` and its last dimension.
class Transposer {
public:
  Transposer(ImplicitLocOpBuilder &builder, const Nest &nest, unsigned dim, int64_t side,
             const KernelArguments &arguments)
      : b(builder), nest(nest), swapped(swapWithLast(nest, dim)), dim(dim),
        last(nest.getRank() - 1), side(side), along(b, nest, arguments, b.getI64Type()),
        loader(b, swapped, arguments, b.getI64Type()),
        storer(b, swapped, arguments, b.getI64Type()) {
    for (auto [index, node] : llvm::enumerate(nest.nodes)) {
      if (node.kind == Nest::Node::Kind::Load && node.operands.empty() && isTurned(node.at, dim)) {
        loads.push_back(addSquare(static_cast<int>(index)));
        along.readFromScratch(loads.back().node, loads.back().memory, node.type);
      }
    }
    for (auto [store, turned] : llvm::zip_equal(nest.stores, swapped.stores)) {
      (isTurned(store.at, dim) ? turnedStores : plainStores)
          .push_back(isTurned(store.at, dim) ? turned : store);
      if (isTurned(store.at, dim)) {
        stores.push_back(addSquare(store.node));
        storer.readFromScratch(store.node, stores.back().memory, nest.nodes[store.node].type);
      }
    }
  }

  void emit(Value begin, Value end, ArrayRef<int64_t> bounds, LoweredKernel &kernel) {
    // Tasks are counted at the bounds. Those beyond a smaller size are empty.
    auto countTasks = [&](unsigned which) {
      return llvm::divideCeilSigned(nest.extents[which].upperBound(bounds), kTaskSide);
    };
    SmallVector<unsigned> others = llvm::to_vector(llvm::seq(last));
    llvm::erase(others, dim);
    kernel.tasks =
        nest.count(~(DimSet{1} << dim | DimSet{1} << last)) * countTasks(dim) * countTasks(last);
    kernel.taskElements = kTaskSide * kTaskSide;
    repeat(begin, end, 1, [&](Value task) {
      auto take = [&](unsigned which) {
        Value count = along.constant(countTasks(which)), step = along.constant(kTaskSide);
        Value from = arith::MulIOp::create(b, arith::RemUIOp::create(b, task, count), step);
        task = arith::DivUIOp::create(b, task, count);
        return std::pair(from, clamp(which, arith::AddIOp::create(b, from, step)));
      };
      std::pair<Value, Value> columns = take(last), rows = take(dim);
      Point corner(nest.getRank());
      along.unflatten(task, others, corner);
      repeat(rows.first, rows.second, side, [&](Value row) {
        repeat(columns.first, columns.second, side, [&](Value column) {
          corner.indices[dim] = row;
          corner.indices[last] = column;
          emitSquare(corner);
        });
      });
    });
  }

private:
  struct Square {
    int node;
    Value memory;
  };

  Square addSquare(int node) {
    Value bytes = along.constant(side * side * getElementBytes(nest.nodes[node].type));
    return {node, LLVM::AllocaOp::create(b, LLVM::LLVMPointerType::get(b.getContext()),
                                         b.getI8Type(), bytes, 64)};
  }

  Value clamp(unsigned which, Value index) {
    return arith::MinSIOp::create(b, index, along.evaluate(nest.extents[which]));
  }

  void repeat(Value begin, Value end, int64_t step, function_ref<void(Value)> body) {
    along.loop(begin, end, along.constant(step), {}, [&](Value index, ValueRange) {
      body(index);
      return SmallVector<Value>();
    });
  }

  /// Visits the square at `corner` a vector at a time: by rows, or if `isSwapped`, by columns.
  void visit(Point corner, bool isSwapped, function_ref<void(Point &)> body) {
    unsigned outer = isSwapped ? last : dim, inner = isSwapped ? dim : last;
    Value first = corner.indices[outer], step = along.constant(side);
    corner.indices[last] = corner.indices[inner];
    corner.lanes = side;
    if (!nest.extents[inner].divideExactly(side)) {
      Value left =
          arith::SubIOp::create(b, along.evaluate(nest.extents[inner]), corner.indices[last]);
      corner.laneMask = vector::CreateMaskOp::create(
          b, withLanes(b.getI1Type(), side),
          Value(arith::IndexCastOp::create(b, b.getIndexType(), left)));
    }
    repeat(first, clamp(outer, arith::AddIOp::create(b, first, step)), 1, [&](Value index) {
      Point point = corner;
      point.indices[dim] = index;
      point.scratchIndex = arith::MulIOp::create(b, arith::SubIOp::create(b, index, first), step);
      body(point);
    });
  }

  /// Each round interleaves the upper half of the rows with the lower.
  void turn(const Square &square) {
    Type type = withLanes(getMemoryType(nest.nodes[square.node].type), side);
    SmallVector<Value> addresses, rows;
    for (int32_t row = 0; row < side; ++row) {
      addresses.push_back(LLVM::GEPOp::create(b, square.memory.getType(), type, square.memory,
                                              ArrayRef<LLVM::GEPArg>{row}));
      rows.push_back(LLVM::LoadOp::create(b, type, addresses.back(), side));
    }
    for (int64_t rounds = side; rounds > 1; rounds /= 2) {
      SmallVector<Value> mixed;
      for (int64_t row = 0; row < side; ++row) {
        auto lanes = llvm::map_to_vector(llvm::seq(side), [&](int64_t lane) {
          return row % 2 * (side / 2) + lane / 2 + lane % 2 * side;
        });
        mixed.push_back(
            vector::ShuffleOp::create(b, rows[row / 2], rows[row / 2 + side / 2], lanes));
      }
      rows = std::move(mixed);
    }
    for (auto [row, address] : llvm::zip_equal(rows, addresses))
      LLVM::StoreOp::create(b, row, address, side);
  }

  /// All of a square is read before any of it is written, so a result may replace an operand.
  /// The processor's own prefetcher does not follow so many short runs.
  void emitSquare(const Point &corner) {
    auto fill = [&](BodyEmitter &body, ArrayRef<Square> squares, Point &point) {
      for (const Square &square : squares)
        body.storeScratch(square.memory, body.widen(body.emit(square.node, point), side), point);
    };
    visit(corner, /*isSwapped=*/true, [&](Point &point) {
      loader.prefetch(point, last, side);
      fill(loader, loads, point);
    });
    for (const Square &square : loads)
      turn(square);
    visit(corner, /*isSwapped=*/false, [&](Point &point) {
      along.prefetch(point, dim, side);
      fill(along, stores, point);
      along.emitStores(plainStores, point);
    });
    for (const Square &square : stores)
      turn(square);
    visit(corner, /*isSwapped=*/true,
          [&](Point &point) { storer.emitStores(turnedStores, point); });
  }

  ImplicitLocOpBuilder &b;
  const Nest &nest;
  const Nest swapped;
  unsigned dim, last;
  int64_t side;
  BodyEmitter along, loader, storer; // The last two take their vectors along `dim`.
  SmallVector<Square> loads, stores;
  SmallVector<Nest::Store> plainStores, turnedStores;
};

} // namespace

bool tide::tryHostTranspose(ImplicitLocOpBuilder &builder, const Nest &nest,
                            ArrayRef<int64_t> bounds, const KernelArguments &arguments, Value begin,
                            Value end, LoweredKernel &kernel) {
  auto isWide = [&](unsigned dim) { return nest.extents[dim].upperBound(bounds) >= kSide / 2; };
  std::optional<unsigned> found;
  Nest(nest).forEachLinear([&](Linear &at) {
    for (unsigned dim : llvm::seq(nest.getRank() - 1))
      if (isTurned(at, dim) && isWide(dim))
        found = dim;
  });
  if (!found || nest.reduced != 0 || !isWide(nest.getRank() - 1))
    return false;
  // A side of halves must be twice as long to fill a cache line.
  auto isNarrow = [](const Nest::Node &node) {
    return node.kind != Nest::Node::Kind::Load || getElementBytes(node.type) <= 2;
  };
  auto isLong = [&](unsigned dim) { return nest.extents[dim].upperBound(bounds) >= kTaskSide; };
  bool doubles = llvm::all_of(nest.nodes, isNarrow) && isLong(*found) && isLong(nest.getRank() - 1);
  Transposer(builder, nest, *found, doubles ? 2 * kSide : kSide, arguments)
      .emit(begin, end, bounds, kernel);
  return true;
}
