//===- OneDnn.cpp - Products through the oneDNN inside PyTorch ------------===//
//
// Two habits of `mkldnn_matmul`, in ATen's native/mkldnn/Matmul.cpp, shape this:
//
// - It copies an operand that is neither contiguous nor the transpose of that. No
//   plan counts such a copy, so the operand goes a small piece at a time.
// - oneDNN compiles a kernel for each new shape, in a millisecond or more. So a
//   length that varies is rounded down to one of a few, and MKL does the rest.
//
//===----------------------------------------------------------------------===//

#include "OneDnn.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/env.h>

#include <bit>

namespace at::native {
/// PyTorch exports it, but ships no header for it. It is null in a PyTorch that lacks it.
// NOLINTNEXTLINE(readability-identifier-naming)
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor &left, const Tensor &right,
                                           const Tensor &result, float beta, float alpha);
} // namespace at::native

using namespace lowtide::runtime;

namespace {

/// Fewer multiplications than the first are not worth oneDNN's setup, and fewer than the second are
/// not worth a new kernel.
constexpr int64_t kLeastWork = 1 << 20, kLeastNewWork = 1 << 29;
constexpr int64_t kCopiedElements = 1 << 18;
/// A length that varies keeps this many leading bits.
constexpr int kLengthBits = 4;

/// It may be built without these kernels, or be told to keep to older instructions.
bool hasKernels() {
  static const bool works = [] {
    if (!canAttend() || !at::native::mkldnn_matmul)
      return false;
    try {
      at::Tensor zeros = at::zeros({3, 2, 2}, at::TensorOptions(at::kFloat).device(at::kCPU));
      at::native::mkldnn_matmul(zeros[0], zeros[1], zeros[2], 0, 1);
      float words[3] = {};
      multiplyBlocks<uint16_t>({1, 1, 2, {words, 1}, {words + 1, 1}, {words + 2, 1}, false});
      return true;
    } catch (const std::exception &) {
      return false;
    }
  }();
  return works;
}

std::atomic<bool> &isChosen() {
#ifdef __x86_64__
  static std::atomic<bool> choice = !__builtin_cpu_is("intel");
#else
  static std::atomic<bool> choice = false;
#endif
  return choice;
}

bool isCopied(const at::Tensor &operand) {
  return !operand.is_contiguous() && !operand.mT().is_contiguous();
}

/// A product, which can be cut along its stack, its rows or its depth.
struct Product {
  enum class Axis : uint8_t { Stack, Rows, Depth };

  at::Tensor left, right, result;
  bool adds;

  int64_t countWork() const { return result.numel() * left.size(-1); }

  int64_t getLength(Axis axis) const {
    return left.size(axis == Axis::Stack ? 0 : axis == Axis::Rows ? -2 : -1);
  }

  /// The axis along which a cut keeps `left` as dense as it is.
  Axis getOutermost() const {
    return left.dim() == 3                    ? Axis::Stack
           : left.stride(0) >= left.stride(1) ? Axis::Rows
                                              : Axis::Depth;
  }

  Product cut(Axis axis, int64_t begin, int64_t end) const {
    auto part = [&](const at::Tensor &tensor, int64_t dim) {
      return tensor.slice(dim, begin, end);
    };
    if (axis == Axis::Depth)
      return {part(left, 1), part(right, 0), result, adds || begin > 0};
    if (axis == Axis::Stack && end == begin + 1)
      return {left[begin], right[begin], result[begin], adds};
    return {part(left, 0), axis == Axis::Stack ? part(right, 0) : right, part(result, 0), adds};
  }

  void runInBlas() const {
    at::Tensor sum = result;
    if (left.dim() == 3)
      at::baddbmm_out(sum, sum, left, right, /*beta=*/adds ? 1 : 0);
    else
      at::addmm_out(sum, sum, left, right, /*beta=*/adds ? 1 : 0);
  }

  void run() const {
    int64_t ofLeft = isCopied(left) ? left.numel() : 0;
    int64_t ofRight = isCopied(right) ? right.numel() : 0;
    if (ofLeft + ofRight <= kCopiedElements && countWork() >= kLeastWork)
      return at::native::mkldnn_matmul(left, right, result, adds ? 1 : 0, 1);
    Axis axis = left.dim() == 2 && ofRight > kCopiedElements / 2 ? Axis::Depth : getOutermost();
    if (axis == Axis::Depth && left.stride(0) >= left.stride(1))
      ofLeft = left.numel();
    int64_t length = getLength(axis), step = length * kCopiedElements / (ofLeft + ofRight + 1);
    // Each piece of matrices reads one of the others whole, so thin ones would not pay.
    constexpr int64_t kLeastStep = 64;
    if (countWork() < kLeastWork || (axis != Axis::Stack && step < kLeastStep))
      return runInBlas();
    step = static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(step, 1)));
    for (int64_t begin = 0; begin < length; begin += step)
      cut(axis, begin, std::min(begin + step, length)).run();
  }

  void runWithFewShapes() const {
    if (countWork() >= 8 * kLeastNewWork || (left.dim() == 3 && countWork() >= kLeastNewWork))
      return run();
    if (left.dim() == 3)
      return runInBlas();
    Axis axis = getOutermost();
    int64_t length = getLength(axis);
    int dropped = std::max(static_cast<int>(std::bit_width<uint64_t>(length)) - kLengthBits, 0);
    int64_t usual = length >> dropped << dropped;
    cut(axis, 0, usual).run();
    if (usual < length)
      cut(axis, usual, length).runInBlas();
  }
};

} // namespace

/// A dispatch mode, such as a FLOP counter, expects to see the operator.
bool lowtide::runtime::maySubstitute() {
  static const bool allows = c10::utils::get_env("LOWTIDE_OWN_PRODUCTS") != "0";
  return allows && !c10::impl::dispatch_mode_enabled();
}

bool lowtide::runtime::prefersOneDnn() {
  return maySubstitute() && isChosen() && at::globalContext().userEnabledMkldnn() && hasKernels();
}

bool lowtide::runtime::chooseOneDnn(bool wanted) { return isChosen().exchange(wanted); }

void lowtide::runtime::multiply(const at::Tensor &left, const at::Tensor &right,
                                const at::Tensor &result, bool adds, bool varies) {
  Product product{left, right, result, adds};
  if (!prefersOneDnn() || !result.is_contiguous())
    product.runInBlas();
  else if (varies)
    product.runWithFewShapes();
  else
    product.run();
}

template <typename Element>
void lowtide::runtime::multiplyBlocks(const BlockProduct &product) {
  constexpr bool kIsHalf = sizeof(Element) == 2;
  using Number = std::conditional_t<kIsHalf, at::BFloat16, float>;
  const auto &[rows, columns, depth, left, right, result, adds] = product;
  at::native::cpublas::brgemm(rows, columns, depth, left.row * (kIsHalf ? 2 : 1), right.row,
                              result.row, adds, reinterpret_cast<const Number *>(left.data),
                              reinterpret_cast<const Number *>(right.data), result.data,
                              /*is_vnni=*/kIsHalf);
}

template void lowtide::runtime::multiplyBlocks<float>(const BlockProduct &);
template void lowtide::runtime::multiplyBlocks<uint16_t>(const BlockProduct &);
