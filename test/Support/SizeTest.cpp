#include "lowtide/Support/Size.h"

#include <gtest/gtest.h>
#include <random>

using namespace lowtide;

namespace {

const Size s0 = Size::symbol(0), s1 = Size::symbol(1);

TEST(Size, HasOneNormalForm) {
  EXPECT_EQ((s0 + 1) * (s0 - 1), s0 * s0 - 1);
  EXPECT_EQ((s1 * s0 * 2 - s1 - 3).str(), "2 * s0 * s1 - s1 - 3");
  EXPECT_TRUE((s0 - s0).isStatic());
}

TEST(Size, DividesPolynomials) {
  EXPECT_EQ(((s0 - 1) * s1 * 8).divideExactly((s0 - 1) * 2), s1 * 4);
  EXPECT_EQ((s0 * 6).divideExactly(4), std::nullopt);
  EXPECT_EQ(s0.divideExactly(s1), std::nullopt);
  EXPECT_EQ(s0.divideExactly(0), std::nullopt);
}

TEST(Size, SaturatesInsteadOfOverflowing) {
  EXPECT_GT((Size(kMaxSize) * kMaxSize * kMaxSize).getConstant(), kMaxSize);
}

TEST(Size, BoundsOnProductsHoldAtEveryValue) {
  const std::vector<int64_t> bounds{12, 20};
  const std::vector<ProductBound> products{{{0, 1}, 24}};
  EXPECT_EQ((s0 * s1 * 4 + s1).upperBound(bounds, products), 4 * 24 + 20);
  EXPECT_EQ((s0 * s1 * s1).upperBound(bounds, products), 24 * 20);
  for (const Size &size : {s0 * (s1 - 1), s0 * s0 * s1 - s1 * 3, s0 * s0, s1 * 30 - s0 * s1})
    for (int64_t a = 1; a <= bounds[0]; ++a)
      for (int64_t b = 1; b <= bounds[1] && a * b <= 24; ++b)
        EXPECT_LE(size.evaluate(std::vector{a, b}), size.upperBound(bounds, products));
}

TEST(Size, ProofsHoldAtEveryValue) {
  std::mt19937 random(0);
  auto pick = [&] {
    auto small = [&] { return static_cast<int64_t>(random() % 7) - 2; };
    return s0 * s1 * small() + s0 * small() + s1 * small() + small();
  };
  const std::vector<int64_t> bounds = {5, 4};
  for (int round = 0; round < 300; ++round) {
    Size a = pick(), b = pick();
    auto [quotient, remainder] = a.divide(b);
    EXPECT_EQ(quotient * b + remainder, a);
    for (int64_t point = 0; point < 20; ++point) {
      std::vector<int64_t> values = {1 + point % 5, 1 + point / 5};
      EXPECT_LE(a.evaluate(values), a.upperBound(bounds));
      EXPECT_TRUE(!a.isAtMost(b) || a.evaluate(values) <= b.evaluate(values));
    }
  }
}

} // namespace
