//===- Long.h - Regions that go on through the values between blocks ------===//
//
// A short region ends at each waist, so every block keeps its input whole. Where
// those inputs are what fills the memory, as in an encoder over a large batch, a
// long region takes in all the blocks. Backward then makes them all again for each
// tile, and a tile is sized by all that it holds at once.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LONG_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LONG_H

#include "lowtide/Dialect/Tide.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {

/// The storages that loops should hide. For long regions, those are the intermediates over the
/// limit, and all that are cut alike with them, however small.
llvm::DenseSet<mlir::Value> findStreamed(GraphOp graph, Limits limits);

/// The limits at which streaming may give another plan: short regions, and then long ones.
llvm::SmallVector<Limits> proposeVariants(GraphOp graph);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LONG_H
