//===- Device.h - A GPU that has addresses and no values ------------------===//
//
// Under it, stock PyTorch runs its real CUDA code: the caching allocator,
// streams, graph capture, autograd's device thread, and the choice of kernels.
// Kernels do nothing, and memory is address space that may not be touched. So
// bytes and choices are real, and a job of 80 GiB takes seconds.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TEST_DRYGPU_DEVICE_H
#define LOWTIDE_TEST_DRYGPU_DEVICE_H

#include <cstddef>

namespace lowtide::dry {

constexpr size_t kPageBytes = size_t{2} << 20;
constexpr int kCudaVersion = 13020;

size_t getCapacity();
size_t getFreeBytes();

/// Takes `bytes` of the capacity, unless less is free. A negative amount gives some back.
bool take(std::ptrdiff_t bytes);

/// A range of device addresses, which takes none of the capacity.
void *reserveAddresses(size_t bytes);
/// Returns the size of the range.
size_t releaseAddresses(void *start);
bool isOnDevice(const void *address);

/// Reads from the device give zeros, unless a test has chosen the answer for their size.
void answerRead(void *host, size_t bytes);

} // namespace lowtide::dry

/// Counts one launch by the host: of a kernel, a library's product or convolution, or a graph.
extern "C" void lowtideNoteLaunch();

#endif // LOWTIDE_TEST_DRYGPU_DEVICE_H
