//===- Kernel.h - A kernel as lowtide-emulate leaves it -------------------===//

#ifndef LOWTIDE_TEST_EMULATOR_KERNEL_H
#define LOWTIDE_TEST_EMULATOR_KERNEL_H

#include <cstdint>

namespace lowtide::emulator {

enum class Space : uint8_t { Global = 1, Shared = 3 };
enum class Access : uint8_t { Read, Write, Atomic };

struct SharedArray {
  char *begin;
  int64_t bytes;
};

/// Each compiled module exports one, as `kernel0`, `kernel1` and so on.
struct Kernel {
  void (*entry)(void *const *parameters);
  int64_t numParameters;
  int64_t maxThreads;   ///< Zero if it declares none.
  int64_t synchronizes; ///< Whether it has a barrier or a shuffle.
  int64_t numShared;
  const SharedArray *shared;
};

} // namespace lowtide::emulator

#endif // LOWTIDE_TEST_EMULATOR_KERNEL_H
