//===- Product.cpp - fp32 matrix products with AVX-512 --------------------===//
//
// A block of the right operand is packed into strips of 64 columns, and stays in
// the second-level cache while rows of the left one pass by, six at a time. So a
// tile of the result is 24 registers.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Product.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

using namespace lowtide::runtime;

namespace {

constexpr int64_t kTileRows = 6, kStrip = 64;
constexpr int64_t kBlockRows = 48, kBlockColumns = 384, kBlockDepth = 256;

int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The length of nearly equal `parts` of `whole`, as a multiple of `unit`.
int64_t share(int64_t whole, int64_t parts, int64_t unit) {
  return divideUp(divideUp(whole, parts), unit) * unit;
}

/// The rows and columns of one task.
std::pair<int64_t, int64_t> getTaskShape(const Product &product, int64_t threads) {
  int64_t across = divideUp(product.columns, kBlockColumns);
  // Each further task down a column packs the same block again, so short products are cut across.
  if (product.rows < product.columns && across * product.batches < 8 * threads)
    across = product.batches >= threads ? across : divideUp(across, threads) * threads;
  int64_t columns = share(product.columns, across, kStrip);
  int64_t tasks = divideUp(product.columns, columns) * product.batches;
  bool isEven = tasks >= 8 * threads || (tasks % threads == 0 && product.rows < product.columns);
  return {share(product.rows, isEven ? 1 : threads, kTileRows), columns};
}

} // namespace

int64_t Product::countTasks(int64_t threads) const {
  auto [height, width] = getTaskShape(*this, threads);
  return divideUp(rows, height) * divideUp(columns, width) * batches;
}

#ifdef __x86_64__
#include "Avx512.h"

namespace {

constexpr int64_t kTileVectors = kStrip / kLanes;

/// One thread's packed blocks of the two operands.
struct alignas(64) Scratch {
  float right[kBlockDepth * kBlockColumns], left[kBlockDepth * kBlockRows];
};

/// Each round interleaves the upper half of the rows with the lower.
LOWTIDE_AVX512 inline void transpose(__m512 (&rows)[kLanes]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high =
      _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512 mixed[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + kLanes / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + kLanes / 2]);
    }
    std::copy_n(mixed, kLanes, rows);
  }
}

/// Copies `depth` rows of `count` columns into strips of `width`, padding vectors with zeros.
LOWTIDE_AVX512 void pack(Matrices<const float> from, int64_t depth, int64_t count, int64_t width,
                         float *to) {
  if (from.column == 1) {
    for (int64_t k = 0; k < depth; ++k)
      for (int64_t strip = 0; strip < count; strip += width)
        for (int64_t j = strip; j < std::min(strip + width, count); j += kLanes)
          _mm512_store_ps(to + strip * depth + k * width + (j - strip),
                          _mm512_maskz_loadu_ps(firstLanes(count - j), from.at(k, j).data));
    return;
  }
  for (int64_t j = 0; j < count; j += kLanes) {
    float *lanes = to + j / width * width * depth + j % width;
    for (int64_t k = 0; k < depth; k += kLanes) {
      __m512 square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i)
        square[i] = _mm512_maskz_loadu_ps(firstLanes(j + i < count ? depth - k : 0),
                                          from.at(k, std::min(j + i, count - 1)).data);
      transpose(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i)
        if (k + i < depth)
          _mm512_store_ps(lanes + (k + i) * width, square[i]);
    }
  }
}

