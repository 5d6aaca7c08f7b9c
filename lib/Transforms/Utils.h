//===- Utils.h - What several passes share --------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_UTILS_H
#define LOWTIDE_TRANSFORMS_UTILS_H

#include "lowtide/Nest/Nest.h"

namespace lowtide::tide {

/// A saved value of fewer elements is not worth the kernels that would narrow it.
constexpr int64_t kLeastNarrowed = 1 << 14;

/// Reports an error unless the graph has no buffers, stages or releases yet.
mlir::LogicalResult requireValues(GraphOp graph, llvm::StringRef pass);

/// Likewise, and unless no kernel gathers yet. So each load of a nest reads where its `at` says.
mlir::LogicalResult requireLinearLoads(GraphOp graph, llvm::StringRef pass);

/// Reports an error unless all generated work is in kernels.
mlir::LogicalResult requireFused(GraphOp graph, llvm::StringRef pass);

/// Reports an error unless every result has a buffer.
mlir::LogicalResult requireBuffers(GraphOp graph, llvm::StringRef pass);

/// Whether `call` does nothing but make its results, so that other ops may take its place.
bool isReplaceable(CallOp call);

/// Erases the ops whose results nothing uses and that have no effects. Each
/// view first goes straight to its storage, so no chain of views remains.
void eraseDeadOps(GraphOp graph);

/// Returns `tensor`'s view, but of `storage`.
mlir::Value viewLike(mlir::OpBuilder &builder, mlir::Value tensor, mlir::Value storage);

/// Whether a kernel can load and store the elements of `tensor`.
bool holdsScalars(mlir::Value tensor);

/// A copy of `call` with other operands, whose results have `layouts`.
CallOp cloneCall(mlir::OpBuilder &builder, CallOp call, mlir::ValueRange inputs,
                 llvm::ArrayRef<Layout> layouts);

/// Returns `storage`, or a view of it if it has another layout.
mlir::Value viewAs(mlir::OpBuilder &builder, mlir::Value storage, const Layout &layout);

/// Makes all readers of the storage `old` read `storage`, which holds the same elements.
void replaceStorage(mlir::OpBuilder &builder, mlir::Value old, mlir::Value storage);

/// A copy of `call` with other operands, in one of its forms.
CallOp cloneInForm(mlir::OpBuilder &builder, CallOp call, mlir::ValueRange inputs, FormAttr form);

/// The elements of `storage` that `from` addresses, in a new storage with the dense layout `to`.
/// They are converted to the float type `element`, unless that is null.
mlir::Value buildCopy(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value storage,
                      const Layout &from, const Layout &to, mlir::Type element = {});

/// The ops that read `storage` or a view of it, each once.
llvm::SmallVector<mlir::Operation *> getReaders(mlir::Value storage);

/// Gives backward's ops their own copies of forward's storages.
class Recomputer {
public:
  /// Says whether an op of the graph as it was, or a copy of that op, reads a copy of a storage.
  using Choice = std::function<bool(mlir::Operation *reader, mlir::Value storage)>;

  explicit Recomputer(Choice isRecomputed) : isRecomputed(std::move(isRecomputed)) {}

  /// Makes `op` read copies, placed just before it, of the recomputed storages.
  void feed(mlir::Operation *op);
  /// Maps each storage that has been copied to its copy.
  const llvm::DenseMap<mlir::Value, mlir::Value> &getCopies() const { return copies; }

private:
  Choice isRecomputed;
  llvm::DenseMap<mlir::Value, mlir::Value> copies;
};

/// Whether the results of `nest` depend on the order in which it takes a sum.
bool sumsFloats(const Nest &nest);

/// The pairs (store, loaded buffer) that could share memory, best first.
/// `getBytes` gives the size of a buffer.
llvm::SmallVector<std::pair<int, int>> findInPlacePairs(const Nest &nest,
                                                        llvm::function_ref<Size(int)> getBytes);

/// The storage whose memory the result of `op` may take, if that is an `in_place` call.
mlir::Value findAddend(mlir::Operation *op);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_UTILS_H
