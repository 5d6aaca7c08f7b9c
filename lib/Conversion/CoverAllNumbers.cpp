//===- CoverAllNumbers.cpp - Give eager's result for every number ---------===//
//
// LLVM leaves a cast out of range undefined, and MLIR's polynomial for `log` is
// wrong about subnormals. Training does reach such numbers, and a
// kernel must then give what PyTorch gives. So those ops are wrapped in
// arithmetic that keeps them within the range where they are right.
//
//===----------------------------------------------------------------------===//

#include "Constants.h"
#include "lowtide/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

namespace lowtide::tide {
#define GEN_PASS_DEF_COVERALLNUMBERSPASS
#include "lowtide/Conversion/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using tide::Constants;

namespace {

/// A float that its integer type cannot hold converts to poison, and LLVM may then give each reader
/// another value. This gives what PyTorch's own kernels do. They convert to at least 32 bits and
/// truncate. Beyond that range an x86 processor gives the least integer, and a GPU saturates.
Value convertAnyFloat(ImplicitLocOpBuilder &b, Operation *cast, bool saturates) {
  using arith::CmpFPredicate;
  Value x = cast->getOperand(0);
  if (getElementTypeOrSelf(x).getIntOrFloatBitWidth() < 32)
    x = arith::ExtFOp::create(b, Constants{b, x}.like(b.getF32Type()), x);
  Constants constants{b, x};
  Type type = cast->getResult(0).getType();
  unsigned bits = getElementTypeOrSelf(type).getIntOrFloatBitWidth() > 32 ? 64 : 32;
  Value limit = constants.real(std::ldexp(1.0, static_cast<int>(bits) - 1));
  Value beyond = constants.integer(APInt::getSignedMinValue(bits));
  if (saturates) {
    beyond = arith::SelectOp::create(b, arith::CmpFOp::create(b, CmpFPredicate::OGE, x, limit),
                                     constants.integer(APInt::getSignedMaxValue(bits)), beyond);
    if (bits == 32 && getElementTypeOrSelf(x).isF32())
      beyond = arith::SelectOp::create(b, arith::CmpFOp::create(b, CmpFPredicate::UNO, x, x),
                                       constants.integer(APInt::getZero(bits)), beyond);
  }
  Value fits = arith::CmpFOp::create(b, CmpFPredicate::OLT, math::AbsFOp::create(b, x), limit);
  Value whole =
      arith::SelectOp::create(b, fits, arith::FPToSIOp::create(b, beyond.getType(), x), beyond);
  return whole.getType() == type ? whole : arith::TruncIOp::create(b, type, whole);
}

/// The polynomial for `log` takes a subnormal for the least normal number, so it is scaled first.
Value takeAnyLogarithm(ImplicitLocOpBuilder &b, Value x) {
  Constants constants{b, x};
  Value isTiny = arith::CmpFOp::create(b, arith::CmpFPredicate::OLT, x, constants.real(0x1p-126));
  Value scaled =
      arith::SelectOp::create(b, isTiny, arith::MulFOp::create(b, x, constants.real(0x1p24)), x);
  Value excess =
      arith::SelectOp::create(b, isTiny, constants.real(std::log(0x1p24)), constants.real(0));
  return arith::SubFOp::create(b, math::LogOp::create(b, scaled), excess);
}

struct CoverAllNumbersPass : tide::impl::CoverAllNumbersPassBase<CoverAllNumbersPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk([&](Operation *op) {
      ImplicitLocOpBuilder b(op->getLoc(), op);
      Value replacement;
      if (isa<arith::FPToSIOp>(op))
        replacement = convertAnyFloat(b, op, saturates);
      else if (isa<math::LogOp>(op) && isPolynomial(op))
        replacement = takeAnyLogarithm(b, op->getOperand(0));
      if (replacement)
        IRRewriter(b).replaceOp(op, replacement);
    });
  }

  bool isPolynomial(Operation *op) const {
    return !nativeTranscendentals && getElementTypeOrSelf(op->getOperand(0)).isF32();
  }
};

} // namespace
