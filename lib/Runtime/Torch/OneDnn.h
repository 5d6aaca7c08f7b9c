//===- OneDnn.h - Products through the oneDNN inside PyTorch --------------===//
//
// PyTorch multiplies fp32 with MKL, which uses AVX-512 only on Intel's processors
// and so reaches half of what AMD's can do. Its oneDNN has no such rule.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_ONEDNN_H
#define LOWTIDE_RUNTIME_TORCH_ONEDNN_H

#include "lowtide/Runtime/Attention.h"

#include <ATen/core/Tensor.h>

namespace lowtide::runtime {

/// Whether the runtime may run another kernel than the operator's own.
bool maySubstitute();
/// Whether it may, and oneDNN is faster than MKL here.
bool prefersOneDnn();
/// Overrides the choice by processor, so that one machine can test both. Returns the last choice.
bool chooseOneDnn(bool wanted);

/// Of a product. `Others` stands for its columns, or for several axes.
enum class Axis : uint8_t { None, Stack, Rows, Depth, Others };

/// `result = left * right`, or `+=`, for matrices or stacks of them in fp32 on the host. It uses
/// oneDNN where that pays. The lengths along `varying` change from call to call.
void multiply(const at::Tensor &left, const at::Tensor &right, const at::Tensor &result, bool adds,
              Axis varying);

template <typename Element>
void multiplyBlocks(const BlockProduct &product);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_ONEDNN_H
