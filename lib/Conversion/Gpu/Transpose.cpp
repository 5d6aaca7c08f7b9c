//===- Transpose.cpp - GPU maps that turn tiles in shared memory ----------===//
//
// A block takes a square tile of the last dimension and one other. It computes
// with its warps along the last. For the accesses that are contiguous along the
// other it turns its warps that way, and passes the values through shared
// memory, whose rows are padded by one so that a column spreads over the banks.
//
//===----------------------------------------------------------------------===//

#include "Thread.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// One of this thread's chunks in a tile, and its points' places in shared memory.
struct Cell {
  Chunk chunk;
  SmallVector<Value> places;
};

/// Emits the body of a kernel of the family Transpose.
class TransposeEmitter {
public:
  TransposeEmitter(Thread &thread, const Mapping &mapping)
      : thread(thread), body(thread.body), nest(thread.nest), mapping(mapping), tile(mapping.tile),
        sides{mapping.across, nest.getRank() - 1},
        others(nest.getAllDims() & ~(DimSet{1} << sides[0] | DimSet{1} << sides[1])) {}

  void emit(LoweredKernel &kernel) {
    auto tilesAlong = [&](unsigned dim) {
      return thread.divide(thread.add(body.evaluate(nest.extents[dim]), tile - 1), tile);
    };
    std::array<Value, 2> tiles = {tilesAlong(sides[0]), tilesAlong(sides[1])};
    Value count = body.evaluate(nest.count(others));
    for (Value side : tiles)
      count = thread.b.createOrFold<arith::MulIOp>(count, side);
    thread.strideByGrid(count, 1, body.constant(0), [&](Value position) {
      std::array<Value, 2> corner;
      for (int side : {1, 0}) {
        corner[side] =
            thread.multiply(thread.b.createOrFold<arith::RemUIOp>(position, tiles[side]), tile);
        position = thread.b.createOrFold<arith::DivUIOp>(position, tiles[side]);
      }
      Chunk outer = thread.makeChunk({{Point(nest.getRank())}}, others, position, 1);
      emitTile(makeCells(outer, corner, /*along=*/1), makeCells(outer, corner, /*along=*/0));
    });
    kernel.grid = {
        {nest.count(others), 1}, {nest.extents[sides[0]], tile}, {nest.extents[sides[1]], tile}};
  }

private:
  SmallVector<Cell> makeCells(const Chunk &outer, std::array<Value, 2> corner, int along) {
    SmallVector<Cell> cells;
    int64_t abreast = tile / mapping.width;
    for (int64_t line = 0; line < tile; line += mapping.threads / abreast) {
      std::array<Value, 2> within;
      within[along] = thread.multiply(thread.remainder(thread.id, abreast), mapping.width);
      within[1 - along] = thread.add(thread.divide(thread.id, abreast), line);
      Cell cell{outer};
      Point first = outer.points[0];
      for (auto [dim, start, step] : llvm::zip_equal(sides, corner, within)) {
        Value index = first.indices[dim] = thread.add(start, step);
        if (!nest.extents[dim].divideExactly(tile))
          cell.chunk.inRange = thread.both(cell.chunk.inRange,
                                           thread.isBelow(index, body.evaluate(nest.extents[dim])));
      }
      cell.chunk.turned = sides[along];
      cell.chunk.points.assign(mapping.width, first);
      Value place = thread.add(thread.multiply(within[0], tile + 1), within[1]);
      for (int64_t lane = 0; lane < mapping.width; ++lane) {
        cell.chunk.points[lane].indices[sides[along]] =
            thread.add(first.indices[sides[along]], lane);
        cell.places.push_back(thread.add(place, along == 0 ? lane * (tile + 1) : lane));
      }
      cells.push_back(std::move(cell));
    }
    return cells;
  }

  /// Gives the cells `to` the values that `nodes` have in the cells `from`.
  void turn(ArrayRef<int> nodes, MutableArrayRef<Cell> from, MutableArrayRef<Cell> to) {
    if (nodes.empty())
      return;
    SmallVector<Value> memories;
    for (int node : nodes) {
      memories.push_back(
          thread.allocateShared(getMemoryType(nest.nodes[node].type), tile * (tile + 1)));
      for (Cell &cell : from)
        for (auto [point, place] : llvm::zip_equal(cell.chunk.points, cell.places))
          thread.writeShared(memories.back(), place, body.toMemory(body.emit(node, point)));
    }
    thread.barrier();
    for (auto [node, memory] : llvm::zip_equal(nodes, memories))
      for (Cell &cell : to)
        for (auto [point, place] : llvm::zip_equal(cell.chunk.points, cell.places))
          point.values[node] =
              body.fromMemory(thread.readShared(memory, place), nest.nodes[node].type);
  }

  void emitTile(SmallVector<Cell> straight, SmallVector<Cell> turned) {
    SmallVector<Nest::Store> direct, staged;
    for (auto [index, store] : llvm::enumerate(nest.stores))
      (llvm::is_contained(mapping.stagedStores, index) ? staged : direct).push_back(store);
    for (Cell &cell : turned)
      thread.fetch(mapping.stagedLoads, cell.chunk);
    turn(mapping.stagedLoads, turned, straight);
    for (Cell &cell : straight)
      thread.fetch(getNodes(nest.stores), cell.chunk);
    for (Cell &cell : straight)
      thread.store(direct, cell.chunk);
    turn(getNodes(staged), straight, turned);
    for (Cell &cell : turned)
      thread.store(staged, cell.chunk);
    // The next tile writes this memory again. A second turn's barrier would hold it back.
    if (mapping.stagedLoads.empty() || staged.empty())
      thread.barrier();
  }

  Thread &thread;
  BodyEmitter &body;
  const Nest &nest;
  const Mapping &mapping;
  int64_t tile;
  std::array<unsigned, 2> sides;
  DimSet others;
};

} // namespace

void tide::emitTranspose(Thread &thread, const Mapping &mapping, LoweredKernel &kernel) {
  TransposeEmitter(thread, mapping).emit(kernel);
}
