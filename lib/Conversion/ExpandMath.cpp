//===- ExpandMath.cpp - Spell out the math that a target lacks ------------===//
//
// Kernels are never linked at run time, so they cannot call a math library.
// What the target has no instruction for becomes plain arithmetic here.
//
//===----------------------------------------------------------------------===//

#include "Polynomials.h"
#include "lowtide/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_EXPANDMATHPASS
#include "lowtide/Conversion/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;

namespace {

struct ExpandMathPass : tide::impl::ExpandMathPassBase<ExpandMathPass> {
  using Base::Base;

  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    if (!nativeTranscendentals)
      tide::populatePolynomialPatterns(set);
    if (!nativeBfloat16)
      arith::populateExpandBFloat16Patterns(set);
    patterns = std::move(set);
    return success();
  }

  void runOnOperation() override {
    if (failed(applyPatternsGreedily(getOperation(), patterns)))
      signalPassFailure();
  }

  FrozenRewritePatternSet patterns;
};

} // namespace
