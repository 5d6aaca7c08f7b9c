//===- Large.h - The storages that are worth streaming --------------------===//
//
// Sizes are counted in elements, so that a mask, a half and its fp32 copy are
// large or small together.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LARGE_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LARGE_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// The category of the remarks of all the streaming passes.
constexpr llvm::StringLiteral kStreaming = "tide-stream";

/// Reports an error unless `pass` can run on `graph` with `limit`.
mlir::LogicalResult requireLimit(GraphOp graph, llvm::StringRef pass, int64_t limit);

/// The elements of an unfolded copy that are made at a time.
constexpr int64_t kUnfoldedTile = 1 << 22;

/// Making a value again is worth it if it is this many times larger than what it is made from.
constexpr int64_t kLeastGrowth = 4;

/// Whether `op` is a matrix product, a convolution or attention.
bool isProduct(mlir::Operation *op);

int64_t countElements(GraphOp graph, mlir::Value storage);

/// Whether `storage` would exist even after fusion, because a call touches it.
bool meetsCall(mlir::Value storage);

/// The intermediates of more than `limit` elements, less the waists of the
/// graph. Regions end at those, so that each takes in one block and not all.
llvm::DenseSet<mlir::Value> findLarge(GraphOp graph, int64_t limit);

/// The large copies that repeat each element many times for a call, as the
/// patches of a convolution do, and the values that exist only to feed them.
llvm::DenseSet<mlir::Value> findUnfolded(GraphOp graph);

/// The fp32 storages of more than `limit` elements that exist only between a half and a convolution
/// or attention, as its operands or its results.
llvm::DenseSet<mlir::Value> findWidened(GraphOp graph, int64_t limit);

/// Keeps the storages that still exist. Call it before any op is made, which may reuse an address.
void dropErased(GraphOp graph, llvm::DenseSet<mlir::Value> &storages);

/// The limits at which streaming may give another plan, largest first.
llvm::SmallVector<int64_t> proposeLimits(GraphOp graph);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LARGE_H
