//===- Liveness.h - When each storage and buffer is live ------------------===//
//
// Time is counted in steps: the ops that do something when the graph runs. A
// storage is live from the step that fills it to the last step that reads it
// through any view. A buffer is live while any storage in it is.
//
//     step      0     1     2     3
//     %a        |=====|=====|           read at 2 through a view
//     %b              |=====|=====|
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_ANALYSIS_LIVENESS_H
#define LOWTIDE_ANALYSIS_LIVENESS_H

#include "lowtide/Dialect/Tide.h"

#include "llvm/ADT/MapVector.h"

namespace lowtide::tide {

/// The live range of each storage and buffer of a graph. It is stale once the graph changes.
class Liveness {
public:
  struct Range {
    int first = -1, last = -1; ///< Both steps are included. Inputs start at -1.
    bool isOutput = false, isGradient = false;
    int kept = -1; ///< The last step at which the caller still has a gradient or an output.

    bool escapes() const { return isOutput || isGradient; }
    /// Whether nobody needs its values after `step`.
    bool diesAt(int step) const { return last == step && kept < step; }
  };

  explicit Liveness(mlir::Operation *graph);

  static bool isStep(mlir::Operation *op);
  llvm::ArrayRef<mlir::Operation *> getSteps() const { return steps; }
  int getEndOfForward() const { return endOfForward; }

  /// The range of a buffer, or of the storage that a tensor views.
  const Range &getRange(mlir::Value value) const;
  /// Every storage, in order of definition.
  const llvm::MapVector<mlir::Value, Range> &getStorages() const { return storages; }
  /// Every buffer that holds a storage, in order of first use.
  const llvm::MapVector<mlir::Value, Range> &getBuffers() const { return buffers; }

private:
  llvm::SmallVector<mlir::Operation *> steps;
  llvm::MapVector<mlir::Value, Range> storages, buffers;
  int endOfForward = 0;
};

/// The buffer that holds `storage`, or null if it has none.
mlir::Value getBuffer(mlir::Value storage);

/// What a storage counts for in a plan: its bytes at the bounds, aligned.
int64_t getPlannedBytes(GraphOp graph, mlir::Value storage);

/// The same on the device, where a gradient that is made on the host takes nothing.
int64_t getDeviceBytes(GraphOp graph, mlir::Value storage);

/// Whether `storage` is a gradient that is made on the host.
bool isRemoteGradient(mlir::Value storage);

/// The pinned memory that is set aside for such gradients. They come from a pool of equal blocks.
int64_t getRemoteGradientRoom(GraphOp graph);

/// By step, the bytes that a graph with buffers holds on the device.
std::vector<int64_t> getHeldBytes(GraphOp graph, const Liveness &liveness);

/// The bytes that `op` holds only during its own step.
int64_t getScratchBytes(GraphOp graph, mlir::Operation *op);

} // namespace lowtide::tide

#endif // LOWTIDE_ANALYSIS_LIVENESS_H
