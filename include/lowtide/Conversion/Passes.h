//===- Passes.h - Lower kernels to loops, and on to LLVM ------------------===//

#ifndef LOWTIDE_CONVERSION_PASSES_H
#define LOWTIDE_CONVERSION_PASSES_H

#include "lowtide/Nest/Nest.h"
#include "lowtide/Runtime/Program.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace lowtide::tide {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowtide/Conversion/Passes.h.inc"

enum class Target : uint8_t { Host, Cuda };

std::optional<Target> parseTarget(llvm::StringRef name);

/// The dialects that lowering creates, and their conversions to LLVM.
void registerLoweringDialects(mlir::DialectRegistry &registry);

/// The code of one distinct kernel. Its buffers are the operands and then the
/// results of the op, and its random sequences are arguments, so that the same
/// code serves every layer of a model.
struct LoweredKernel {
  std::string name;
  mlir::ModuleOp module;
  unsigned numBuffers = 0;
  unsigned numStreams = 0; ///< How many random sequences it draws from.
  Size tasks, taskElements;
  std::vector<runtime::Kernel::Extent> grid;
  unsigned blockThreads = 0;
  /// For reports: the kind of its loops, and the bytes that it has to move and does move.
  llvm::StringRef family;
  double leastBytes = 0, movedBytes = 0;
};

/// The distinct kernels of a graph, and which of them each `tide.kernel` launches.
struct LoweredGraph {
  struct Launch {
    unsigned kernel = 0;
    std::vector<uint32_t> streams; ///< The random sequences that this launch draws from.
    std::vector<uint32_t> symbols; ///< Those that it passes. If this is empty, it passes all.
  };

  /// Holds the module of each kernel.
  mlir::OwningOpRef<mlir::ModuleOp> container;
  std::vector<LoweredKernel> kernels;
  llvm::DenseMap<mlir::Operation *, Launch> launches;
};

LoweredGraph lowerKernels(GraphOp graph, Target target);

/// What a target has no need to spell out.
struct NativeOps {
  bool transcendentals = false; ///< Otherwise they become polynomials.
  bool bfloat16 = false;        ///< Otherwise its conversions become integer arithmetic.
};

/// Adds the passes that convert kernels to the LLVM dialect, and NVVM for CUDA. `container` runs on
/// the module that holds the module of each kernel.
void buildConvertToLLVMPipeline(mlir::OpPassManager &container, Target target, NativeOps native);

/// Registers that pipeline as `tide-convert-to-llvm`.
void registerConvertToLLVMPipeline();

/// Runs that pipeline on every kernel of `lowered`.
mlir::LogicalResult convertToLLVM(LoweredGraph &lowered, Target target, NativeOps native);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_PASSES_H
