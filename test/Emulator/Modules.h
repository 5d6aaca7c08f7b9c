//===- Modules.h - Turn loaded modules into kernels that the host can run -===//

#ifndef LOWTIDE_TEST_EMULATOR_MODULES_H
#define LOWTIDE_TEST_EMULATOR_MODULES_H

#include "Kernel.h"

#include <span>
#include <string>

namespace lowtide::emulator {

struct Module {
  std::string source;
  const Kernel *kernel = nullptr;
};

/// Sets each module's kernel, all in one run of lowtide-emulate. Returns whether that worked.
bool compileModules(std::span<Module *const> modules);

} // namespace lowtide::emulator

#endif // LOWTIDE_TEST_EMULATOR_MODULES_H
