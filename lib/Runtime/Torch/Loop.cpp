//===- Loop.cpp - Run a loop's body once for each tile --------------------===//

#include "TorchHost.h"

using namespace lowtide;
using namespace lowtide::runtime;

void runtime::runLoop(const LoadedProgram &program, Frame &frame, uint32_t index,
                      const CallOptions &options) {
  const Loop &loop = frame.getProgram().loops[index];
  const LoadedProgram &body = *program.bodies[index];
  int64_t units = frame.getBinding()(loop.units);
  std::vector<at::Tensor> wholes;
  for (const Loop::Edge &edge : loop.edges) {
    const at::Tensor &whole = wholes.emplace_back(lend(frame, edge.tensor));
    if (edge.dim >= 0 && (units < 1 ? whole.size(edge.dim) : whole.size(edge.dim) % units) != 0)
      throw Error("a loop's units do not divide the dimension that it cuts");
    if (edge.isResult && edge.dim < 0)
      whole.zero_();
  }

  // Addresses change with every tile, so a recording would never be replayed.
  CallOptions inner = options;
  inner.recorder = nullptr;
  for (int64_t start = 0; start < units; start += loop.tile) {
    int64_t count = std::min(loop.tile, units - start);
    inner.symbols = frame.getBinding().symbols;
    inner.symbols.insert(inner.symbols.end(), {start / loop.tile + 1, count});
    std::vector<at::Tensor> tiles = wholes;
    for (size_t edge = 0; edge < tiles.size(); ++edge) {
      if (int32_t dim = loop.edges[edge].dim; dim >= 0) {
        int64_t step = wholes[edge].size(dim) / units;
        tiles[edge] = wholes[edge].narrow(dim, start * step, count * step);
      }
    }
    runFirstStage(body, std::move(tiles), inner);
  }
}
