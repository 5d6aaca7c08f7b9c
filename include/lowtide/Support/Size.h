//===- Size.h - Static and symbolic sizes ---------------------------------===//
//
// A size is a polynomial with integer coefficients over the symbols s0, s1, ...
// of a graph. Every symbol is at least 1 and at most its declared bound. A product
// of symbols may have a tighter limit, as batch times length has.
// Polynomials are closed under what strides and reshapes need, and two of them
// are equal exactly when their normal forms are.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_SUPPORT_SIZE_H
#define LOWTIDE_SUPPORT_SIZE_H

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lowtide {

/// No size, stride or byte count of a valid graph is larger. Arithmetic on
/// sizes saturates far above it, so an overflow cannot pass for a valid size.
constexpr int64_t kMaxSize = int64_t{1} << 46;

/// Buffers start on, and are padded to, multiples of this many bytes.
constexpr int64_t kAlignment = 256;

constexpr int64_t alignUp(int64_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

int64_t saturatingAdd(int64_t a, int64_t b);
int64_t saturatingMul(int64_t a, int64_t b);

/// The most that a product of symbols may be.
struct ProductBound {
  std::vector<uint32_t> symbols; ///< They are sorted.
  int64_t most = 0;
};

/// A polynomial over a graph's symbols, kept in normal form. An integer converts to one.
class Size {
public:
  /// `coefficient` times the product of `symbols`, which are sorted.
  struct Term {
    std::vector<uint32_t> symbols;
    int64_t coefficient = 0;
    auto operator<=>(const Term &) const = default;
  };

  Size(int64_t value = 0) : constant(value) {}
  Size(int64_t constant, std::vector<Term> terms);
  static Size symbol(uint32_t index) { return {0, {Term{{index}, 1}}}; }

  bool isStatic() const { return terms.empty(); }
  int64_t getConstant() const { return constant; }
  const std::vector<Term> &getTerms() const { return terms; }
  /// One more than the highest symbol index that appears.
  uint64_t getNumSymbols() const;

  int64_t evaluate(std::span<const int64_t> symbols) const;
  /// A value that this never exceeds while each symbol, and each of `products`, is within its
  /// bound.
  int64_t upperBound(std::span<const int64_t> bounds,
                     std::span<const ProductBound> products = {}) const;
  /// Whether this is provably at most `other`, whatever the symbols are.
  bool isAtMost(const Size &other) const;

  /// Long division: a quotient and a remainder with `*this == q * divisor + r`.
  std::pair<Size, Size> divide(const Size &divisor) const;
  /// The quotient, if the division leaves no remainder.
  std::optional<Size> divideExactly(const Size &divisor) const;

  std::string str() const;

  friend Size operator+(const Size &a, const Size &b);
  friend Size operator*(const Size &a, const Size &b);
  friend Size operator-(const Size &a, const Size &b) { return a + b * -1; }
  Size &operator+=(const Size &other) { return *this = *this + other; }
  Size &operator*=(const Size &other) { return *this = *this * other; }
  /// An arbitrary total order, for use as a key. See `isAtMost` for magnitude.
  auto operator<=>(const Size &) const = default;

private:
  std::vector<Term> allTerms() const;

  int64_t constant = 0;
  std::vector<Term> terms; // Highest degree first; none is constant or zero.
};

} // namespace lowtide

#endif // LOWTIDE_SUPPORT_SIZE_H
