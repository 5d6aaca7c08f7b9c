//===- OneDnn.cpp - Products through the oneDNN inside PyTorch ------------===//
//
// Three habits of `mkldnn_matmul`, in ATen's native/mkldnn/Matmul.cpp, shape this:
//
// - It copies an operand that is neither contiguous nor the transpose of that. No
//   plan counts such a copy, so the operand goes a small piece at a time.
// - oneDNN compiles a kernel for each new shape, which takes a millisecond and keeps
//   most of a megabyte. So a length that varies goes in pieces of a few powers of two.
// - It may share a long depth among its threads, and give each a whole result. See
//   `nthr_k` in its brgemm_matmul_utils.cpp. So such a product goes in pieces too.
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

/// Fewer multiplications than this are not worth oneDNN's setup.
constexpr int64_t kLeastWork = 1 << 20;
constexpr int64_t kCopiedElements = 1 << 18;
/// Each piece of a product reads one of its matrices whole, so thin ones would not pay.
constexpr int64_t kLeastPiece = 64, kLongestPiece = 4096;
/// oneDNN shares the depth of a transposed matrix from the first length. It shares that of any
/// matrix from the second, if no side of the result is above the third.
constexpr int64_t kSharedDepth = 2048, kAlwaysSharedDepth = 20000, kShortSide = 512;
/// A result of this size is within what a plan allows for each thread.
constexpr int64_t kRepeatedElements = 1 << 16;

int64_t floorPower(int64_t value) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(value, 1)));
}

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

  void runInPieces(Axis axis, int64_t step) const {
    for (int64_t begin = 0, length = getLength(axis); begin < length; begin += step)
      cut(axis, begin, std::min(begin + step, length)).run();
  }

  void runWhole() const {
    if (result.numel() > kRepeatedElements && left.size(-1) >= kSharedDepth) {
      Axis axis = getOutermost();
      if (axis == Axis::Stack && left.size(0) == 1)
        return runInPieces(axis, 1);
      if (axis == Axis::Depth)
        return runInPieces(axis, kSharedDepth / 2);
      if (axis == Axis::Rows && left.size(1) >= kAlwaysSharedDepth &&
          std::max(result.size(0), result.size(1)) <= kShortSide)
        return runInPieces(axis, floorPower(kRepeatedElements / result.size(1)));
    }
    at::native::mkldnn_matmul(left, right, result, adds ? 1 : 0, 1);
  }

  void run() const {
    int64_t ofLeft = isCopied(left) ? left.numel() : 0;
    int64_t ofRight = isCopied(right) ? right.numel() : 0;
    if (ofLeft + ofRight <= kCopiedElements && countWork() >= kLeastWork)
      return runWhole();
    Axis axis = left.dim() == 2 && ofRight > kCopiedElements / 2 ? Axis::Depth : getOutermost();
    if (axis == Axis::Depth && left.stride(0) >= left.stride(1))
      ofLeft = left.numel();
    int64_t length = getLength(axis), step = length * kCopiedElements / (ofLeft + ofRight + 1);
    if (countWork() < kLeastWork || (axis != Axis::Stack && step < kLeastPiece))
      return runInBlas();
    runInPieces(axis, floorPower(step));
  }

  void runInPowersOfTwo(Axis axis) const {
    int64_t begin = 0, length = getLength(axis);
    while (length - begin >= (axis == Axis::Stack ? 1 : kLeastPiece)) {
      int64_t step = floorPower(std::min(length - begin, kLongestPiece));
      cut(axis, begin, begin + step).run();
      begin += step;
    }
    if (begin < length || length == 0)
      cut(axis, begin, length).runInBlas();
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
                                const at::Tensor &result, bool adds, Axis varying) {
  Product product{left, right, result, adds};
  bool canCut = varying == Axis::Stack || (varying != Axis::Others && left.dim() == 2);
  if (!prefersOneDnn() || !result.is_contiguous() || (varying != Axis::None && !canCut))
    product.runInBlas();
  else if (varying == Axis::None)
    product.run();
  else
    product.runInPowersOfTwo(varying);
}

/// PyTorch keeps each shape's kernel for good, and for each thread. So the shapes must be few.
static int64_t findUsualPart(int64_t length) {
  return length % 16 != 0 || length == 96 ? length : floorPower(length);
}

template <typename Element>
void lowtide::runtime::multiplyBlocks(const BlockProduct &product) {
  constexpr bool kIsHalf = sizeof(Element) == 2;
  using Number = std::conditional_t<kIsHalf, at::BFloat16, float>;
  const auto &[rows, columns, depth, left, right, result, adds] = product;
  constexpr int64_t kPerWord = kIsHalf ? 2 : 1;
  for (int64_t i = 0, m = 0; i < rows; i += m) {
    m = findUsualPart(rows - i);
    for (int64_t j = 0, n = 0; j < columns; j += n) {
      n = findUsualPart(columns - j);
      for (int64_t done = 0, k = 0; done < depth; done += k) {
        k = findUsualPart(depth - done);
        at::native::cpublas::brgemm(
            m, n, k, left.row * kPerWord, right.row, result.row, adds || done > 0,
            reinterpret_cast<const Number *>(left.at(i, done / kPerWord).data),
            reinterpret_cast<const Number *>(right.at(done / kPerWord, j).data),
            result.at(i, j).data,
            /*is_vnni=*/kIsHalf);
      }
    }
  }
}

template void lowtide::runtime::multiplyBlocks<float>(const BlockProduct &);
template void lowtide::runtime::multiplyBlocks<uint16_t>(const BlockProduct &);
