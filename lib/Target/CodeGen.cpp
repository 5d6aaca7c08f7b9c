//===- CodeGen.cpp - Machine code and PTX for kernels ---------------------===//

#include "Linker.h"
#include "lowtide/Target/Compile.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/Threading.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/Intrinsics.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/SubtargetFeature.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

void tide::registerCompilerDialects(DialectRegistry &registry) {
  registry.insert<TideDialect>();
  registerLoweringDialects(registry);
  registerBuiltinDialectTranslation(registry);
  registerGPUDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

std::string tide::describeTarget(Target target) {
  return target == Target::Cuda ? "cuda" : llvm::sys::getProcessTriple();
}

static std::unique_ptr<llvm::TargetMachine> createMachine(Target target) {
  // PTX for the oldest supported GPU assembles for every later one.
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string processor = "sm_75", error;
  llvm::SubtargetFeatures features("+ptx70");
  if (target == Target::Host) {
    triple = llvm::Triple(describeTarget(target));
    processor = llvm::sys::getHostCPUName();
    features = llvm::SubtargetFeatures();
    for (const auto &feature : llvm::sys::getHostCPUFeatures())
      features.AddFeature(feature.first(), feature.second);
  }
  // A value must come out the same in whichever kernel recomputes it, so
  // multiplications and additions are never contracted.
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, processor, features.getString(), options,
                                llvm::Reloc::PIC_));
}

/// NVVM's conversion calls libdevice even for what is one instruction. Turning
/// those calls back into instructions means that no CUDA toolkit is needed.
static LogicalResult replaceLibdevice(llvm::Module &module, Location loc) {
  for (llvm::Function &function : llvm::make_early_inc_range(module)) {
    StringRef name = function.getName();
    if (!name.consume_front("__nv_"))
      continue;
    name.consume_back("f");
    if (!llvm::is_contained({"fma", "floor", "ceil", "trunc", "sqrt", "fabs", "copysign"}, name))
      return emitError(loc, "cannot generate this kernel: it would call ")
             << function.getName() << ", and kernels link against nothing";
    function.replaceAllUsesWith(llvm::Intrinsic::getOrInsertDeclaration(
        &module, llvm::Intrinsic::lookupIntrinsicID(("llvm." + name).str()),
        function.getReturnType()));
    function.eraseFromParent();
  }
  return success();
}

static void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  module.setTargetTriple(machine.getTargetTriple());
  module.setDataLayout(machine.createDataLayout());
  for (llvm::Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.addFnAttr("no-builtins");
    function.addFnAttr("prefer-vector-width", "512");
    function.setDoesNotThrow();
  }
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager graphs;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(graphs);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, graphs, modules);
  // The loops are already vectorized, so cleaning up is all that is left.
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(
      passes,
      "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,"
      "loop-mssa(loop-rotate,licm),simplifycfg,early-cse,instcombine<no-verify-fixpoint>)"));
  passes.run(module, modules);
}

static LogicalResult generate(LoweredKernel &lowered, Target target, runtime::Kernel &kernel) {
  kernel = {.name = lowered.name,
            .numBuffers = lowered.numBuffers,
            .numStreams = lowered.numStreams,
            .tasks = lowered.tasks,
            .taskElements = lowered.taskElements,
            .blockThreads = lowered.blockThreads};
  llvm::LLVMContext context;
  Operation *source = target == Target::Cuda ? &lowered.module.getBody()->front() : lowered.module;
  std::unique_ptr<llvm::Module> module = translateModuleToLLVMIR(source, context);
  if (!module || failed(replaceLibdevice(*module, lowered.module.getLoc())))
    return failure();
  std::unique_ptr<llvm::TargetMachine> machine = createMachine(target);
  optimize(*module, *machine);

  SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  llvm::legacy::PassManager passes;
  machine->addPassesToEmitFile(passes, stream, nullptr,
                               target == Target::Cuda ? llvm::CodeGenFileType::AssemblyFile
                                                      : llvm::CodeGenFileType::ObjectFile);
  passes.run(*module);
  if (target == Target::Cuda) {
    kernel.code = output.str();
    return success();
  }
  if (llvm::Error error = linkImage(output, kernel))
    return emitError(lowered.module.getLoc(), "cannot generate this kernel: ")
           << llvm::toString(std::move(error));
  return success();
}

FailureOr<std::vector<runtime::Kernel>> tide::generateCode(LoweredGraph &lowered, Target target) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  std::vector<runtime::Kernel> kernels(lowered.kernels.size());
  if (failed(convertToLLVM(lowered, target)) ||
      failed(failableParallelForEachN(
          lowered.container->getContext(), 0, kernels.size(),
          [&](size_t index) { return generate(lowered.kernels[index], target, kernels[index]); })))
    return failure();
  return kernels;
}
