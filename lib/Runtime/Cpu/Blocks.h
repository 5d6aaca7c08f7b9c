//===- Blocks.h - Pack the operands of a BlockProduct, with AVX-512 -------===//
//
// oneDNN compiles a kernel for each shape of a block, and keeps it for good. So
// blocks are padded with zeros to a few shapes, and have strides of their own.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_CPU_BLOCKS_H
#define LOWTIDE_RUNTIME_CPU_BLOCKS_H

#include "lowtide/Runtime/Matrices.h"

#include <algorithm>
#include <immintrin.h>
#include <vector>

#define LOWTIDE_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

namespace lowtide::runtime {

constexpr int64_t kLanes = 16;

/// The elements in a 32-bit word.
template <typename Element>
constexpr int64_t kPerWord = 4 / sizeof(Element);

inline int64_t pad(int64_t count, int64_t unit = kLanes) {
  return (count + unit - 1) / unit * unit;
}

/// Memory for a matrix of words, which only grows.
class Block {
public:
  /// A row has a spare vector, so that rows fall into different sets of the cache.
  Matrices<float> shape(int64_t rows, int64_t words) {
    int64_t row = pad(words, 2 * kLanes) + kLanes;
    lines.resize(std::max<size_t>(lines.size(), pad(rows) * row / kLanes));
    return {reinterpret_cast<float *>(lines.data()), row};
  }

private:
  struct alignas(64) Line {
    float words[kLanes];
  };
  std::vector<Line> lines;
};

inline __mmask16 firstLanes(int64_t count) {
  return static_cast<__mmask16>((1U << std::clamp<int64_t>(count, 0, kLanes)) - 1);
}

/// The lanes from `count` on are zero.
LOWTIDE_AVX512 inline __m512 load(const float *from, int64_t count) {
  return _mm512_maskz_loadu_ps(firstLanes(count), from);
}

LOWTIDE_AVX512 inline __m512 load(const uint16_t *from, int64_t count) {
  __m512i halves = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(firstLanes(count), from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(halves, 16));
}

LOWTIDE_AVX512 inline void store(float *to, int64_t count, __m512 values) {
  _mm512_mask_storeu_ps(to, firstLanes(count), values);
}

LOWTIDE_AVX512 inline void store(uint16_t *to, int64_t count, __m512 values) {
  _mm256_mask_storeu_epi16(to, firstLanes(count),
                           reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values)));
}

LOWTIDE_AVX512 inline __m512i roundBoth(__m512 first, __m512 second) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

/// As a left operand, whose words run along the rows.
template <typename Element, typename From>
LOWTIDE_AVX512 Matrices<float> packLeft(Matrices<const From> from, int64_t rows, int64_t columns,
                                        Matrices<float> to) {
  for (int64_t i = 0; i < pad(rows); ++i) {
    const From *row = from.data + std::min(i, rows - 1) * from.row;
    float *words = to.data + i * to.row;
    for (int64_t j = 0, count = i < rows ? columns : 0; j < columns; j += 2 * kLanes) {
      __m512 first = load(row + j, count - j), second = load(row + j + kLanes, count - j - kLanes);
      if constexpr (kPerWord<Element> == 2) {
        _mm512_store_si512(words + j / 2, roundBoth(first, second));
      } else {
        _mm512_store_ps(words + j, first);
        _mm512_store_ps(words + j + kLanes, second);
      }
    }
  }
  return to;
}

/// As a right operand, whose words run down the columns.
template <typename Element, typename From>
LOWTIDE_AVX512 Matrices<float> packRight(Matrices<const From> from, int64_t rows, int64_t columns,
                                         Matrices<float> to) {
  if constexpr (kPerWord<Element> == 1)
    return packLeft<Element>(from, rows, columns, to);
  const __m512i alternate = _mm512_add_epi32(
      _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                         _mm512_set1_epi32(0x10001)),
      _mm512_set1_epi32(kLanes << 16));
  for (int64_t i = 0; i < pad(rows); i += 2) {
    const From *even = from.data + std::min(i, rows - 1) * from.row;
    const From *odd = from.data + std::min(i + 1, rows - 1) * from.row;
    for (int64_t j = 0; j < pad(columns); j += kLanes) {
      __m512i both = roundBoth(load(even + j, i < rows ? columns - j : 0),
                               load(odd + j, i + 1 < rows ? columns - j : 0));
      _mm512_store_si512(to.data + i / 2 * to.row + j, _mm512_permutexvar_epi16(alternate, both));
    }
  }
  return to;
}

/// A matrix's transpose is a right operand if the matrix is a left one, and the other way round.
LOWTIDE_AVX512 inline Matrices<float> transpose(Matrices<float> from, int64_t rows, int64_t words,
                                                Matrices<float> to) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kLanes / 2));
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < words; j += kLanes) {
      __m512 square[kLanes], mixed[kLanes];
#pragma GCC unroll 16
      for (int64_t n = 0; n < kLanes; ++n)
        square[n] = _mm512_load_ps(from.data + (i + n) * from.row + j);
#pragma GCC unroll 4
      for (int round = 0; round < 4; ++round) { // Each interleaves the upper half with the lower.
#pragma GCC unroll 16
        for (int64_t n = 0; n < kLanes; ++n)
          mixed[n] = _mm512_permutex2var_ps(square[n / 2], n % 2 == 0 ? low : high,
                                            square[n / 2 + kLanes / 2]);
        std::copy_n(mixed, kLanes, square);
      }
#pragma GCC unroll 16
      for (int64_t n = 0; n < kLanes; ++n)
        _mm512_store_ps(to.data + (j + n) * to.row + i, square[n]);
    }
  }
  return to;
}

/// Writes the sums `from` to their place, or adds them to what is there.
template <typename Element>
LOWTIDE_AVX512 void unpack(Matrices<float> from, int64_t rows, int64_t columns,
                           Matrices<Element> to, bool adds = false) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Element *place = to.data + i * to.row + j;
      __m512 sums = _mm512_load_ps(from.data + i * from.row + j);
      store(place, columns - j, adds ? sums + load(place, columns - j) : sums);
    }
  }
}

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_CPU_BLOCKS_H
