#include "lowtide/Runtime/BfloatProduct.h"

#include <bit>
#include <cmath>
#include <gtest/gtest.h>
#include <random>

using namespace lowtide::runtime;

namespace {

/// Small whole numbers, so that every order of summing gives the same result.
struct Operand {
  Operand(std::mt19937 &random, int64_t batches, int64_t rows, int64_t columns, bool transposed)
      : values(batches * (rows + 1) * (columns + 1)) {
    for (float &value : values)
      value = static_cast<float>(random() % 7) - 3;
    view = {values.data(), transposed ? 1 : columns + 1, transposed ? rows + 1 : 1,
            (rows + 1) * (columns + 1)};
  }

  std::vector<float> values;
  Matrices<float> view;
};

/// `operand` in bf16, which holds its small whole numbers exactly.
struct Halves {
  explicit Halves(const Operand &operand) {
    for (float value : operand.values)
      values.push_back(static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16));
    view = {values.data(), operand.view.row, operand.view.column, operand.view.batch};
  }

  std::vector<uint16_t> values;
  Matrices<uint16_t> view;
};

TEST(BfloatProduct, SumsInFp32AndRoundsOnceToEven) {
  std::mt19937 random(1);
  constexpr int64_t kSizes[] = {1, 5, 6, 16, 17, 130, 193, 257, 600};
  auto size = [&] { return kSizes[random() % std::size(kSizes)]; };
  for (int trial = 0; trial < 40; ++trial) {
    int64_t rows = size(), columns = size(), depth = size(), batches = 1 + trial % 3 / 2;
    Operand left(random, batches, rows, depth, random() % 2 == 0),
        right(random, batches, depth, columns, random() % 2 == 0),
        result(random, batches, rows, columns, random() % 2 == 0);
    bool adds = random() % 2 == 0;
    Halves a(left), b(right), c(result);
    auto compute = [&](int64_t i, int64_t j, int64_t batch) {
      float sum = adds ? *result.view.at(i, j, batch).data : 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += *left.view.at(i, k, batch).data * *right.view.at(k, j, batch).data;
      return sum;
    };
    BfloatProduct product{rows,
                          columns,
                          depth,
                          batches,
                          a.view.read(),
                          b.view.read(),
                          adds ? c.view.read() : Matrices<const uint16_t>(),
                          c.view};
    if (!product.isSupported())
      GTEST_SKIP() << "needs AVX2";
    std::vector<uint16_t> expected = c.values;
    for (int64_t n = 0; n < batches * rows * columns; ++n) {
      int64_t j = n % columns, i = n / columns % rows, batch = n / columns / rows;
      int exponent = 0;
      float digits = std::nearbyint(256 * std::frexp(compute(i, j, batch), &exponent));
      expected[c.view.at(i, j, batch).data - c.values.data()] =
          static_cast<uint16_t>(std::bit_cast<uint32_t>(std::ldexp(digits, exponent - 8)) >> 16);
    }
    product.run();
    ASSERT_EQ(c.values, expected) << rows << " by " << depth << " by " << columns;
  }
}

} // namespace
