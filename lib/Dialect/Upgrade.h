//===- Upgrade.h - Read the graph files of earlier releases ---------------===//

#ifndef LOWTIDE_DIALECT_UPGRADE_H
#define LOWTIDE_DIALECT_UPGRADE_H

#include "mlir/IR/Block.h"

namespace lowtide::tide {

/// Rewrites the ops of a graph that has just been parsed, and has not been verified.
mlir::LogicalResult upgradeFromVersion1(mlir::Block &body);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_UPGRADE_H
