//===- Products.cpp - Library calls that the runtime does faster itself ---===//

#include "Products.h"
#include "Tensors.h"
#include "lowtide/Runtime/Attention.h"
#include "lowtide/Runtime/BfloatProduct.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/env.h>
#include <torch/csrc/stable/c/shim.h>

using namespace lowtide::runtime;

/// Less arithmetic than this is not worth waking another thread for.
static constexpr int64_t kLeastShared = 1 << 19;

/// `tensor` as matrices. Missing dimensions, and those of size one, are broadcast.
template <typename Element>
static Matrices<Element> asMatrices(const at::Tensor &tensor) {
  auto stride = [&](int64_t dim) {
    return -dim <= tensor.dim() && tensor.size(dim) != 1 ? tensor.stride(dim) : 0;
  };
  return {static_cast<Element *>(tensor.data_ptr()), stride(-2), stride(-1), stride(-3)};
}

static bool allowsOwnProducts() {
  static const bool allows = c10::utils::get_env("LOWTIDE_OWN_PRODUCTS") != "0";
  return allows;
}

static std::atomic<bool> &usesOwnProducts() {
  static std::atomic<bool> choice = allowsOwnProducts() && outrunsBlas();
  return choice;
}

bool lowtide::runtime::chooseOwnProducts(bool own) {
  return usesOwnProducts().exchange(own && hasAvx512());
}

/// A dispatch mode, such as a FLOP counter, expects to see the operator.
static bool maySubstitute() { return usesOwnProducts() && !c10::impl::dispatch_mode_enabled(); }

template <at::ScalarType Type>
static bool isOneOrOf(const c10::IValue &value) {
  if (!value.isTensor())
    return value.isScalar() && value.toScalar().equal(1);
  const at::Tensor &tensor = value.toTensor();
  return tensor.is_cpu() && tensor.scalar_type() == Type;
}

static bool isPlain(const c10::IValue &value) { return isOneOrOf<at::kFloat>(value); }

/// Fills in `Kind` from operands whose shapes agree, and runs it on PyTorch's threads.
template <typename Kind, typename Element>
static bool tryRunning(const Call &call, const torch::jit::Stack &stack, bool adds, Host &host) {
  const at::Tensor &left = stack[adds ? 1 : 0].toTensor(), &right = stack[adds ? 2 : 1].toTensor();
  const at::Tensor &result = stack.back().toTensor();
  Kind product{result.size(-2),
               result.size(-1),
               left.size(-1),
               result.dim() == 3 ? result.size(0) : 1,
               asMatrices<const Element>(left),
               asMatrices<const Element>(right),
               adds ? asMatrices<const Element>(stack[0].toTensor()) : Matrices<const Element>(),
               asMatrices<Element>(result)};
  if (!product.isSupported())
    return false;
  RECORD_FUNCTION(call.name, stack);
  uint32_t threads = 1;
  if (result.numel() * product.depth >= kLeastShared)
    torch_get_num_threads(&threads);
  int64_t tasks = product.countTasks(threads);
  host.parallelFor(tasks, threads > 1 ? 1 : tasks,
                   [&](int64_t begin, int64_t end) { product.run(threads, begin, end); });
  return true;
}

/// Adds a product of halves to the fp32 `sum`. cuBLAS does that in one pass, without rounding.
static void addWidened(at::Tensor sum, const at::Tensor &left, const at::Tensor &right) {
  if (!sum.is_cuda()) // PyTorch has no such product for the tensors of an emulated GPU.
    sum.add_(left.to(at::kFloat).matmul(right.to(at::kFloat)));
  else if (left.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS())
    sum.add_(left.matmul(right)); // PyTorch refuses to widen under this setting.
  else if (sum.dim() == 2)
    at::addmm_out(sum, sum, left, right, at::kFloat);
  else
    at::baddbmm_out(sum, sum, left, right, at::kFloat);
}

static bool tryWidenedProduct(const torch::jit::Stack &stack) {
  const at::Tensor &sum = stack[0].toTensor(), &left = stack[1].toTensor();
  const at::Tensor &result = stack.back().toTensor();
  if (result.scalar_type() != at::kFloat || !at::isReducedFloatingType(left.scalar_type()))
    return false;
  if (result.const_data_ptr() != sum.const_data_ptr())
    result.copy_(sum);
  addWidened(result, left, stack[2].toTensor());
  return true;
}

bool lowtide::runtime::tryProduct(const Call &call, const torch::jit::Stack &stack, Host &host) {
  bool adds = call.name == "aten::addmm" || call.name == "aten::baddbmm";
  bool isBatched = call.name == "aten::bmm" || call.name == "aten::baddbmm";
  if (!(adds || isBatched || call.name == "aten::mm") || call.overload != "out" ||
      !call.writesResults)
    return false;
  if (adds && tryWidenedProduct(stack))
    return true;
  bool isBfloat = allowsOwnProducts() && lacksBfloatProducts() &&
                  !c10::impl::dispatch_mode_enabled() &&
                  std::ranges::all_of(stack, isOneOrOf<at::kBFloat16>);
  if (!isBfloat && !(maySubstitute() && std::ranges::all_of(stack, isPlain)))
    return false;
  const at::Tensor &left = stack[adds ? 1 : 0].toTensor(), &right = stack[adds ? 2 : 1].toTensor();
  const at::Tensor &result = stack.back().toTensor();
  int64_t rank = isBatched ? 3 : 2;
  if (left.dim() != rank || right.dim() != rank || result.dim() != rank ||
      left.size(-1) != right.size(-2) || left.size(-2) != result.size(-2) ||
      right.size(-1) != result.size(-1) || left.size(0) != result.size(0) ||
      (isBatched && right.size(0) != result.size(0)) ||
      (adds && !at::is_expandable_to(stack[0].toTensor().sizes(), result.sizes())))
    return false;
  return isBfloat ? tryRunning<BfloatProduct, uint16_t>(call, stack, adds, host)
                  : tryRunning<Product, float>(call, stack, adds, host);
}

