//===- Rows.h - One loop over the rows of a large product -----------------===//
//
// A product's result is a matrix, and can be cut only along its rows as a whole.
// The ops after it often see those rows as samples and positions, and read
// something that depends on just one of the two, or on a slice of them:
//
//   logits  [4 * 512, V]       the product
//   kept    [4, 511, V]        logits[:, :-1]
//   scaled  [4, 511, V]        kept * weights[:, None, None]
//
// Such ops could share a loop only by whole samples. Two rewrites let them share
// one by rows. `joinRows` gives each op a single loop over its rows, by copying
// small operands to one value for each row. `widenRows` then runs the ops behind
// a slice on all the rows, and drops the extra ones from their small results.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_STREAMING_ROWS_H
#define LOWTIDE_TRANSFORMS_STREAMING_ROWS_H

#include "../../Utils.h"

namespace lowtide::tide {

/// A copy for each row is made only if it is this many times smaller than the product's matrix.
/// And a slice is widened only if it holds at least one in this many of the rows.
constexpr int64_t kSmallerBy = 8;

/// Some of the rows of a matrix, as a box within samples, positions and the like.
struct Window {
  Size total;  ///< The rows of the matrix.
  Layout rows; ///< Counted in rows. It has no dimension of one, and none that could be joined.
  Sizes outer; ///< The sizes of the whole along the dimensions of `rows`.
  Sizes low;   ///< Where the box starts along each.

  /// Fails unless `rows` are provably such a box.
  static std::optional<Window> get(const Size &total, const Layout &rows);

  Size getCount() const { return product(rows.sizes); }
  bool isWhole() const { return getCount() == total; }
  bool operator==(const Window &) const = default;
};

/// An op that makes each row of its results from the same row of its operands, or from operands
/// that all rows share. A row is a contiguous part of its storage.
struct RowOp {
  Size count;
  std::optional<Nest> nest;        ///< Of generated code. Its first loop is over the rows.
  llvm::SmallVector<int32_t> dims; ///< Of a call: the rows of each operand and result, or -1.
};

/// A dense copy of a window of some storage.
struct RowSlice {
  Window window;
  Nest whole; ///< The same copy, of all the rows.
};

/// A `tide.pad` that adds only rows. Each member has an entry for each dimension of the rows.
struct RowPad {
  Sizes sizes, low, sourceSizes;
};

/// What `joinRows` has found out about the ops around the large products.
struct Rows {
  llvm::DenseMap<mlir::Operation *, RowOp> ops;
  llvm::DenseMap<mlir::Operation *, RowSlice> slices;
  llvm::DenseMap<mlir::Operation *, RowPad> pads;
};

/// Follows the rows of each product that has a matrix of over `limit` elements.
Rows joinRows(GraphOp graph, int64_t limit);

/// Leaves dead ops behind.
void widenRows(GraphOp graph, const Rows &rows, int64_t limit);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_STREAMING_ROWS_H
