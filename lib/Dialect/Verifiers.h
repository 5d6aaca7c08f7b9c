//===- Verifiers.h - Checks that span several ops of a graph --------------===//

#ifndef LOWTIDE_DIALECT_VERIFIERS_H
#define LOWTIDE_DIALECT_VERIFIERS_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// Checks a `linalg.generic`, `tide.pad` or `tide.kernel` whose operands and
/// layouts are known to be sound. Succeeds on any other op.
mlir::LogicalResult verifyLoops(GraphOp graph, mlir::Operation *op);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_VERIFIERS_H
