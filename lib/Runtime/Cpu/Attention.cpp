//===- Attention.cpp - Fused attention over oneDNN's block products -------===//
//
// Scores exist a block at a time. Forward keeps a running maximum and sum for
// each query, and backward makes the probabilities again from the logarithm of
// the final sum. Backward sums the transposes of the keys' and values' gradients,
// so that no block of scores has to be transposed.
//
// For bf16, the probabilities and their gradients are rounded for the products,
// and the queries' gradient after each 512 keys. PyTorch rounds those too.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Attention.h"

#include <bit>
#include <cmath>
#include <cstdlib>
#include <numbers>

using namespace lowtide::runtime;

static constexpr int64_t kQueries = 96;

template <typename Element>
int64_t Attention<Element>::countTasks() const {
  return heads * ((queries + kQueries - 1) / kQueries);
}

#ifdef __x86_64__
#include "Blocks.h"

namespace {

/// One thread's blocks.
struct Scratch {
  Block scores, slopes, rounded, spare, sums, queries, turnedQueries, keys, turnedKeys;
  Block turnedValues, keySums, valueSums;
};

/// Within two units in the last place. What would be subnormal is zero.
LOWTIDE_AVX512 inline __m512 exponential(__m512 x) {
  __m512 power = _mm512_roundscale_ps(x * std::numbers::log2e_v<float>, _MM_FROUND_TO_NEAREST_INT);
  // ln 2 in two parts, of which the first multiplies exactly.
  __m512 rest = _mm512_fnmadd_ps(power, _mm512_set1_ps(0.693359375F), x);
  rest = _mm512_fnmadd_ps(power, _mm512_set1_ps(-2.12194440e-4F), rest);
  __m512 sum = _mm512_set1_ps(1.F / 5040);
#pragma GCC unroll 7
  for (float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F})
    sum = _mm512_fmadd_ps(sum, rest, _mm512_set1_ps(term));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-87), _CMP_NLT_UQ), sum,
                                power);
}

/// Replaces each score by `exp(score - shift)`. Returns their sum.
LOWTIDE_AVX512 float exponentiate(float *row, int64_t count, float shift) {
  __m512 sum = _mm512_setzero_ps();
  for (int64_t j = 0; j < count; j += kLanes) {
    __m512 weight = exponential(_mm512_load_ps(row + j) - shift);
    _mm512_store_ps(row + j, weight);
    sum += weight;
  }
  return _mm512_reduce_add_ps(sum);
}

LOWTIDE_AVX512 void rescale(float *row, int64_t count, float factor) {
  for (int64_t j = 0; j < count; j += kLanes)
    _mm512_store_ps(row + j, _mm512_load_ps(row + j) * factor);
}

template <typename Element>
LOWTIDE_AVX512 float dot(const Element *a, const Element *b, int64_t count) {
  __m512 sum = _mm512_setzero_ps();
  for (int64_t j = 0; j < count; j += kLanes)
    sum += load(a + j, count - j) * load(b + j, count - j);
  return _mm512_reduce_add_ps(sum);
}

/// What turns the products of one query with a block of keys into its scores.
template <typename Element>
struct Scoring {
  float scale;
  int64_t seen; ///< The later keys are hidden.
  const Element *mask;

  LOWTIDE_AVX512 __m512 apply(const float *products, int64_t j) const {
    __m512 score = _mm512_load_ps(products + j) * scale;
    if (mask)
      score += load(mask + j, seen - j);
    return j + kLanes <= seen
               ? score
               : _mm512_mask_mov_ps(_mm512_set1_ps(-INFINITY), firstLanes(seen - j), score);
  }
};

/// Works on one block of queries and keys at a time.
template <typename Element>
class Blocks {
public:
  explicit Blocks(const Attention<Element> &task)
      : task(task), width(task.width), words(pad(width) / kPer), scratch(getScratch()),
        scores(scratch.scores.shape(kQueries, kKeys)), sums(scratch.sums.shape(kQueries, width)) {}