/// One head of a tensor of batch, heads, positions and perhaps features.
template <typename Element>
static Matrices<Element> getHead(const at::Tensor &tensor, int64_t sample, int64_t head) {
  if (!tensor.defined())
    return {};
  int64_t offset = sample * tensor.stride(0) + head * tensor.stride(1);
  return {static_cast<Element *>(tensor.data_ptr()) + offset, tensor.stride(2)};
}

/// Whether `tensor` is absent, or is fp32 with `sizes` and its features side by side.
static bool hasRows(const at::Tensor &tensor, at::IntArrayRef sizes) {
  return !tensor.defined() || (isPlain(tensor) && tensor.sizes() == sizes &&
                               (tensor.dim() == 3 || tensor.stride(3) == 1));
}

bool lowtide::runtime::tryAttention(const Call &call, torch::jit::Stack &stack, const Frame &frame,
                                    Host &host) {
  bool isBackward = call.name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward";
  if (!(isBackward || call.name == "aten::_scaled_dot_product_flash_attention_for_cpu") ||
      !maySubstitute())
    return false;
  // Backward takes the tangent ahead of query, key and value, and forward's results after them.
  std::span operands = std::span(stack).subspan(isBackward ? 1 : 0);
  std::span settings = std::span(stack).last(4); // Dropout, causality, the mask and the scale.
  at::Tensor query = operands[0].toTensor(), key = operands[1].toTensor();
  at::Tensor value = operands[2].toTensor(), mask;
  if (settings[0].toDouble() != 0 || !isPlain(query) || query.dim() != 4 || key.dim() != 4 ||
      query.numel() == 0 || key.numel() == 0 || query.size(1) % key.size(1) != 0)
    return false;
  int64_t batch = query.size(0), heads = query.size(1), group = heads / key.size(1);
  int64_t queries = query.size(2), keys = key.size(2), width = query.size(3);
  std::array scoreSizes{batch, heads, queries, keys}, keySizes{batch, heads / group, keys, width};
  if (!settings[2].isNone()) {
    if (!at::is_expandable_to(settings[2].toTensor().sizes(), scoreSizes))
      return false;
    mask = settings[2].toTensor().expand(scoreSizes);
  }

  std::array<at::Tensor, 3> results;
  for (size_t position = 0; position < std::min(call.results.size(), results.size()); ++position)
    if (int32_t tensor = call.results[position]; tensor >= 0)
      results[position] =
          allocateLike(frame.getProgram().tensors[tensor], frame.getBinding(), at::kCPU);
  at::Tensor output = isBackward ? operands[3].toTensor() : results[0];
  at::Tensor logSums = isBackward ? operands[4].toTensor() : results[1];
  auto areLike = [](at::IntArrayRef sizes, std::initializer_list<at::Tensor> tensors) {
    return std::ranges::all_of(tensors, [&](const at::Tensor &t) { return hasRows(t, sizes); });
  };
  if (!areLike(query.sizes(), {query, output, results[0], stack[0].toTensor()}) ||
      !areLike(keySizes, {key, value, results[2], isBackward ? results[1] : key}) ||
      !hasRows(logSums, {batch, heads, queries}) || !hasRows(mask, scoreSizes))
    return false;

  auto scale = static_cast<float>(settings[3].toOptional<double>().value_or(1 / std::sqrt(width)));
  auto describe = [&](int64_t sample, int64_t head) {
    return Attention{queries,
                     keys,
                     width,
                     scale,
                     settings[1].toBool(),
                     getHead<const float>(query, sample, head),
                     getHead<const float>(key, sample, head / group),
                     getHead<const float>(value, sample, head / group),
                     getHead<const float>(mask, sample, head),
                     getHead<float>(output, sample, head),
                     getHead<float>(logSums, sample, head)};
  };
  int64_t each = describe(0, 0).countTasks();
  auto forward = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      describe(task / each / heads, task / each % heads).forward(task % each);
  };
  // Heads that share their keys add to one gradient, so they are one task.
  auto backward = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin * group; index < end * group; ++index) {
      int64_t sample = index / heads, head = index % heads;
      Attention::Gradients gradients{getHead<float>(results[0], sample, head),
                                     getHead<float>(results[1], sample, head / group),
                                     getHead<float>(results[2], sample, head / group)};
      auto tangent = getHead<const float>(stack[0].toTensor(), sample, head);
      describe(sample, head).backward(tangent, gradients, /*adds=*/head % group != 0);
    }
  };
  RECORD_FUNCTION(call.name, stack);
  int64_t grain = query.numel() * keys >= kLeastShared ? 1 : batch * heads * each;
  if (isBackward)
    host.parallelFor(batch * heads / group, grain, backward);
  else
    host.parallelFor(batch * heads * each, grain, forward);
  stack.assign(results.begin(), results.end());
  return true;
}
