//===- Tide.h - The tide dialect ------------------------------------------===//

#ifndef LOWTIDE_DIALECT_TIDE_H
#define LOWTIDE_DIALECT_TIDE_H

#include "lowtide/Dialect/Layout.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "lowtide/Dialect/TideDialect.h.inc"
#include "lowtide/Dialect/TideEnums.h.inc"
#include "lowtide/Dialect/TideInterfaces.h.inc"
#define GET_ATTRDEF_CLASSES
#include "lowtide/Dialect/TideAttributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "lowtide/Dialect/TideTypes.h.inc"
#define GET_OP_CLASSES
#include "lowtide/Dialect/TideOps.h.inc"

namespace lowtide::tide {

constexpr uint32_t kGraphVersion = 2;

/// The most dimensions that a tensor or a loop nest has.
constexpr unsigned kMaxRank = 32;

/// Marks the op whose zeros stand for a gradient that autograd never computes.
constexpr llvm::StringLiteral kAbsent = "tide.absent";

/// The value that defines the storage which `tensor` views.
mlir::Value getStorage(mlir::Value tensor);

const Layout &getLayout(mlir::Value tensor);

/// The bytes of one element in memory, or 0 if `type` is no element type.
int64_t getElementBytes(mlir::Type type);

/// The bytes of the storage that `tensor` views.
Size getStorageBytes(mlir::Value tensor);

mlir::RankedTensorType getTensorType(const Layout &layout, mlir::Type element);

/// The storages that `op` reads when it runs, each once. A view reads nothing.
llvm::SmallVector<mlir::Value> getStoragesRead(mlir::Operation *op);

/// Whether forward stores into `storage`.
bool isWritten(mlir::Value storage);

/// Whether `storage` is an input that backward cannot read.
bool isForwardOnly(mlir::Value storage);

/// Whether `storage` lies in the host's pinned memory.
bool isOnHost(mlir::Value storage);

/// The reduction that `op` performs as the last op of a `linalg.generic`.
std::optional<Combiner> matchCombiner(mlir::Operation *op);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_TIDE_H
