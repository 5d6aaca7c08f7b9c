//===- DataSizes.h - Sizes that depend on data ----------------------------===//
//
// Most symbols are known when a program starts. One that a call defines, such
// as the number of rows that `nonzero` finds, is known only after that call. An
// op may use such a symbol without reading the call's result, as `zeros(n)`
// does. So a pass that moves ops past calls asks here what else they wait for.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_DIALECT_DATASIZES_H
#define LOWTIDE_DIALECT_DATASIZES_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// The sizes in the attributes of `op`, which must be of this dialect to have any.
llvm::SmallVector<const Size *, 16> getSizes(mlir::Operation *op);

/// The dimension of its first result from which `call` sets the symbol that it defines.
std::optional<unsigned> findDefiningDim(CallOp call);

bool definesSize(mlir::Operation *op);

/// The calls of one graph that define symbols.
class DataSizes {
public:
  explicit DataSizes(GraphOp graph);

  bool empty() const { return definitions.empty(); }
  bool dependsOnData(const Size &size) const;
  /// The other calls whose symbols `op` uses: in itself, its body or the layouts of its operands.
  llvm::SmallVector<CallOp> findAwaited(mlir::Operation *op) const;

private:
  llvm::DenseMap<uint32_t, CallOp> definitions;
};

/// Checks that one call defines each such symbol, and that no op uses it earlier.
mlir::LogicalResult verifyDataSizes(GraphOp graph);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_DATASIZES_H
