//===- ProgramFuzzer.cpp - No bytes may take the reader out of bounds -----===//

#include "lowtide/Runtime/Executor.h"

#include <cstring>

using namespace lowtide::runtime;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  // The checksum would turn nearly every input away, so it is made right first.
  constexpr size_t kChecksumAt = 12, kBodyAt = 20;
  std::string bytes(data, size);
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t position = kBodyAt; position < size; ++position)
    hash = (hash ^ static_cast<uint8_t>(bytes[position])) * 0x100000001b3;
  if (size >= kBodyAt)
    std::memcpy(&bytes[kChecksumAt], &hash, sizeof hash);
  try {
    Program program = readProgram(bytes);
    Binding largest(program, program.bounds);
    Binding smallest(program, std::vector<int64_t>(program.bounds.size(), 1));
  } catch (const Error &) {
    return 0;
  }
  return 0;
}
