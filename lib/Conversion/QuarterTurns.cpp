//===- QuarterTurns.cpp - Reduce an angle for a sine or a cosine ----------===//
//
// Taking a multiple of π/2 from an angle cancels its leading digits, so π must
// have as many more. Three floats hold enough for a small angle, as Cody and
// Waite showed. A large one takes the integer method of Payne and Hanek, behind
// a branch. Either way a lane's result depends on its own angle alone.
//
//===----------------------------------------------------------------------===//

#include "QuarterTurns.h"
#include "Constants.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <limits>
#include <numbers>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static QuarterTurns splitSmall(ImplicitLocOpBuilder &b, Value angle) {
  Constants constants{b, angle};
  Value rounder = constants.real(0x1.8p23); // Adding it leaves the count in the low bits.
  Value biased = math::FmaOp::create(b, angle, constants.real(2 / std::numbers::pi), rounder);
  Value count = arith::SubFOp::create(b, biased, rounder);
  for (double part : {0x1.921fb4p0, 0x1.4442dp-24, 0x1.84698ap-48})
    angle = math::FmaOp::create(b, count, constants.real(-part), angle);
  return {.count = arith::BitcastOp::create(b, constants.like(b.getI32Type()), biased),
          .rest = angle};
}

/// Returns `angle` times 2/π, modulo 4, as an i64 with 62 bits after the point. The exponent picks
/// 96 bits of 2/π. Earlier ones would add only whole turns, and later ones too little to matter.
static Value countQuarterTurns(ImplicitLocOpBuilder &b, Value angle) {
  static constexpr uint32_t kTwoOverPi[] = {0,          0xa2f9836e, 0x4e441529, 0xfc2757d1,
                                            0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab};
  constexpr uint32_t kExponentOfFirstBit = 120, kLastStart = 4;
  Constants constants{b, angle};
  auto word = [&](uint32_t number) { return constants.integer(APInt(32, number)); };
  auto widen = [&](Value x) -> Value {
    return arith::ExtUIOp::create(b, constants.like(b.getI64Type()), x);
  };
  Value bits = arith::BitcastOp::create(b, constants.like(b.getI32Type()), angle);
  Value mantissa = widen(
      arith::OrIOp::create(b, arith::AndIOp::create(b, bits, word(0x7fffff)), word(0x800000)));
  Value first = arith::SubIOp::create(b, arith::ShRUIOp::create(b, bits, word(23)),
                                      word(kExponentOfFirstBit));
  auto pick = [&](uint32_t ahead) {
    Value picked = word(kTwoOverPi[ahead]);
    for (uint32_t start = 1; start <= kLastStart; ++start)
      picked = arith::SelectOp::create(
          b, arith::CmpIOp::create(b, arith::CmpIPredicate::sge, first, word(32 * start)),
          word(kTwoOverPi[start + ahead]), picked);
    return picked;
  };
  Value left = arith::AndIOp::create(b, first, word(31));
  Value right = arith::SubIOp::create(b, word(31), left), next = pick(0);
  SmallVector<Value> products;
  for (uint32_t ahead : {1U, 2U, 3U}) {
    Value high = arith::ShLIOp::create(b, std::exchange(next, pick(ahead)), left);
    Value low = arith::ShRUIOp::create(b, arith::ShRUIOp::create(b, next, word(1)), right);
    products.push_back(
        arith::MulIOp::create(b, mantissa, widen(arith::OrIOp::create(b, high, low))));
  }
  Value half = constants.integer(APInt(64, 32));
  Value sum = arith::AddIOp::create(b, arith::ShLIOp::create(b, products[0], half), products[1]);
  return arith::AddIOp::create(b, sum, arith::ShRUIOp::create(b, products[2], half));
}

static QuarterTurns splitLarge(ImplicitLocOpBuilder &b, Value angle) {
  Constants constants{b, angle};
  auto wide = [&](uint64_t number) { return constants.integer(APInt(64, number)); };
  auto takeWord = [&](Value x, uint64_t lowest) -> Value {
    return arith::TruncIOp::create(b, constants.like(b.getI32Type()),
                                   arith::ShRUIOp::create(b, x, wide(lowest)));
  };
  Value turns = countQuarterTurns(b, angle);
  // Read with a sign, the fraction is the distance from the nearest count. It is converted in two
  // words, since few processors convert a vector of i64.
  Type real = constants.like(b.getF64Type());
  Value high = arith::SIToFPOp::create(b, real, takeWord(turns, 30));
  Value low = arith::SIToFPOp::create(
      b, real, takeWord(arith::AndIOp::create(b, turns, wide((1U << 30U) - 1)), 0));
  Constants doubles{b, high};
  Value fraction = math::FmaOp::create(b, high, doubles.real(0x1p30), low);
  Value rest = arith::MulFOp::create(b, fraction, doubles.real(std::numbers::pi * 0x1p-63));
  return {.count = takeWord(arith::AddIOp::create(b, turns, wide(uint64_t{1} << 61U)), 62),
          .rest = arith::TruncFOp::create(b, angle.getType(), rest)};
}

QuarterTurns tide::splitIntoQuarterTurns(ImplicitLocOpBuilder &b, Value angle) {
  using enum arith::CmpFPredicate;
  constexpr double kLargestSmall = 1e5, kInfinity = std::numeric_limits<double>::infinity();
  Constants constants{b, angle};
  Value isLarge =
      arith::AndIOp::create(b, arith::CmpFOp::create(b, OGT, angle, constants.real(kLargestSmall)),
                            arith::CmpFOp::create(b, OLT, angle, constants.real(kInfinity)));
  Value isAnyLarge = isLarge;
  if (isa<VectorType>(angle.getType()))
    isAnyLarge = vector::ReductionOp::create(b, vector::CombiningKind::OR, isLarge);
  QuarterTurns small = splitSmall(b, angle);
  auto mend = [&](OpBuilder &builder, Location loc) {
    ImplicitLocOpBuilder inner(loc, builder);
    QuarterTurns large = splitLarge(inner, angle);
    Value count = arith::SelectOp::create(inner, isLarge, large.count, small.count);
    Value rest = arith::SelectOp::create(inner, isLarge, large.rest, small.rest);
    scf::YieldOp::create(inner, ValueRange{count, rest});
  };
  auto keep = [&](OpBuilder &inner, Location loc) {
    scf::YieldOp::create(inner, loc, ValueRange{small.count, small.rest});
  };
  auto branch = scf::IfOp::create(b, isAnyLarge, mend, keep);
  return {.count = branch.getResult(0), .rest = branch.getResult(1)};
}
