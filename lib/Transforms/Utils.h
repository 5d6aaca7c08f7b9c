//===- Utils.h - What several passes share --------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_UTILS_H
#define LOWTIDE_TRANSFORMS_UTILS_H

#include "lowtide/Analysis/Nest.h"

namespace lowtide::tide {

/// Reports an error unless the graph has no buffers, stages or releases yet.
mlir::LogicalResult requireValues(GraphOp graph, llvm::StringRef pass);

/// Reports an error unless all generated work is in kernels.
mlir::LogicalResult requireFused(GraphOp graph, llvm::StringRef pass);

/// Reports an error unless every result has a buffer.
mlir::LogicalResult requireBuffers(GraphOp graph, llvm::StringRef pass);

/// Erases the ops whose results nothing uses and that have no effects. Each
/// view first goes straight to its storage, so no chain of views remains.
void eraseDeadOps(GraphOp graph);

/// Returns `tensor`'s view, but of `storage`.
mlir::Value viewLike(mlir::OpBuilder &builder, mlir::Value tensor, mlir::Value storage);

/// The pairs (store, loaded buffer) that could share memory, best first.
/// `getBytes` gives the size of a buffer.
llvm::SmallVector<std::pair<int, int>> findInPlacePairs(const Nest &nest,
                                                        llvm::function_ref<Size(int)> getBytes);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_UTILS_H
