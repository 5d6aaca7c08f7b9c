//===- Attention.h - fp32 fused attention with AVX-512 --------------------===//
//
// PyTorch's fused attention multiplies its blocks with MKL. This is the same
// algorithm over `Product`, for the processors on which that is faster.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_ATTENTION_H
#define LOWTIDE_RUNTIME_ATTENTION_H

#include "lowtide/Runtime/Product.h"

namespace lowtide::runtime {

/// One head of `softmax(scale * query * key' + mask) * value`. Every row must be contiguous, and
/// the processor must have AVX-512. A query that sees no key gives zeros.
struct Attention {
  int64_t queries = 0, keys = 0, width = 0;
  float scale = 1;
  bool isCausal = false; ///< Whether a query sees only the keys up to its own position.
  Matrices<const float> query, key, value, mask; ///< The mask may be absent.
  /// Forward writes those that are present, and backward reads both. `logSums` is one column.
  Matrices<float> output, logSums;

  /// The gradients of `query`, `key` and `value`. Any may be absent.
  struct Gradients {
    Matrices<float> query, key, value;
  };

  /// Forward has this many independent tasks.
  int64_t countTasks() const;
  void forward(int64_t task) const;
  /// With `adds`, the gradients of key and value keep what another head has left in them.
  void backward(Matrices<const float> tangent, const Gradients &gradients, bool adds) const;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_ATTENTION_H
