//===- Layout.h - Strided layouts and linear indices ----------------------===//

#ifndef LOWTIDE_DIALECT_LAYOUT_H
#define LOWTIDE_DIALECT_LAYOUT_H

#include "lowtide/Support/Size.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/SmallVector.h"

namespace lowtide {

using Sizes = llvm::SmallVector<Size, 4>;

Size product(llvm::ArrayRef<Size> sizes);

/// `offset + sum(coefficients[d] * i[d])` at the point `i` of a loop nest.
struct Linear {
  Sizes coefficients;
  Size offset;

  bool operator==(const Linear &) const = default;
};

/// Where the elements of a tensor lie in its storage, counted in elements.
struct Layout {
  Sizes sizes, strides;
  Size offset;

  static Layout contiguous(llvm::ArrayRef<Size> sizes);

  bool isEmpty() const { return product(sizes) == 0; }
  /// How many elements the storage must have.
  Size getSpan() const;
  /// If each element of the storage appears exactly once, the dimensions larger
  /// than one from innermost to outermost.
  std::optional<llvm::SmallVector<unsigned>> getDenseOrder() const;

  bool operator==(const Layout &) const = default;
};

// NOLINTBEGIN(readability-identifier-naming): LLVM finds these by name.
llvm::hash_code hash_value(const Size &size);
llvm::hash_code hash_value(const Sizes &sizes);
llvm::hash_code hash_value(const Linear &linear);
llvm::hash_code hash_value(const Layout &layout);
// NOLINTEND(readability-identifier-naming)

} // namespace lowtide

#endif // LOWTIDE_DIALECT_LAYOUT_H
