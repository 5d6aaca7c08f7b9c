//===- Matrices.h - The operands of the runtime's own kernels -------------===//

#ifndef LOWTIDE_RUNTIME_MATRICES_H
#define LOWTIDE_RUNTIME_MATRICES_H

#include <cstdint>

namespace lowtide::runtime {

/// A batch of matrices, with strides in elements.
template <typename Element>
struct Matrices {
  Element *data = nullptr;
  int64_t row = 0, column = 1, batch = 0;

  Matrices at(int64_t i, int64_t j, int64_t index = 0) const {
    return {data ? data + i * row + j * column + index * batch : nullptr, row, column, batch};
  }

  Matrices<const Element> read() const { return {data, row, column, batch}; }
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_MATRICES_H
