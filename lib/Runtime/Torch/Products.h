//===- Products.h - Library calls that the runtime does faster itself -----===//

#ifndef LOWTIDE_RUNTIME_TORCH_PRODUCTS_H
#define LOWTIDE_RUNTIME_TORCH_PRODUCTS_H

#include "lowtide/Runtime/Executor.h"

#include <ATen/core/stack.h>

namespace lowtide::runtime {

/// Less arithmetic than this is not worth waking another thread for.
constexpr int64_t kLeastShared = 1 << 19;

/// Runs `call` on its arguments `stack` if it is a product that the runtime does faster than
/// BLAS, or one that adds halves to a sum in fp32.
bool tryProduct(const Call &call, const torch::jit::Stack &stack, const Frame &frame, Host &host);

/// The same for fused attention and its backward. Its results then replace the arguments.
bool tryAttention(const Call &call, torch::jit::Stack &stack, const Frame &frame, Host &host);

/// The same for the gradient of a narrow embedding.
bool tryEmbeddingGradient(const Call &call, torch::jit::Stack &stack, Host &host);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_PRODUCTS_H
