//===- IgnoredValues.h - What values are in the rows of ignored labels ----===//
//
// In an ignored row the label is a known number. That decides comparisons, the
// comparisons decide choices, and a choice of zero stays zero through sums and
// products. So the loss of that row and its gradient are proved to be zero,
// however the loss is written:
//
//   label != -100                     false
//   counts ? -logp : 0                zero
//   g - exp(logp) * sum(g)            zero, where g is
//
// A zero times an infinity is not zero. So only backward, where zeros are
// gradients, carries them through products, and a mask that is cast to a float
// proves nothing.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_SKIPROWS_IGNOREDVALUES_H
#define LOWTIDE_TRANSFORMS_REWRITE_SKIPROWS_IGNOREDVALUES_H

#include "../Streaming/Cut.h"

namespace lowtide::tide {

/// The loop of `op` over the rows of `storage`, which has `rows` of them, each in one piece.
std::optional<Cut> findRowCut(GraphOp graph, mlir::Operation *op, mlir::Value storage,
                              const Size &rows);

/// Follows one value of the labels through a graph.
class IgnoredValues {
public:
  /// `labels` is a storage with one element for each row.
  IgnoredValues(GraphOp graph, mlir::Value labels, mlir::TypedAttr ignored);

  /// For each write of a row cut, whether an ignored row stores only zeros, or adds only zeros to a
  /// sum over the rows.
  llvm::SmallVector<bool> findZeros(const Cut &cut) const;

private:
  /// What each write stores or adds in an ignored row. Null where that is not known.
  llvm::SmallVector<mlir::TypedAttr> evaluate(const Cut &cut) const;
  mlir::TypedAttr lookUp(const Access &read) const;
  void noteConstants(mlir::Operation *op);

  llvm::DenseMap<mlir::Value, mlir::TypedAttr> known;     ///< In the ignored rows.
  llvm::DenseMap<mlir::Value, mlir::TypedAttr> constants; ///< In every element.
  llvm::DenseSet<mlir::Operation *> backward;
};

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_SKIPROWS_IGNOREDVALUES_H
