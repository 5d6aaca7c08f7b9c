//===- Grid.h - Run a kernel's threads on one host thread -----------------===//

#ifndef LOWTIDE_TEST_EMULATOR_GRID_H
#define LOWTIDE_TEST_EMULATOR_GRID_H

#include "Sanitizer.h"

namespace lowtide::emulator {

struct Launch {
  const Kernel *kernel = nullptr;
  unsigned blocks = 0, threads = 0;
  std::vector<int64_t> parameters;
  std::vector<Buffer> buffers; ///< For the leading parameters.
};

/// Runs blocks and threads upwards if `order` is 0, downwards if it is 1, and otherwise
/// shuffled with it as the seed. Returns the first fault, or nothing. It is not reentrant.
std::string runGrid(Launch launch, unsigned order);

} // namespace lowtide::emulator

#endif // LOWTIDE_TEST_EMULATOR_GRID_H