template <int64_t Rows, int64_t Vectors>
LOWTIDE_AVX512 void
multiplyTile(const Matrices<const float> &left, const float *strip, int64_t depth, int64_t columns,
             const Matrices<const float> &addend, const Matrices<float> &result) {
  __m512 sums[Rows * Vectors];
#pragma GCC unroll 24
  for (int64_t n = 0; n < Rows * Vectors; ++n) {
    sums[n] = _mm512_setzero_ps();
    __builtin_prefetch(result.data + n / Vectors * result.row + n % Vectors * kLanes, 1, 2);
  }
  const float *factors = left.data;
  for (int64_t k = 0; k < depth; ++k, factors += left.column, strip += kStrip) {
#pragma GCC unroll 24
    for (int64_t n = 0; n < Rows * Vectors; ++n)
      sums[n] = _mm512_fmadd_ps(_mm512_set1_ps(factors[n / Vectors * left.row]),
                                _mm512_load_ps(strip + n % Vectors * kLanes), sums[n]);
  }
#pragma GCC unroll 24
  for (int64_t n = 0; n < Rows * Vectors; ++n) {
    int64_t i = n / Vectors, j = n % Vectors * kLanes;
    __mmask16 mask = n % Vectors + 1 < Vectors ? firstLanes(kLanes) : firstLanes(columns - j);
    if (addend.data)
      sums[n] += _mm512_maskz_loadu_ps(mask, addend.data + i * addend.row + j);
    _mm512_mask_storeu_ps(result.data + i * result.row + j, mask, sums[n]);
  }
}

constexpr auto kTiles = []<int64_t... N>(std::integer_sequence<int64_t, N...>) {
  return std::array{&multiplyTile<N / kTileVectors + 1, N % kTileVectors + 1>...};
}(std::make_integer_sequence<int64_t, kTileRows * kTileVectors>());

/// A single matrix of at most `kBlockColumns`.
void multiplyPanel(const Product &panel) {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  int64_t step = share(panel.depth, divideUp(panel.depth, kBlockDepth), 1);
  for (int64_t k = 0; k < panel.depth; k += step) {
    int64_t depth = std::min(step, panel.depth - k);
    pack(panel.right.at(k, 0), depth, panel.columns, kStrip, scratch->right);
    Matrices<const float> addend = panel.addend;
    if (k > 0)
      addend = {panel.result.data, panel.result.row};
    for (int64_t top = 0; top < panel.rows; top += kBlockRows) {
      int64_t height = std::min(kBlockRows, panel.rows - top);
      Matrices<const float> left = panel.left.at(top, k);
      // Read in place, a transposed operand would use a few bytes of each cache line.
      if (left.column != 1) {
        pack({left.data, left.column, 1}, depth, height, kBlockRows, scratch->left);
        left = {scratch->left, 1, kBlockRows};
      }
      for (int64_t i = 0; i < height; i += kTileRows) {
        for (int64_t j = 0; j < panel.columns; j += kStrip) {
          int64_t rows = std::min(kTileRows, height - i);
          int64_t columns = std::min(kStrip, panel.columns - j);
          kTiles[(rows - 1) * kTileVectors + divideUp(columns, kLanes) - 1](
              left.at(i, 0), scratch->right + j * depth, depth, columns, addend.at(top + i, j),
              panel.result.at(top + i, j));
        }
      }
    }
  }
}

} // namespace

bool Product::isSupported() const {
  auto isDense = [](const Matrices<const float> &m) { return m.row == 1 || m.column == 1; };
  return hasAvx512() && std::min({rows, columns, depth, batches}) > 0 && isDense(left) &&
         isDense(right) && addend.column == 1 && result.column == 1;
}

void Product::run(int64_t threads, int64_t begin, int64_t end) const {
  auto [height, width] = getTaskShape(*this, threads);
  int64_t across = divideUp(columns, width), down = divideUp(rows, height);
  for (int64_t task = begin; task < std::min(end, across * down * batches); ++task) {
    int64_t j = task % across * width, i = task / across % down * height;
    int64_t index = task / across / down;
    multiplyPanel({std::min(height, rows - i), std::min(width, columns - j), depth, 1,
                   left.at(i, 0, index), right.at(0, j, index), addend.at(i, j, index),
                   result.at(i, j, index)});
  }
}

bool lowtide::runtime::hasAvx512() { return __builtin_cpu_supports("avx512f"); }
bool lowtide::runtime::outrunsBlas() { return hasAvx512() && !__builtin_cpu_is("intel"); }

#else

bool Product::isSupported() const { return false; }
void Product::run(int64_t, int64_t, int64_t) const {}
bool lowtide::runtime::hasAvx512() { return false; }
bool lowtide::runtime::outrunsBlas() { return false; }

#endif
