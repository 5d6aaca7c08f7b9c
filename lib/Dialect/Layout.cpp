//===- Layout.cpp - Strided layouts and linear indices --------------------===//

#include "lowtide/Dialect/Layout.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

using namespace lowtide;

Size lowtide::product(llvm::ArrayRef<Size> sizes) {
  Size total = 1;
  for (const Size &size : sizes)
    total *= size;
  return total;
}

Layout Layout::contiguous(llvm::ArrayRef<Size> sizes) {
  Layout layout{Sizes(sizes), Sizes(sizes.size(), 1), 0};
  for (size_t dim = sizes.size(); dim-- > 1;)
    layout.strides[dim - 1] = layout.strides[dim] * (sizes[dim] == 0 ? 1 : sizes[dim]);
  return layout;
}

Size Layout::getSpan() const {
  if (isEmpty())
    return 0;
  Size span = offset + 1;
  for (auto [size, stride] : llvm::zip_equal(sizes, strides))
    span += (size - 1) * stride;
  return span;
}

std::optional<llvm::SmallVector<unsigned>> Layout::getDenseOrder() const {
  llvm::SmallVector<unsigned> order, left;
  for (unsigned dim : llvm::seq<unsigned>(sizes.size()))
    if (sizes[dim] != 1)
      left.push_back(dim);
  if (isEmpty())
    return left;
  for (Size stride = 1; !left.empty(); stride *= sizes[order.back()]) {
    auto *next = llvm::find_if(left, [&](unsigned dim) { return strides[dim] == stride; });
    if (next == left.end())
      return std::nullopt;
    order.push_back(*next);
    left.erase(next);
  }
  return offset == 0 ? std::optional(order) : std::nullopt;
}

llvm::hash_code lowtide::hash_value(const Size &size) {
  llvm::hash_code hash = llvm::hash_value(size.getConstant());
  for (const Size::Term &term : size.getTerms())
    hash = llvm::hash_combine(hash, term.coefficient, llvm::hash_combine_range(term.symbols));
  return hash;
}

llvm::hash_code lowtide::hash_value(const Sizes &sizes) { return llvm::hash_combine_range(sizes); }

llvm::hash_code lowtide::hash_value(const Linear &linear) {
  return llvm::hash_combine(linear.coefficients, linear.offset);
}

llvm::hash_code lowtide::hash_value(const Layout &layout) {
  return llvm::hash_combine(layout.sizes, layout.strides, layout.offset);
}
