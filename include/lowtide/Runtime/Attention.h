//===- Attention.h - Fused attention over oneDNN's block products ---------===//
//
// PyTorch's fused attention multiplies its blocks with MKL, which uses AVX-512
// only on Intel's processors. This is the same algorithm over another product,
// for the processors on which that is faster.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_ATTENTION_H
#define LOWTIDE_RUNTIME_ATTENTION_H

#include "lowtide/Runtime/Matrices.h"

namespace lowtide::runtime {

/// `result = left * right`, or `+=`, on one thread. The operands are matrices of 32-bit words. A
/// word is one fp32 number, or two bf16 numbers that are neighbours along the depth.
struct BlockProduct {
  int64_t rows, columns, depth;
  Matrices<float> left, right, result;
  bool adds;
};

/// `softmax(scale * query * key' + mask) * value`, for the heads that share one key and value. An
/// element is a `float`, or the bits of a bf16. Every row must be contiguous. A query that sees no
/// key gives zeros.
template <typename Element>
struct Attention {
  void (*multiply)(const BlockProduct &) = nullptr;
  int64_t heads = 1, queries = 0, keys = 0, width = 0;
  float scale = 1;
  bool isCausal = false;  ///< Whether a query sees only the keys up to its own position.
  int64_t firstQuery = 0; ///< The position of the first one, if they are a piece of all.
  Matrices<const Element> query, key, value, mask; ///< The mask may be absent.
  /// Forward writes those that are present, and backward reads both. `logSums` is one column.
  Matrices<Element> output;
  Matrices<float> logSums;

  /// The gradients of `query`, `key` and `value`. Any may be absent.
  struct Gradients {
    Matrices<Element> query, key, value;
  };

  /// Forward has this many independent tasks.
  int64_t countTasks() const;
  void forward(int64_t task) const;
  void backward(Matrices<const Element> tangent, const Gradients &gradients) const;
};

/// Whether this processor has the instructions for `Attention`.
bool canAttend();

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_ATTENTION_H