  LOWTIDE_AVX512 void forward(int64_t ofHead, int64_t first) {
    placeQueries(ofHead, first);
    Matrices<float> queries = packQueries(task.query, scratch.queries);
    float maxima[kQueries], totals[kQueries] = {};
    std::ranges::fill(maxima, -INFINITY);
    for (left = 0; left < countSeenKeys(); left += kKeys) {
      // A sum is made in parts, and those must not depend on the other queries of the block.
      auto seen = static_cast<int64_t>(std::bit_ceil<uint64_t>(countSeenKeys() - left));
      columns = std::min({kKeys, task.keys - left, seen});
      multiplyAlongWidth(queries, turnKeys(task.key, scratch.turnedKeys), scores);
      for (int64_t i = 0; i < rows; ++i) {
        float *row = scores.at(i, 0).data, most = std::max(maxima[i], finishScores(i, row));
        float decay = left > 0 && most > maxima[i] ? std::exp(maxima[i] - most) : 1;
        totals[i] =
            totals[i] * decay + exponentiate(row, pad(columns), most == -INFINITY ? 0 : most);
        maxima[i] = most;
        if (decay != 1)
          rescale(sums.at(i, 0).data, width, decay);
      }
      multiplyAlongKeys(scores, packKeys(task.value), /*adds=*/left > 0);
    }
    for (int64_t i = 0; i < rows; ++i) {
      rescale(sums.at(i, 0).data, width, totals[i] == 0 ? 1 : 1 / totals[i]);
      if (task.logSums.data)
        *task.logSums.at(top + i, 0, head).data =
            totals[i] == 0 ? 0 : maxima[i] + std::log(totals[i]);
    }
    if (task.output.data)
      unpack(sums, rows, width, task.output.at(top, 0, head));
  }

  /// All that the block of keys from `first` adds to the gradients.
  LOWTIDE_AVX512 void backward(Matrices<const Element> tangent,
                               const Attention<Element>::Gradients &gradients, int64_t first) {
    left = first;
    int64_t all = columns = std::min(kKeys, task.keys - left);
    Matrices<float> turnedKeys = turnKeys(task.key, scratch.turnedKeys), keys = packKeys(task.key);
    Matrices<float> turnedValues = turnKeys(task.value, scratch.turnedValues);
    Matrices<float> slopes = scratch.slopes.shape(kQueries, kKeys);
    Matrices<float> keySums = clear(scratch.keySums), valueSums = clear(scratch.valueSums);
    for (int64_t index = 0, blocks = task.countTasks() / task.heads; index < task.countTasks();
         ++index) {
      placeQueries(index / blocks, index % blocks * kQueries);
      columns = std::min(all, countSeenKeys() - left);
      if (columns <= 0)
        continue;
      multiplyAlongWidth(packQueries(task.query, scratch.queries), turnedKeys, scores);
      multiplyAlongWidth(packQueries(tangent, scratch.queries), turnedValues, slopes);
      for (int64_t i = 0; i < rows; ++i)
        passSoftmax(i, scores.at(i, 0).data, slopes.at(i, 0).data,
                    dot<Element>(tangent.at(top + i, 0, head).data,
                                 task.output.at(top + i, 0, head).data, width));
      if (gradients.value.data)
        addAlongQueries(tangent, scores, valueSums);
      if (gradients.key.data)
        addAlongQueries(task.query, slopes, keySums);
      if (gradients.query.data) {
        multiplyAlongKeys(slopes, keys, /*adds=*/false);
        unpack(sums, rows, width, gradients.query.at(top, 0, head), /*adds=*/left > 0);
      }
    }
    for (auto [turned, to] : {std::pair(keySums, gradients.key), {valueSums, gradients.value}})
      if (to.data)
        unpack(transpose(turned, width, all, scratch.spare.shape(kKeys, width)), all, width,
               to.at(left, 0));
  }

  static constexpr int64_t kPer = kPerWord<Element>, kKeys = 256 * kPer;

private:
  static Scratch &getScratch() {
    thread_local Scratch scratch;
    return scratch;
  }

  void placeQueries(int64_t ofHead, int64_t first) {
    head = ofHead;
    top = first;
    rows = std::min(kQueries, task.queries - top);
  }

  int64_t countSeenKeys() const {
    return task.isCausal ? std::min(task.keys, task.firstQuery + top + rows) : task.keys;
  }

  Matrices<float> clear(Block &block) const {
    Matrices<float> turned = block.shape(width, kKeys);
    for (int64_t i = 0; i < width; ++i)
      std::fill_n(turned.at(i, 0).data, pad(columns), 0.F);
    return turned;
  }

  Matrices<float> packQueries(Matrices<const Element> from, Block &to) const {
    return packLeft<Element>(from.at(top, 0, head), rows, width, to.shape(kQueries, words));
  }

  Matrices<float> packKeys(Matrices<const Element> from) const {
    return packRight<Element>(from.at(left, 0), columns, width,
                              scratch.keys.shape(kKeys / kPer, width));
  }

