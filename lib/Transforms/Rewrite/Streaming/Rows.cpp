//===- Rows.cpp - Windows of rows -----------------------------------------===//

#include "Rows.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

std::optional<Window> Window::get(const Size &total, const Layout &rows) {
  Window window{.total = total, .rows = {.offset = rows.offset}};
  Sizes &sizes = window.rows.sizes, &strides = window.rows.strides;
  for (auto [size, stride] : llvm::zip_equal(rows.sizes, rows.strides)) {
    if (size == 1)
      continue;
    if (!sizes.empty() && strides.back() == size * stride) {
      sizes.back() *= size;
      strides.back() = stride;
    } else {
      sizes.push_back(size);
      strides.push_back(stride);
    }
  }
  if (strides.empty() || strides.back() != 1)
    return std::nullopt;
  Size period = total, rest = rows.offset;
  for (auto [dim, size, stride] : llvm::enumerate(sizes, strides)) {
    std::optional<Size> outer = period.divideExactly(stride);
    auto [low, remainder] = rest.divide(stride);
    // The rows lie within the matrix, so only an inner dimension could run over its end.
    if (!outer || (dim > 0 && !(Size(0).isAtMost(low) && (low + size).isAtMost(*outer))))
      return std::nullopt;
    window.outer.push_back(*outer);
    window.low.push_back(low);
    period = stride;
    rest = remainder;
  }
  return window;
}
