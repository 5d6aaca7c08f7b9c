//===- Layers.h - Unroll the layers that a graph file repeats -------------===//

#ifndef LOWTIDE_DIALECT_LAYERS_H
#define LOWTIDE_DIALECT_LAYERS_H

#include "mlir/IR/Block.h"

namespace lowtide::tide {

/// Replaces each `tide.layer` in a graph that has just been parsed, and has not been verified.
mlir::LogicalResult unrollLayers(mlir::Block &graph);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_LAYERS_H
