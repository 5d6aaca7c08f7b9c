//===- ConvertToLLVM.cpp - From loops to the LLVM dialect -----------------===//

#include "lowtide/Conversion/Passes.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVMPass.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MemRefToLLVM/MemRefToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;
using namespace lowtide;

void tide::registerLoweringDialects(DialectRegistry &registry) {
  registry.insert<arith::ArithDialect, cf::ControlFlowDialect, func::FuncDialect, gpu::GPUDialect,
                  LLVM::LLVMDialect, math::MathDialect, memref::MemRefDialect, NVVM::NVVMDialect,
                  scf::SCFDialect, ub::UBDialect, vector::VectorDialect>();
}

namespace {

/// Spells out what the target lacks, since kernels are never linked at run time.
struct ExpandMathPass : PassWrapper<ExpandMathPass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ExpandMathPass)

  explicit ExpandMathPass(tide::NativeOps native) : native(native) {}

  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    if (!native.transcendentals)
      populateMathPolynomialApproximationPatterns(
          set, [](StringRef name) { return name != "math.rsqrt"; });
    if (!native.bfloat16)
      arith::populateExpandBFloat16Patterns(set);
    patterns = std::move(set);
    return success();
  }

  void runOnOperation() override {
    if (failed(applyPatternsGreedily(getOperation(), patterns)))
      signalPassFailure();
  }

  tide::NativeOps native;
  FrozenRewritePatternSet patterns;
};

} // namespace

LogicalResult tide::convertToLLVM(LoweredGraph &lowered, Target target, NativeOps native) {
  MLIRContext *context = lowered.container->getContext();
  DialectRegistry registry;
  arith::registerConvertArithToLLVMInterface(registry);
  cf::registerConvertControlFlowToLLVMInterface(registry);
  registerConvertMemRefToLLVMInterface(registry);
  ub::registerConvertUBToLLVMInterface(registry);
  context->appendDialectRegistry(registry);

  PassManager manager(context);
  OpPassManager &kernel = manager.nest<ModuleOp>();
  kernel.addPass(std::make_unique<ExpandMathPass>(native));
  if (target == Target::Host)
    kernel.addPass(createConvertVectorToLLVMPass());
  kernel.addPass(createSCFToControlFlowPass());
  if (target == Target::Cuda) {
    ConvertGpuOpsToNVVMOpsOptions options;
    options.allowedDialects = {"arith", "cf", "memref", "ub"};
    kernel.addNestedPass<gpu::GPUModuleOp>(createConvertGpuOpsToNVVMOps(options));
  } else {
    kernel.addPass(createConvertMathToLLVMPass());
    kernel.addPass(createArithToLLVMConversionPass());
    kernel.addPass(createConvertFuncToLLVMPass());
    kernel.addPass(createConvertControlFlowToLLVMPass());
    kernel.addPass(createUBToLLVMConversionPass());
  }
  kernel.addPass(createReconcileUnrealizedCastsPass());
  return manager.run(*lowered.container);
}
