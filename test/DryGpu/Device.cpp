//===- Device.cpp - A GPU that has addresses and no values ----------------===//

#include "Device.h"
#include "../Emulator/Hardware.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <sys/mman.h>

using namespace lowtide;
using namespace lowtide::emulator;

namespace {

/// A larger copy to the host is no value that a program branches on, and is left untouched.
constexpr size_t kSmallRead = size_t{1} << 20;

long readSetting(const char *name, long usual) {
  const char *text = std::getenv(name);
  return text ? std::strtol(text, nullptr, 10) : usual;
}

struct Range {
  size_t bytes;
  void *mapping;
};

struct State {
  std::mutex mutex;
  long architecture = readSetting("LOWTIDE_DRY_SM", 80);
  size_t capacity = readSetting("LOWTIDE_DRY_MIB", 81000) << 20, taken = 0;
  std::atomic<int64_t> launches = 0;
  std::map<const char *, Range> ranges;
  /// By size. A single byte is usually a check that all is well, so it starts as true.
  std::map<size_t, std::string> answers = {{1, "\1"}};
};

State &getState() {
  static State &state = *new State; // PyTorch frees memory while statics are destroyed.
  return state;
}

} // namespace

size_t dry::getCapacity() { return getState().capacity; }

size_t dry::getFreeBytes() {
  State &state = getState();
  std::scoped_lock lock(state.mutex);
  return state.capacity - std::min(state.taken, state.capacity);
}

bool dry::take(std::ptrdiff_t bytes) {
  State &state = getState();
  std::scoped_lock lock(state.mutex);
  if (bytes > 0 && state.taken + bytes > state.capacity)
    return false;
  state.taken += bytes;
  return true;
}

void *dry::reserveAddresses(size_t bytes) {
  size_t space = bytes + kPageBytes;
  void *mapping = mmap(nullptr, space, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void *start = mapping;
  if (mapping == MAP_FAILED || !std::align(kPageBytes, bytes, start, space))
    return nullptr;
  std::scoped_lock lock(getState().mutex);
  getState().ranges[static_cast<char *>(start)] = {bytes, mapping};
  return start;
}

size_t dry::releaseAddresses(void *start) {
  std::scoped_lock lock(getState().mutex);
  auto entry = getState().ranges.extract(static_cast<char *>(start));
  if (!entry)
    return 0;
  munmap(entry.mapped().mapping, entry.mapped().bytes + kPageBytes);
  return entry.mapped().bytes;
}

bool dry::isOnDevice(const void *address) {
  State &state = getState();
  std::scoped_lock lock(state.mutex);
  const auto *byte = static_cast<const char *>(address);
  auto after = state.ranges.upper_bound(byte);
  if (after == state.ranges.begin())
    return false;
  auto [start, range] = *std::prev(after);
  return byte < start + range.bytes;
}

void dry::answerRead(void *host, size_t bytes) {
  State &state = getState();
  std::scoped_lock lock(state.mutex);
  if (auto found = state.answers.find(bytes); found != state.answers.end())
    std::memcpy(host, found->second.data(), bytes);
  else if (bytes <= kSmallRead)
    std::memset(host, 0, bytes);
}

/// What PyTorch's choice of a kernel or of a workspace depends on follows NVIDIA's figures for the
/// T4, the A100 and the H100.
std::optional<int> hardware::getAttribute(CUdevice_attribute attribute) {
  int architecture = static_cast<int>(getState().architecture);
  static const std::map<int, int> kSharedKib = {{75, 64}, {80, 163}, {90, 227}, {100, 227}};
  int shared = 1024 * (kSharedKib.contains(architecture) ? kSharedKib.at(architecture) : 99);
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
    return architecture / 10;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    return architecture % 10;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    return architecture < 80 ? 40 : architecture < 90 ? 108 : 132;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    return shared;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
    return shared + 1024;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
    return 48 * 1024;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    return INT32_MAX;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
    return UINT16_MAX;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    return 1024;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    return 2048;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    return 32;
  case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    return 1;
  default:
    return 0;
  }
}

CUresult hardware::load(CUmodule *module, const void *) {
  *module = reinterpret_cast<CUmodule>(&getState());
  return CUDA_SUCCESS;
}

CUresult hardware::findFunction(CUfunction *function, CUmodule module, const char *) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult hardware::prepareLaunch(CUfunction, Shape shape, void **, Work &work) {
  if (shape.blocks < 1 || shape.threads < 1 || shape.threads > 1024)
    return fail(CUDA_ERROR_INVALID_VALUE, "the grid or the block is too large, or empty");
  lowtideNoteLaunch();
  work = [] { return CUDA_SUCCESS; };
  return CUDA_SUCCESS;
}

void hardware::fill(CUdeviceptr, unsigned char, size_t) {}
void hardware::read(void *host, CUdeviceptr, size_t bytes) { dry::answerRead(host, bytes); }

extern "C" {

void lowtideNoteLaunch() { ++getState().launches; }
int64_t lowtideCountLaunches() { return getState().launches; }

/// From now on, every read of this many bytes gives these.
void lowtideAnswerReads(const char *answer, size_t bytes) {
  std::scoped_lock lock(getState().mutex);
  getState().answers[bytes].assign(answer, bytes);
}

/// PyTorch asks for the free and the total memory afresh, but keeps the device's properties.
void lowtideSetCapacity(size_t bytes) {
  std::scoped_lock lock(getState().mutex);
  getState().capacity = bytes;
}
}
