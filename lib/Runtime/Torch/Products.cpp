//===- Products.cpp - Library calls that the runtime does faster itself ---===//

#include "Products.h"
#include "OneDnn.h"
#include "lowtide/Runtime/BfloatProduct.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/record_function.h>

using namespace lowtide::runtime;

/// `tensor` as matrices. Missing dimensions, and those of size one, are broadcast.
static Matrices<uint16_t> asMatrices(const at::Tensor &tensor) {
  auto stride = [&](int64_t dim) {
    return -dim <= tensor.dim() && tensor.size(dim) != 1 ? tensor.stride(dim) : 0;
  };
  return {static_cast<uint16_t *>(tensor.data_ptr()), stride(-2), stride(-1), stride(-3)};
}

template <at::ScalarType Type>
static bool isOneOrOf(const c10::IValue &value) {
  if (!value.isTensor())
    return value.isScalar() && value.toScalar().equal(1);
  const at::Tensor &tensor = value.toTensor();
  return tensor.is_cpu() && tensor.scalar_type() == Type;
}

/// For operands whose shapes agree. It runs on PyTorch's threads.
static bool tryBfloatProduct(const Call &call, const torch::jit::Stack &stack, bool adds,
                             Host &host) {
  const at::Tensor &left = stack[adds ? 1 : 0].toTensor(), &right = stack[adds ? 2 : 1].toTensor();
  const at::Tensor &result = stack.back().toTensor();
  BfloatProduct product{result.size(-2),
                        result.size(-1),
                        left.size(-1),
                        result.dim() == 3 ? result.size(0) : 1,
                        asMatrices(left).read(),
                        asMatrices(right).read(),
                        adds ? asMatrices(stack[0].toTensor()).read() : Matrices<const uint16_t>(),
                        asMatrices(result)};
  if (!product.isSupported())
    return false;
  RECORD_FUNCTION(call.name, stack);
  int64_t tasks = product.countTasks();
  host.parallelFor(tasks, result.numel() * product.depth >= kLeastShared ? 1 : tasks,
                   [&](int64_t begin, int64_t end) { product.run(begin, end); });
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

/// A size that is at its bound, as that of a whole tile is, counts as fixed.
static Axis findVaryingAxis(const Call &call, const Frame &frame, bool adds) {
  const Program &program = frame.getProgram();
  auto varies = [&](size_t operand, size_t fromEnd) {
    const auto &sizes =
        program.tensors[call.arguments[operand + (adds ? 1 : 0)].integer.getConstant()].sizes;
    if (fromEnd > sizes.size())
      return false;
    const lowtide::Size &size = sizes[sizes.size() - fromEnd];
    return frame.getBinding()(size) != size.upperBound(program.bounds);
  };
  Axis found = varies(1, 1) ? Axis::Others : Axis::None;
  for (auto [axis, fromEnd] : {std::pair(Axis::Stack, 3), {Axis::Rows, 2}, {Axis::Depth, 1}})
    if (varies(0, fromEnd))
      found = found == Axis::None ? axis : Axis::Others;
  return found;
}

bool lowtide::runtime::tryProduct(const Call &call, const torch::jit::Stack &stack,
                                  const Frame &frame, Host &host) {
  bool adds = call.name == "aten::addmm" || call.name == "aten::baddbmm";
  bool isBatched = call.name == "aten::bmm" || call.name == "aten::baddbmm";
  if (!(adds || isBatched || call.name == "aten::mm") || call.overload != "out" ||
      !call.writesResults)
    return false;
  if (adds && tryWidenedProduct(stack))
    return true;
  bool isBfloat = std::ranges::all_of(stack, isOneOrOf<at::kBFloat16>);
  if (isBfloat ? !maySubstitute() || !lacksBfloatProducts()
               : !std::ranges::all_of(stack, isOneOrOf<at::kFloat>) || !prefersOneDnn())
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
  if (isBfloat)
    return tryBfloatProduct(call, stack, adds, host);
  RECORD_FUNCTION(call.name, stack);
  if (adds)
    result.copy_(stack[0].toTensor());
  multiply(left, right, result, adds, findVaryingAxis(call, frame, adds));
  return true;
}
