//===- Library.h - The library calls that a pass may make -----------------===//
//
// Passes read rules, and know no operator by name. The few operators that a
// rewrite needs beyond those in its graph are named here, each with its rule.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_DIALECT_LIBRARY_H
#define LOWTIDE_DIALECT_LIBRARY_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// The contiguous product of two matrices, plus a `bias` for each column unless that is null. The
/// rows or the columns of each matrix must be contiguous.
///
/// Only if it `maySplitSums` can it run in tiles of its depth. Each part is then rounded, so in
/// forward the outputs would depend on the plan.
mlir::Value buildProduct(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value left,
                         mlir::Value right, mlir::Value bias, bool maySplitSums);

/// The rows of a contiguous `matrix` that the vector `indices` names.
mlir::Value buildTake(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value matrix,
                      mlir::Value indices);

/// The indices that sort a contiguous vector of i64. Equal `keys` keep their order.
mlir::Value buildOrder(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value keys);

/// Raises an error, when the program runs, if the one element of `holds` is zero.
void buildCheck(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value holds,
                llvm::StringRef message);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_LIBRARY_H
