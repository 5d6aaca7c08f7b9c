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

#include "Cut.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {

/// The storages that loops should hide.
struct Streamed {
  llvm::DenseSet<mlir::Value> storages;
  /// For those on an axis that runs through a long region, such as its samples, their period.
  llvm::DenseMap<mlir::Value, Size> periods = llvm::DenseMap<mlir::Value, Size>();

  /// Whether `cut` goes along the axes, where it cuts a storage that has one.
  bool suits(const Cut &cut) const;
  /// Lets `copy` be what `original` is.
  void addCopy(mlir::Value original, mlir::Value copy);
  void erase(mlir::Value storage);
};

/// For long regions, those are the intermediates over the limit, and all that share an axis with
/// them, however small.
Streamed findStreamed(GraphOp graph, Limits limits);

/// The limits at which streaming may give another plan: short regions, and then long ones.
llvm::SmallVector<Limits> proposeVariants(GraphOp graph);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LONG_H
