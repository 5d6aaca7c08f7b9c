//===- BfloatProduct.cpp - bf16 matrix products in fp32 -------------------===//
//
// A task is one block of the result, whose sums stay in fp32 while blocks of the
// two operands pass by. A tile has six rows, and 16 columns with AVX2 or up to
// 64 with AVX-512. Either gives the same bits.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/BfloatProduct.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

using namespace lowtide::runtime;

namespace {

constexpr int64_t kTileRows = 6, kTileColumns = 16, kWideColumns = 64;
constexpr int64_t kBlockRows = 192, kBlockColumns = 256, kBlockDepth = 256;

int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

} // namespace

int64_t BfloatProduct::countTasks() const {
  return divideUp(rows, kBlockRows) * divideUp(columns, kBlockColumns) * batches;
}

#ifdef __x86_64__
#include <immintrin.h>

#define LOWTIDE_AVX2 __attribute__((target("avx2,fma")))
#define LOWTIDE_AVX512 __attribute__((target("avx512f")))

namespace {

constexpr int64_t kShortLanes = 8, kLanes = 16; // Of an AVX2 and an AVX-512 register.
using Operand = Matrices<const uint16_t>;

/// One thread's block of the left operand, strip of the right one, and sums.
struct alignas(64) Scratch {
  float right[kBlockDepth * kWideColumns], left[kBlockRows * kBlockDepth];
  float sums[kBlockRows * kBlockColumns];
};

inline float widen(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

inline uint16_t narrow(float value) {
  constexpr uint16_t kNan = 0x7fc0;
  auto bits = std::bit_cast<uint32_t>(value);
  return __builtin_isnan(value) ? kNan
                                : static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

LOWTIDE_AVX2 inline __m256 widenVector(const uint16_t *from) {
  __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i *>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/// Widens a square whose columns are contiguous in `from`, and whose rows are in `to`.
LOWTIDE_AVX2 inline void widenTransposed(const Operand &from, float *to, int64_t width) {
  __m256 lines[kShortLanes], mixed[kShortLanes];
  for (int64_t n = 0; n < kShortLanes; ++n)
    lines[n] = widenVector(from.data + n * from.column);
  for (int64_t n = 0; n < kShortLanes; n += 2) {
    mixed[n] = _mm256_unpacklo_ps(lines[n], lines[n + 1]);
    mixed[n + 1] = _mm256_unpackhi_ps(lines[n], lines[n + 1]);
  }
  for (int64_t n = 0; n < kShortLanes; n += 2) {
    int64_t first = n / 4 * 4 + n % 4 / 2;
    lines[n] = _mm256_shuffle_ps(mixed[first], mixed[first + 2], 0x44);
    lines[n + 1] = _mm256_shuffle_ps(mixed[first], mixed[first + 2], 0xee);
  }
  for (int64_t n = 0; n < kShortLanes / 2; ++n) {
    _mm256_storeu_ps(to + n * width, _mm256_permute2f128_ps(lines[n], lines[n + 4], 0x20));
    _mm256_storeu_ps(to + (n + 4) * width, _mm256_permute2f128_ps(lines[n], lines[n + 4], 0x31));
  }
}

/// Widens `rows` by `columns` of `from` into rows that are `width` apart.
LOWTIDE_AVX2 void pack(const Operand &from, int64_t rows, int64_t columns, float *to,
                       int64_t width) {
  bool isTransposed = from.row == 1 && from.column != 1;
  int64_t quickRows = isTransposed ? rows / kShortLanes * kShortLanes : rows;
  int64_t quickColumns = isTransposed || from.column == 1 ? columns / kShortLanes * kShortLanes : 0;
  for (int64_t i = 0; i < quickRows; i += isTransposed ? kShortLanes : 1) {
    for (int64_t j = 0; j < quickColumns; j += kShortLanes) {
      if (isTransposed)
        widenTransposed(from.at(i, j), to + i * width + j, width);
      else
        _mm256_storeu_ps(to + i * width + j, widenVector(from.data + i * from.row + j));
    }
  }
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = i < quickRows ? quickColumns : 0; j < columns; ++j)
      to[i * width + j] = widen(from.data[i * from.row + j * from.column]);
}

LOWTIDE_AVX2 void multiplyTile(const float *left, const float *strip, int64_t depth, float *to) {
  __m256 sums[kTileRows][2];
#pragma GCC unroll 12
  for (int64_t n = 0; n < 2 * kTileRows; ++n)
    sums[n / 2][n % 2] = _mm256_load_ps(to + n / 2 * kBlockColumns + n % 2 * kShortLanes);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, strip += kTileColumns) {
    __m256 low = _mm256_load_ps(strip), high = _mm256_load_ps(strip + kShortLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      __m256 factor = _mm256_broadcast_ss(left + i * kBlockDepth + k);
      sums[i][0] = _mm256_fmadd_ps(factor, low, sums[i][0]);
      sums[i][1] = _mm256_fmadd_ps(factor, high, sums[i][1]);
    }
  }
#pragma GCC unroll 12
  for (int64_t n = 0; n < 2 * kTileRows; ++n)
    _mm256_store_ps(to + n / 2 * kBlockColumns + n % 2 * kShortLanes, sums[n / 2][n % 2]);
}

template <int64_t Vectors>
LOWTIDE_AVX512 void multiplyWideTile(const float *left, const float *strip, int64_t depth,
                                     float *to) {
  __m512 sums[kTileRows * Vectors];
#pragma GCC unroll 24
  for (int64_t n = 0; n < kTileRows * Vectors; ++n)
    sums[n] = _mm512_load_ps(to + n / Vectors * kBlockColumns + n % Vectors * kLanes);
  for (int64_t k = 0; k < depth; ++k, strip += Vectors * kLanes) {
#pragma GCC unroll 24
    for (int64_t n = 0; n < kTileRows * Vectors; ++n)
      sums[n] = _mm512_fmadd_ps(_mm512_set1_ps(left[n / Vectors * kBlockDepth + k]),
                                _mm512_load_ps(strip + n % Vectors * kLanes), sums[n]);
  }
#pragma GCC unroll 24
  for (int64_t n = 0; n < kTileRows * Vectors; ++n)
    _mm512_store_ps(to + n / Vectors * kBlockColumns + n % Vectors * kLanes, sums[n]);
}

/// By their columns, in units of `kTileColumns`.
constexpr std::array kTiles{&multiplyTile, &multiplyWideTile<2>, &multiplyWideTile<3>,
                            &multiplyWideTile<4>};

LOWTIDE_AVX2 void narrowRow(const float *from, int64_t count, uint16_t *to, int64_t step) {
  int64_t j = 0;
  for (; step == 1 && j + kLanes <= count; j += kLanes)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      to[j + lane] = narrow(from[j + lane]);
  for (; j < count; ++j)
    to[j * step] = narrow(from[j]);
}

/// A partial tile is padded with zeros, since stale numbers could be slow to multiply.
LOWTIDE_AVX2 void multiplyBlock(const BfloatProduct &block) {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  int64_t height = divideUp(block.rows, kTileRows) * kTileRows;
  int64_t widest = __builtin_cpu_supports("avx512f") ? kWideColumns : kTileColumns;
  for (int64_t i = 0; i < height; ++i)
    std::fill_n(scratch->sums + i * kBlockColumns,
                divideUp(block.columns, kTileColumns) * kTileColumns, 0.0F);
  if (block.addend.data)
    pack(block.addend, block.rows, block.columns, scratch->sums, kBlockColumns);
  std::fill(scratch->left + block.rows * kBlockDepth, scratch->left + height * kBlockDepth, 0.0F);
  for (int64_t k = 0; k < block.depth; k += kBlockDepth) {
    int64_t depth = std::min(kBlockDepth, block.depth - k);
    pack(block.left.at(0, k), block.rows, depth, scratch->left, kBlockDepth);
    for (int64_t j = 0; j < block.columns; j += widest) {
      int64_t columns = std::min(widest, block.columns - j);
      int64_t units = divideUp(columns, kTileColumns), width = units * kTileColumns;
      if (columns < width)
        std::fill_n(scratch->right, depth * width, 0.0F);
      pack(block.right.at(k, j), depth, columns, scratch->right, width);
      for (int64_t i = 0; i < height; i += kTileRows)
        kTiles[units - 1](scratch->left + i * kBlockDepth, scratch->right, depth,
                          scratch->sums + i * kBlockColumns + j);
    }
  }
  for (int64_t i = 0; i < block.rows; ++i)
    narrowRow(scratch->sums + i * kBlockColumns, block.columns, block.result.at(i, 0).data,
              block.result.column);
}

} // namespace

bool BfloatProduct::isSupported() const {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         std::min({rows, columns, depth, batches}) > 0;
}

bool lowtide::runtime::lacksBfloatProducts() { return !__builtin_cpu_supports("avx512bf16"); }

void BfloatProduct::run(int64_t begin, int64_t end) const {
  int64_t across = divideUp(columns, kBlockColumns), down = divideUp(rows, kBlockRows);
  for (int64_t task = begin; task < std::min(end, countTasks()); ++task) {
    int64_t j = task % across * kBlockColumns, i = task / across % down * kBlockRows;
    int64_t index = task / across / down;
    multiplyBlock({std::min(kBlockRows, rows - i), std::min(kBlockColumns, columns - j), depth, 1,
                   left.at(i, 0, index), right.at(0, j, index), addend.at(i, j, index),
                   result.at(i, j, index)});
  }
}

#else

bool BfloatProduct::isSupported() const { return false; }
bool lowtide::runtime::lacksBfloatProducts() { return false; }
void BfloatProduct::run(int64_t, int64_t) const {}

#endif
