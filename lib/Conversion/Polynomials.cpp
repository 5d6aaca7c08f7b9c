//===- Polynomials.cpp - Transcendental functions as arithmetic -----------===//
//
// MLIR's polynomials serve for all but the two functions that training spends
// its time in. Its `erf` selects every coefficient from three, and its `exp` has
// no subnormal results. The coefficients here minimize the largest relative
// error, and were found by Lawson's algorithm.
//
// MLIR's sine and cosine lose digits as the angle grows, and a rotary embedding's
// angles reach millions. Those here have the coefficients of Cephes.
//
//===----------------------------------------------------------------------===//

#include "Polynomials.h"
#include "Constants.h"
#include "QuarterTurns.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"

#include <numbers>

using namespace mlir;
using namespace lowtide::tide;

/// The highest coefficient comes first.
static Value evaluate(ImplicitLocOpBuilder &b, Value x, ArrayRef<double> coefficients) {
  Constants constants{b, x};
  Value sum = constants.real(coefficients.front());
  for (double coefficient : coefficients.drop_front())
    sum = math::FmaOp::create(b, sum, x, constants.real(coefficient));
  return sum;
}

/// A NaN passes, and each side is still one instruction.
static Value clamp(ImplicitLocOpBuilder &b, Value x, double low, double high) {
  using enum arith::CmpFPredicate;
  for (auto [beyond, number] : {std::pair(OLT, low), std::pair(OGT, high)}) {
    Value limit = Constants{b, x}.real(number);
    x = arith::SelectOp::create(b, arith::CmpFOp::create(b, beyond, x, limit), limit, x);
  }
  return x;
}

/// This is 2ⁿ exp(x - n ln 2), within one unit in the last place. The power is applied in two
/// halves, so that a result overflows or becomes subnormal as it should. At the lower limit both
/// halves are zero, which spares a masked score the slow path of an underflow.
static Value expandExp(ImplicitLocOpBuilder &b, Value x) {
  // Adding this leaves n in the low bits, with the exponent's bias once for each half.
  constexpr double kRounder = 0x1.8p23 + 2 * 127;
  constexpr double kExactPartOfLn2 = 0x1.63p-1;
  Constants constants{b, x};
  x = clamp(b, x, -176, 89);
  Value biased =
      math::FmaOp::create(b, x, constants.real(std::numbers::log2e), constants.real(kRounder));
  Value power = arith::SubFOp::create(b, biased, constants.real(kRounder));
  for (double part : {kExactPartOfLn2, std::numbers::ln2 - kExactPartOfLn2})
    x = math::FmaOp::create(b, power, constants.real(-part), x);
  Value result =
      evaluate(b, x, {0.00138145604, 0.00836873613, 0.041668389, 0.166665211, 0.49999994, 1, 1});
  Value both = arith::BitcastOp::create(b, constants.like(b.getI32Type()), biased);
  Value first = arith::ShRUIOp::create(b, both, constants.integer(APInt(32, 1)));
  for (Value half : {first, Value(arith::SubIOp::create(b, both, first))}) {
    Value bits = arith::ShLIOp::create(b, half, constants.integer(APInt(32, 23)));
    result = arith::MulFOp::create(b, result, arith::BitcastOp::create(b, x.getType(), bits));
  }
  return result;
}

/// A quotient of two polynomials, within 4e-7. It is exactly one at the limit.
static Value expandErf(ImplicitLocOpBuilder &b, Value x) {
  constexpr double kLimit = 3.62415;
  x = clamp(b, x, -kLimit, kLimit);
  Value square = arith::MulFOp::create(b, x, x);
  Value above = evaluate(
      b, square,
      {2.05007154e-06, 0.00028488363, 0.00376567361, 0.0527488962, 0.190407842, 1.12837911});
  Value below = evaluate(b, square,
                         {3.8091599e-05, 0.00116254855, 0.0149693303, 0.114109673, 0.502077281, 1});
  return arith::DivFOp::create(b, arith::MulFOp::create(b, x, above), below);
}

/// Within two units in the last place for every angle. A cosine is the sine a quarter turn on.
template <bool IsCosine>
static Value expandSine(ImplicitLocOpBuilder &b, Value x) {
  Constants constants{b, x};
  auto word = [&](uint32_t number) { return constants.integer(APInt(32, number)); };
  auto [turns, rest] = splitIntoQuarterTurns(b, math::AbsFOp::create(b, x));
  if (IsCosine)
    turns = arith::AddIOp::create(b, turns, word(1));
  Value square = arith::MulFOp::create(b, rest, rest);
  Value odd = evaluate(b, square, {-1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1});
  Value sine = math::FmaOp::create(b, arith::MulFOp::create(b, rest, square), odd, rest);
  Value cosine = evaluate(b, square, {2.443315712e-5, -1.388731625e-3, 4.166664568e-2, -0.5, 1});
  Value isOdd = arith::TruncIOp::create(b, constants.like(b.getI1Type()), turns);
  Value bits =
      arith::BitcastOp::create(b, turns.getType(), arith::SelectOp::create(b, isOdd, cosine, sine));
  Value sign = arith::ShLIOp::create(b, turns, word(30));
  if (!IsCosine)
    sign = arith::XOrIOp::create(b, sign, arith::BitcastOp::create(b, turns.getType(), x));
  bits = arith::XOrIOp::create(b, bits, arith::AndIOp::create(b, sign, word(0x80000000)));
  return arith::BitcastOp::create(b, x.getType(), bits);
}

template <typename Op, Value (*Expand)(ImplicitLocOpBuilder &, Value)>
static LogicalResult replace(Op op, PatternRewriter &rewriter) {
  if (!getElementTypeOrSelf(op.getType()).isF32())
    return failure();
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  rewriter.replaceOp(op, Expand(b, op.getOperand()));
  return success();
}

void lowtide::tide::populatePolynomialPatterns(RewritePatternSet &patterns) {
  patterns.add(replace<math::ExpOp, expandExp>).add(replace<math::ErfOp, expandErf>);
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef name) {
    return !llvm::is_contained({"math.rsqrt", "math.exp", "math.erf", "math.sin", "math.cos"},
                               name);
  });
}

void lowtide::tide::populateSinePatterns(RewritePatternSet &patterns) {
  patterns.add(replace<math::SinOp, expandSine<false>>).add(replace<math::CosOp, expandSine<true>>);
}
