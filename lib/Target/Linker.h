//===- Linker.h - Make an object file runnable without a loader -----------===//

#ifndef LOWTIDE_TARGET_LINKER_H
#define LOWTIDE_TARGET_LINKER_H

#include "lowtide/Runtime/Program.h"

#include "llvm/Support/Error.h"

namespace lowtide::tide {

/// Lays out the sections of a position-independent `object` as one image that
/// runs at any page boundary, and sets `kernel.code` and `kernel.entry`. Fails
/// if the object needs a symbol from outside.
llvm::Error linkImage(llvm::StringRef object, runtime::Kernel &kernel);

} // namespace lowtide::tide

#endif // LOWTIDE_TARGET_LINKER_H
