//===- Embeddings.cpp - The gradient of a narrow embedding on the host ----===//
//
// PyTorch starts a TensorIterator for each token, which takes far longer than the
// sum of a short row. This adds the same rows in the same order, so the bits agree.
//
//===----------------------------------------------------------------------===//

#include "OneDnn.h"
#include "Products.h"

#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

using namespace lowtide::runtime;

/// PyTorch's wider instructions make up for its overhead in longer rows.
constexpr int64_t kWidestRow = 128;

bool lowtide::runtime::tryEmbeddingGradient(const Call &call, torch::jit::Stack &stack,
                                            Host &host) {
  if (call.name != "aten::embedding_dense_backward" || call.writesResults || !maySubstitute())
    return false;
  const at::Tensor &tangent = stack[0].toTensor(), &ids = stack[1].toTensor();
  bool dividesByCounts = stack[4].toBool();
  if (dividesByCounts || !tangent.is_cpu() || !ids.is_cpu() || !tangent.is_contiguous() ||
      tangent.scalar_type() != at::kFloat || ids.scalar_type() != at::kLong)
    return false;
  int64_t words = stack[2].toInt(), padding = stack[3].toInt();
  int64_t width = tangent.size(-1), tokens = ids.numel();
  if (width > kWidestRow || tangent.numel() != tokens * width)
    return false;
  RECORD_FUNCTION(call.name, stack);
  at::Tensor denseIds = ids.contiguous(), table = at::zeros({words, width}, tangent.options());
  const auto *wordOf = denseIds.const_data_ptr<int64_t>();
  const auto *rows = tangent.const_data_ptr<float>();
  auto *sums = table.data_ptr<float>();
  auto addWords = [=](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < tokens; ++token)
      if (int64_t word = wordOf[token]; word >= begin && word < end && word != padding)
        for (int64_t column = 0; column < width; ++column)
          sums[word * width + column] += rows[token * width + column];
  };
  host.parallelFor(words, tangent.numel() >= kLeastShared ? 1 : words, addWords);
  stack = {std::move(table)};
  return true;
}
