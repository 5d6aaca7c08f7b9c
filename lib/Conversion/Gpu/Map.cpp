//===- Map.cpp - GPU kernels without a reduction --------------------------===//

#include "Thread.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

void tide::emitMap(Thread &thread, const Mapping &mapping, LoweredKernel &kernel) {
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
  kernel.grid = {{points, span * mapping.width}};
}
