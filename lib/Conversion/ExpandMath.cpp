//===- ExpandMath.cpp - Spell out the math that a target lacks ------------===//
//
// Kernels are never linked at run time, so they cannot call a math library.
// What the target has no instruction for becomes plain arithmetic here.
//
//===----------------------------------------------------------------------===//

#include "Constants.h"
#include "Polynomials.h"
#include "lowtide/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/StructuredOpsUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_EXPANDMATHPASS
#include "lowtide/Conversion/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;

/// Whether `value` is a bf16, or plain arithmetic on those. A CPU passes on the payload of an
/// operand's NaN, or makes one with none. So the low half of this value's NaN would be zero. A GPU
/// sets all its bits.
static bool comesFromBfloat(Value value, int depth = 4) {
  Operation *op = value.getDefiningOp();
  if (auto widening = dyn_cast_or_null<arith::ExtFOp>(op))
    return getElementTypeOrSelf(widening.getIn()).isBF16();
  if (APFloat number(0.0); matchPattern(value, m_ConstantFloat(&number)))
    return !number.isNaN();
  return depth > 0 &&
         isa_and_present<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp, arith::NegFOp,
                         vector::BroadcastOp>(op) &&
         llvm::all_of(op->getOperands(),
                      [&](Value each) { return comesFromBfloat(each, depth - 1); });
}

/// Rounds to the nearest bf16, and ties to even. Upstream's expansion chooses a NaN after it has
/// narrowed the bits, so widening them again, as the next op of a kernel does, would not cancel.
static void roundToBfloat(arith::TruncFOp op, bool keepsPayloads, RewriterBase &rewriter) {
  if (!getElementTypeOrSelf(op.getIn()).isF32() || !getElementTypeOrSelf(op.getType()).isBF16() ||
      op.getRoundingmode())
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value x = op.getIn();
  tide::Constants constants{b, x};
  auto word = [&](uint32_t number) { return constants.integer(APInt(32, number)); };
  Value bits = arith::BitcastOp::create(b, constants.like(b.getI32Type()), x);
  Value isOdd = arith::AndIOp::create(b, arith::ShRUIOp::create(b, bits, word(16)), word(1));
  Value rounded = arith::AddIOp::create(b, arith::AddIOp::create(b, bits, word(0x7fff)), isOdd);
  if (!keepsPayloads || !comesFromBfloat(x)) { // Or a NaN's low half could carry into its sign.
    Value isNaN = arith::CmpFOp::create(b, arith::CmpFPredicate::UNO, x, x);
    rounded = arith::SelectOp::create(b, isNaN, word(0x7fc00000), rounded);
  }
  Value high = arith::TruncIOp::create(b, constants.like(b.getI16Type()),
                                       arith::ShRUIOp::create(b, rounded, word(16)));
  rewriter.replaceOp(op, arith::BitcastOp::create(b, op.getType(), high));
}

/// Moves bf16 as integers, so that no value of that type is left. LLVM would move some in f32, and
/// call a routine to round them again.
template <typename Op>
static LogicalResult moveAsIntegers(Op op, PatternRewriter &rewriter) {
  if (!getElementTypeOrSelf(op.getType()).isBF16())
    return failure();
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  auto getBitsType = [&](Value value) { return tide::Constants{b, value}.like(b.getI16Type()); };
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
    return getElementTypeOrSelf(operand).isBF16()
               ? arith::BitcastOp::create(b, getBitsType(operand), operand)
               : operand;
  });
  Operation *moved = clone(rewriter, op.getOperation(), getBitsType(op.getResult()), operands);
  rewriter.replaceOpWithNewOp<arith::BitcastOp>(op, op.getType(), moved->getResult(0));
  return success();
}

namespace {

struct ExpandMathPass : tide::impl::ExpandMathPassBase<ExpandMathPass> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    tide::registerLoweringDialects(registry);
  }

  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    tide::populateSinePatterns(set);
    if (!nativeTranscendentals)
      tide::populatePolynomialPatterns(set);
    if (!nativeBfloat16) {
      arith::populateExpandBFloat16Patterns(set);
      set.add(moveAsIntegers<arith::SelectOp>).add(moveAsIntegers<vector::BroadcastOp>);
      arith::BitcastOp::getCanonicalizationPatterns(set, context);
    }
    patterns = std::move(set);
    return success();
  }

  void runOnOperation() override {
    IRRewriter rewriter(&getContext());
    if (!nativeBfloat16) // First, while a widening can still be told from other bits.
      getOperation()->walk([&](arith::TruncFOp op) {
        roundToBfloat(op, !op->getParentOfType<gpu::GPUModuleOp>(), rewriter);
      });
    if (failed(applyPatternsGreedily(getOperation(), patterns)))
      signalPassFailure();
  }

  FrozenRewritePatternSet patterns;
};

} // namespace
