//===- Polynomials.cpp - Transcendental functions as arithmetic -----------===//
//
// MLIR's polynomials serve for all but the two functions that training spends
// its time in. Its `erf` selects every coefficient from three, and its `exp` has
// no subnormal results. The coefficients here minimize the largest relative
// error, and were found by Lawson's algorithm.
//
//===----------------------------------------------------------------------===//

#include "Polynomials.h"
#include "Constants.h"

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
    return !llvm::is_contained({"math.rsqrt", "math.exp", "math.erf"}, name);
  });
}
