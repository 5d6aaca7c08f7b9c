//===- BfloatProduct.h - bf16 matrix products in fp32 ---------------------===//
//
// On a processor without bf16 arithmetic, PyTorch multiplies bf16 at a quarter of
// the speed of fp32 with AVX-512, and at a tenth or less without. This widens
// blocks of the operands as it packs them, and so nears that speed.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_BFLOATPRODUCT_H
#define LOWTIDE_RUNTIME_BFLOATPRODUCT_H

#include "lowtide/Runtime/Matrices.h"

namespace lowtide::runtime {

/// `result = addend + left * right`, on the bits of bf16 numbers with any strides. The addend may
/// be absent, or be the result itself. Each element is summed in fp32 from first term to last, and
/// rounded once. So it does not depend on the other rows and columns.
struct BfloatProduct {
  int64_t rows = 0, columns = 0, depth = 0, batches = 1;
  Matrices<const uint16_t> left, right, addend;
  Matrices<uint16_t> result;

  bool isSupported() const;
  int64_t countTasks() const;
  void run(int64_t begin = 0, int64_t end = INT64_MAX) const;
};

/// Whether PyTorch has no fast product of bf16 on this processor.
bool lacksBfloatProducts();

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_BFLOATPRODUCT_H
