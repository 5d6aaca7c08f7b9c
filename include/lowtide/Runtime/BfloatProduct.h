//===- BfloatProduct.h - bf16 matrix products with AVX2 -------------------===//
//
// On a processor without AVX-512, PyTorch multiplies bf16 in plain loops, at a
// tenth of the speed of fp32 or less. This widens blocks of the operands as it
// packs them, and so reaches that speed.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_BFLOATPRODUCT_H
#define LOWTIDE_RUNTIME_BFLOATPRODUCT_H

#include "lowtide/Runtime/Product.h"

namespace lowtide::runtime {

/// As `Product`, on the bits of bf16 numbers with any strides. Each element is summed in fp32 from
/// first term to last, and rounded once. So it does not depend on the other rows and columns.
struct BfloatProduct {
  int64_t rows = 0, columns = 0, depth = 0, batches = 1;
  Matrices<const uint16_t> left, right, addend;
  Matrices<uint16_t> result;

  bool isSupported() const;
  int64_t countTasks(int64_t threads) const;
  void run(int64_t threads = 1, int64_t begin = 0, int64_t end = INT64_MAX) const;
};

/// Whether PyTorch has no fast product of bf16 on this processor.
inline bool lacksBfloatProducts() { return !hasAvx512(); }

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_BFLOATPRODUCT_H
