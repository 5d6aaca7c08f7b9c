//===- Nvidia.h - NVIDIA's math library and assembler ---------------------===//

#ifndef LOWTIDE_TARGET_NVIDIA_H
#define LOWTIDE_TARGET_NVIDIA_H

#include "lowtide/Runtime/Program.h"

#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"

namespace lowtide::tide {

/// Resolves every call to libdevice in `module`. `path` may be empty if all of
/// them are single instructions.
llvm::Error linkLibdevice(llvm::Module &module, llvm::StringRef path);

/// Adds a cubin of the kernel's PTX for each architecture.
llvm::Error assemble(runtime::Kernel &kernel, llvm::ArrayRef<unsigned> architectures,
                     llvm::StringRef ptxas);

} // namespace lowtide::tide

#endif // LOWTIDE_TARGET_NVIDIA_H
