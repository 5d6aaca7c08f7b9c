//===- Sanitizer.h - Check each access of an emulated kernel --------------===//
//
// An access must be aligned, and inside the very buffer that its address comes
// from. Each byte that can be written remembers its last writer and readers, so
// a race is found in whichever order the threads happen to run.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TEST_EMULATOR_SANITIZER_H
#define LOWTIDE_TEST_EMULATOR_SANITIZER_H

#include "Kernel.h"

#include <array>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace lowtide::emulator {

struct Buffer {
  int64_t begin = 0, bytes = 0;
  bool isWritable = false;
};

/// A thread between two barriers of its block. Epochs count from 1.
struct Moment {
  uint32_t block : 4, thread : 10, epoch : 18;
};
constexpr int kMaxBlocks = 7;

class Sanitizer {
public:
  Sanitizer(std::span<const Buffer> parameters, std::span<const SharedArray> arrays);

  /// Shared memory holds nothing when a block starts.
  void startBlock();
  /// Returns what is wrong, or nothing. `origin` is a parameter or an array, or -1 if unknown.
  std::string check(int64_t address, int64_t bytes, int64_t alignment, Space space, Access access,
                    int64_t origin, Moment now);

private:
  struct History {
    Moment write;
    std::array<Moment, 2> reads;
  };
  struct Region {
    Buffer buffer;
    std::vector<History> *histories = nullptr;
  };

  std::vector<Region> global, shared;
  std::map<int64_t, std::vector<History>> histories; // By the start of a buffer.
};

} // namespace lowtide::emulator

#endif // LOWTIDE_TEST_EMULATOR_SANITIZER_H
