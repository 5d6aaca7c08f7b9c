//===- Verifiers.h - Checks that span several ops of a graph --------------===//

#ifndef LOWTIDE_DIALECT_VERIFIERS_H
#define LOWTIDE_DIALECT_VERIFIERS_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// Checks a `linalg.generic`, `tide.pad`, `tide.kernel` or `tide.stream` whose
/// operands and layouts are known to be sound. Succeeds on any other op.
mlir::LogicalResult verifyLoops(GraphOp graph, mlir::Operation *op);

/// The same for how a stream's operands and results fit its graph.
mlir::LogicalResult verifyStream(GraphOp graph, StreamOp stream);

/// The same for what a call says about running in pieces and in place.
mlir::LogicalResult verifyRule(CallOp call);

/// Checks one of the arguments that `call` or a stand-in for it takes, or a list of them.
mlir::LogicalResult verifyArgument(CallOp call, mlir::Attribute argument);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_VERIFIERS_H
