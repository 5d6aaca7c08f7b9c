//===- Thread.h - What one GPU thread can do ------------------------------===//
//
// A thread computes each point with scalars, and moves whole chunks of points
// to and from memory. The families of kernels build their loops from this.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_CONVERSION_GPU_THREAD_H
#define LOWTIDE_CONVERSION_GPU_THREAD_H

#include "../BodyEmitter.h"
#include "Mapping.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace lowtide::tide {

/// Points that are neighbours along the last dimension.
struct Chunk {
  llvm::SmallVector<Point, 1> points;
  /// Null if the chunk is always in range. One that is not is still computed,
  /// from zeros, but touches no memory.
  mlir::Value inRange;
  /// Another dimension that they lie along. Such a chunk only does plain loads and stores.
  std::optional<unsigned> turned;
};

/// Emits code from one thread's point of view: its chunks, its shuffles and its shared memory.
class Thread {
public:
  Thread(mlir::ImplicitLocOpBuilder &builder, mlir::gpu::GPUFuncOp function, const Nest &nest,
         KernelArguments arguments, mlir::Type indexType);

  /// Copies of `outer`'s points, or of its only point, at `position` among the
  /// chunks of `width` points that the dimensions `dims` hold.
  Chunk makeChunk(const Chunk &outer, DimSet dims, mlir::Value position, int64_t width);
  /// Loads and draws what `roots` need, except what varies along `skipped`.
  void fetch(llvm::ArrayRef<int> roots, Chunk &chunk, DimSet skipped = 0);
  void store(llvm::ArrayRef<Nest::Store> stores, Chunk &chunk);

  /// `value` of the lane whose number differs from this one's by the bit
  /// `distance`. The lanes in the mask `members` must all take part.
  mlir::Value shuffle(mlir::Value value, int64_t distance, mlir::Value members);
  void barrier();
  mlir::Value allocateShared(mlir::Type type, int64_t count);
  mlir::Value readShared(mlir::Value memory, mlir::Value index);
  void writeShared(mlir::Value memory, mlir::Value index, mlir::Value value);

  /// Runs `emit` if `condition` is null or true. Otherwise its results are zero.
  llvm::SmallVector<mlir::Value> guard(mlir::Value condition,
                                       llvm::function_ref<llvm::SmallVector<mlir::Value>()> emit);
  /// Runs `emit` for this block's share of [0, `count`), in steps of `size`.
  void strideByGrid(mlir::Value count, int64_t size, mlir::Value offset,
                    llvm::function_ref<void(mlir::Value)> emit);

  // Arithmetic on indices, which are never negative.
  mlir::Value add(mlir::Value a, mlir::Value b);
  mlir::Value add(mlir::Value a, int64_t b) { return add(a, body.constant(b)); }
  mlir::Value multiply(mlir::Value a, int64_t b);
  mlir::Value divide(mlir::Value a, int64_t b);
  mlir::Value remainder(mlir::Value a, int64_t b);
  mlir::Value isBelow(mlir::Value a, mlir::Value b);
  /// Either may be null, for true.
  mlir::Value both(mlir::Value a, mlir::Value b);

  mlir::ImplicitLocOpBuilder &b;
  const Nest &nest;
  BodyEmitter body;
  mlir::Value id; ///< The number of this thread within its block.

private:
  template <typename Op>
  mlir::Value read();
  llvm::SmallVector<mlir::Value> loadPieces(const Nest::Node &node, const Chunk &chunk);
  llvm::SmallVector<mlir::Value> unpack(mlir::ValueRange pieces);
  /// Gives each point its element of the `pieces` that node `index` has loaded.
  void distribute(int index, mlir::ValueRange pieces, Chunk &chunk);
  void loadMasked(int index, Chunk &chunk);
  void draw(int index, Chunk &chunk);

  mlir::gpu::GPUFuncOp function;
};

/// Each emits the body of a kernel, and sets its grid.
void emitMap(Thread &thread, const Mapping &mapping, LoweredKernel &kernel);
void emitReduction(Thread &thread, const Mapping &mapping, llvm::ArrayRef<int64_t> bounds,
                   LoweredKernel &kernel);
void emitTranspose(Thread &thread, const Mapping &mapping, LoweredKernel &kernel);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_GPU_THREAD_H