  Matrices<float> turnKeys(Matrices<const Element> from, Block &to) const {
    Matrices<float> plain =
        packLeft<Element>(from.at(left, 0), columns, width, scratch.spare.shape(kKeys, words));
    return transpose(plain, pad(columns), (width + kPer - 1) / kPer, to.shape(words, kKeys));
  }

  void multiplyAlongWidth(Matrices<float> queries, Matrices<float> turned,
                          Matrices<float> result) const {
    task.multiply({pad(rows), pad(columns), (width + kPer - 1) / kPer * kPer, queries, turned,
                   result, false});
  }

  /// Into `sums`.
  void multiplyAlongKeys(Matrices<float> weights, Matrices<float> keys, bool adds) const {
    if (kPer > 1)
      weights = packLeft<Element>(weights.read(), rows, columns,
                                  scratch.rounded.shape(kQueries, kKeys / kPer));
    task.multiply({pad(rows), width, pad(columns), weights, keys, sums, adds});
  }

  /// Adds the transpose of `from` times `weights` to `result`.
  void addAlongQueries(Matrices<const Element> from, Matrices<float> weights,
                       Matrices<float> result) const {
    Matrices<float> plain = packRight<Element>(from.at(top, 0, head), rows, width,
                                               scratch.spare.shape(kQueries, width));
    Matrices<float> turned = transpose(plain, pad(rows) / kPer, width,
                                       scratch.turnedQueries.shape(width, kQueries / kPer));
    if (kPer > 1)
      weights = packRight<Element>(weights.read(), rows, columns,
                                   scratch.rounded.shape(kQueries / kPer, kKeys));
    task.multiply({width, pad(columns), pad(rows), turned, weights, result, true});
  }

  Scoring<Element> getScoring(int64_t i) const {
    return {task.scale,
            std::min(columns, task.isCausal ? task.firstQuery + top + i + 1 - left : kKeys),
            task.mask.at(top + i, left, head).data};
  }

  /// Turns the products of query `i` into its scores, and returns their maximum.
  LOWTIDE_AVX512 float finishScores(int64_t i, float *row) const {
    const Scoring<Element> scoring = getScoring(i);
    __m512 most = _mm512_set1_ps(-INFINITY);
    for (int64_t j = 0, end = pad(columns); j < end; j += kLanes) {
      __m512 score = scoring.apply(row, j);
      _mm512_store_ps(row + j, score);
      most = _mm512_max_ps(most, score);
    }
    return _mm512_reduce_max_ps(most);
  }

  /// Turns the products of query `i` into probabilities, and the gradients of those, whose weighted
  /// mean is `mean`, into the gradients of the products.
  LOWTIDE_AVX512 void passSoftmax(int64_t i, float *row, float *slopes, float mean) const {
    const Scoring<Element> scoring = getScoring(i);
    float logSum = *task.logSums.at(top + i, 0, head).data;
    for (int64_t j = 0, end = pad(columns); j < end; j += kLanes) {
      __m512 weight = exponential(scoring.apply(row, j) - logSum);
      _mm512_store_ps(row + j, weight);
      _mm512_store_ps(slopes + j, weight * (_mm512_load_ps(slopes + j) - mean) * scoring.scale);
    }
  }

  const Attention<Element> &task;
  int64_t width, words;
  Scratch &scratch;
  Matrices<float> scores, sums;
  int64_t head = 0, top = 0, rows = 0, left = 0, columns = 0; ///< The block in hand.
};

} // namespace

template <typename Element>
void Attention<Element>::forward(int64_t task) const {
  // Causal tasks grow with their position, so short and long ones take turns.
  int64_t blocks = countTasks() / heads, turn = task % blocks;
  Blocks(*this).forward(task / blocks,
                        kQueries * (turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2));
}

template <typename Element>
void Attention<Element>::backward(Matrices<const Element> tangent,
                                  const Gradients &gradients) const {
  for (int64_t left = 0; left < keys; left += Blocks<Element>::kKeys)
    Blocks(*this).backward(tangent, gradients, left);
}

bool lowtide::runtime::canAttend() { return __builtin_cpu_supports("avx512bf16"); }

#else

template <typename Element>
void Attention<Element>::forward(int64_t) const {
  std::abort();
}

template <typename Element>
void Attention<Element>::backward(Matrices<const Element>, const Gradients &) const {
  std::abort();
}

bool lowtide::runtime::canAttend() { return false; }

#endif

template struct lowtide::runtime::Attention<float>;
template struct lowtide::runtime::Attention<uint16_t>;
