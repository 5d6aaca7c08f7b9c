//===- Map.cpp - GPU kernels without a reduction --------------------------===//

#include "Thread.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// Each thread takes one chunk of a few neighbouring rows, and makes once what they have in common.
static void emitByRows(Thread &thread, const Mapping &mapping) {
  const Nest &nest = thread.nest;
  ImplicitLocOpBuilder &b = thread.b;
  SmallVector<int> roots = getNodes(nest.stores);
  DimSet across = DimSet{1} << (nest.getRank() - 1), down = across >> 1, others = down - 1;
  Size height = nest.count(down);
  Value columns = thread.divide(thread.body.evaluate(nest.count(across)), mapping.width);
  Value bands = thread.divide(thread.body.evaluate(height + mapping.unroll - 1), mapping.unroll);
  Value total = b.createOrFold<arith::MulIOp>(b.createOrFold<arith::MulIOp>(columns, bands),
                                              thread.body.evaluate(nest.count(others)));
  thread.strideByGrid(total, mapping.threads, thread.id, [&](Value position) {
    Value column = b.createOrFold<arith::RemUIOp>(position, columns);
    position = b.createOrFold<arith::DivUIOp>(position, columns);
    Value band = others == 0 ? position : b.createOrFold<arith::RemUIOp>(position, bands);
    Chunk common = thread.makeChunk({{Point(nest.getRank())}}, others,
                                    b.createOrFold<arith::DivUIOp>(position, bands), 1);
    common = thread.makeChunk(common, across, column, mapping.width);
    thread.fetch(roots, common, down);
    SmallVector<Chunk> batch;
    for (int64_t turn = 0; turn < mapping.unroll; ++turn) {
      Value row = thread.add(thread.multiply(band, mapping.unroll), turn);
      batch.push_back(thread.makeChunk(common, down, row, 1));
      if (turn > 0 && !height.divideExactly(mapping.unroll))
        batch.back().inRange = thread.isBelow(row, thread.body.evaluate(height));
      thread.fetch(roots, batch.back());
    }
    for (Chunk &chunk : batch)
      thread.store(nest.stores, chunk);
  });
}

/// The points are dealt out in their order, whatever rows they are of.
static void emitFlat(Thread &thread, const Mapping &mapping) {
  const Nest &nest = thread.nest;
  SmallVector<int> roots = getNodes(nest.stores);
  Chunk origin{{Point(nest.getRank())}};
  Size points = nest.count(nest.getAllDims());
  Value total = thread.body.evaluate(points), chunks = thread.divide(total, mapping.width);
  int64_t span = mapping.threads * mapping.unroll;
  bool isWhole = points.divideExactly(span * mapping.width).has_value();
  thread.strideByGrid(chunks, span, thread.id, [&](Value first) {
    SmallVector<Chunk> batch;
    for (int64_t turn = 0; turn < mapping.unroll; ++turn) {
      Value position = thread.add(first, turn * mapping.threads);
      batch.push_back(thread.makeChunk(origin, nest.getAllDims(), position, mapping.width));
      if (turn > 0 && !isWhole)
        batch.back().inRange = thread.isBelow(position, chunks);
      thread.fetch(roots, batch.back());
    }
    for (Chunk &chunk : batch)
      thread.store(nest.stores, chunk);
  });
  if (!points.divideExactly(mapping.width)) {
    Value tail = thread.add(thread.multiply(chunks, mapping.width), thread.id);
    thread.strideByGrid(total, mapping.threads, tail, [&](Value position) {
      Chunk chunk = thread.makeChunk(origin, nest.getAllDims(), position, 1);
      thread.fetch(roots, chunk);
      thread.store(nest.stores, chunk);
    });
  }
}

void tide::emitMap(Thread &thread, const Mapping &mapping, LoweredKernel &kernel) {
  (mapping.unrollsRows ? emitByRows : emitFlat)(thread, mapping);
  kernel.grid = {{thread.nest.count(thread.nest.getAllDims()),
                  mapping.threads * mapping.unroll * mapping.width}};
}
