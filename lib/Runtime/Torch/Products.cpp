//===- Products.cpp - Library calls that the runtime does faster itself ---===//

#include "Products.h"
#include "lowtide/Runtime/Product.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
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

static bool isPlain(const c10::IValue &value) {
  if (!value.isTensor())
    return value.isScalar() && value.toScalar().equal(1);
  const at::Tensor &tensor = value.toTensor();
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat;
}

bool lowtide::runtime::tryProduct(const Call &call, const torch::jit::Stack &stack, Host &host) {
  bool adds = call.name == "aten::addmm" || call.name == "aten::baddbmm";
  bool isBatched = call.name == "aten::bmm" || call.name == "aten::baddbmm";
  // A dispatch mode, such as a FLOP counter, expects to see the operator.
  if (!(adds || isBatched || call.name == "aten::mm") || call.overload != "out" ||
      !call.writesResults || !outrunsBlas() || c10::impl::dispatch_mode_enabled() ||
      !std::ranges::all_of(stack, isPlain))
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
  Product product{result.size(-2),
                  result.size(-1),
                  left.size(-1),
                  isBatched ? result.size(0) : 1,
                  asMatrices<const float>(left),
                  asMatrices<const float>(right),
                  adds ? asMatrices<const float>(stack[0].toTensor()) : Matrices<const float>(),
                  asMatrices<float>(result)};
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
