//===- Runtime.cpp - A stand-in for CUDA's runtime library ----------------===//
//
// These are the calls of PyTorch's that must answer something. Like the real
// runtime, they rest on the driver, which is the emulator's. Every other call
// succeeds and does nothing: see write_stubs.py.
//
//===----------------------------------------------------------------------===//

#include "../Emulator/Hardware.h"
#include "Device.h"

#include <atomic>
#include <cstring>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <utility>

using namespace lowtide::dry;

namespace {

struct HostThread {
  cudaError_t lastError = cudaSuccess;
  std::optional<cudaStream_t> captured;
  unsigned long long capture = 0;
};

HostThread &getThread() {
  thread_local HostThread thread;
  return thread;
}

template <typename T>
cudaError_t give(T *result, std::type_identity_t<T> value) {
  if (result)
    *result = value;
  return cudaSuccess;
}

uintptr_t makeNumber() {
  static std::atomic<uintptr_t> last = kPageBytes;
  return last += alignof(std::max_align_t);
}

template <typename Handle>
cudaError_t makeHandle(Handle *handle) {
  return give(handle, reinterpret_cast<Handle>(makeNumber())); // NOLINT(performance-no-int-to-ptr)
}

cudaError_t convert(CUresult result) {
  return result == CUDA_SUCCESS ? cudaSuccess
                                : getThread().lastError = static_cast<cudaError_t>(result);
}

/// A thread gets the primary context at its first call that needs one.
void bindContext() {
  CUcontext context = nullptr;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
}

int ask(CUdevice_attribute attribute) {
  return lowtide::emulator::hardware::getAttribute(attribute).value_or(0);
}

constexpr size_t kLargestAnswer = 4096;
/// Drivers from R580 refuse to pin this much in one call.
constexpr size_t kRefusedPin = size_t{1} << 39;
std::mutex pinnedMutex;
std::map<const void *, const void *> pinnedStarts; // By their ends.

bool isPinned(const void *address) {
  std::scoped_lock lock(pinnedMutex);
  auto range = pinnedStarts.upper_bound(address);
  return range != pinnedStarts.end() && range->second <= address;
}

/// Whether the bytes start in one pinned range and end beyond it, which CUDA refuses to copy.
bool leavesItsPin(const void *address, size_t bytes) {
  std::scoped_lock lock(pinnedMutex);
  auto range = pinnedStarts.upper_bound(address);
  return range != pinnedStarts.end() && range->second <= address &&
         static_cast<const char *>(address) + bytes > range->first;
}

int succeed() { return 0; }

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaDriverGetVersion(int *version) { return give(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int *version) { return give(version, kCudaVersion); }
cudaError_t cudaGetLastError() { return std::exchange(getThread().lastError, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return getThread().lastError; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  bindContext();
  void *found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void *>(succeed);
  return give(status, cudaDriverEntryPointSuccess);
}

// The device.

cudaError_t cudaGetDeviceCount(int *count) { return give(count, 1); }
cudaError_t cudaGetDevice(int *device) { return give(device, 0); }

cudaError_t cudaSetDevice(int device) {
  bindContext();
  return device == 0 ? cudaSuccess : convert(CUDA_ERROR_INVALID_DEVICE);
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  return give(value, ask(static_cast<CUdevice_attribute>(attribute)));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *device, int) {
  *device = {.name = "Lowtide's dry GPU", .totalGlobalMem = getCapacity()};
  device->major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  device->minor = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device->multiProcessorCount = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device->warpSize = ask(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  device->maxThreadsPerBlock = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  device->maxThreadsPerMultiProcessor = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsDim[0] = device->maxThreadsDim[1] = device->maxThreadsPerBlock;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = ask(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  device->maxGridSize[1] = device->maxGridSize[2] = ask(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y);
  device->regsPerBlock = device->regsPerMultiprocessor = 64 * 1024;
  device->sharedMemPerBlock = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  device->sharedMemPerBlockOptin = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  device->sharedMemPerMultiprocessor =
      ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  device->l2CacheSize = 40 << 20;
  device->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *function, const void *) {
  *function = {.maxThreadsPerBlock = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK), .numRegs = 32};
  int major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  int minor = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  // PyTorch has no code for sm_89, which runs that for sm_86.
  function->binaryVersion = function->ptxVersion = 10 * major + std::min(minor, 6);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *,
                                                                   int threads, size_t, unsigned) {
  return give(blocks, ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / threads);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared,
                                                                0);
}

/// PyTorch's own kernels go no further than this.
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) {
  bindContext();
  lowtideNoteLaunch();
  return cudaSuccess;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): nvcc calls it so.
cudaError_t __cudaLaunchKernel() { return cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, nullptr); }

// Memory.

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = getFreeBytes();
  return give(total, getCapacity());
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
  bindContext();
  if (!take(static_cast<std::ptrdiff_t>(bytes)))
    return convert(CUDA_ERROR_OUT_OF_MEMORY);
  return give(start, reserveAddresses(bytes));
}

cudaError_t cudaFree(void *start) {
  take(-static_cast<std::ptrdiff_t>(releaseAddresses(start)));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned) {
  if (bytes >= kRefusedPin)
    return convert(CUDA_ERROR_OUT_OF_MEMORY);
  std::scoped_lock lock(pinnedMutex);
  pinnedStarts[static_cast<char *>(start) + bytes] = start;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
  std::scoped_lock lock(pinnedMutex);
  std::erase_if(pinnedStarts, [&](const auto &range) { return range.second == start; });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
  *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
  return *start == MAP_FAILED ? convert(CUDA_ERROR_OUT_OF_MEMORY)
                              : cudaHostRegister(*start, bytes, flags);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *pointer, const void *address) {
  return give(pointer,
              {.type = isOnDevice(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered});
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (leavesItsPin(target, bytes) || leavesItsPin(source, bytes))
    return convert(CUDA_ERROR_INVALID_VALUE);
  // Large copies into pinned memory would fill it, where it is meant to be only address space.
  if (isOnDevice(target) || (bytes > kLargestAnswer && isPinned(target)))
    return cudaSuccess;
  bindContext();
  return convert(cuMemcpyDtoHAsync(target, reinterpret_cast<CUdeviceptr>(source), bytes, stream));
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

// Streams and graphs.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return give(greatest, -3);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return makeHandle(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return makeHandle(event); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  bindContext();
  return convert(cuStreamSynchronize(stream));
}

cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(nullptr); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  bindContext();
  lowtideBeginCapture();
  getThread().captured = stream;
  getThread().capture = makeNumber();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
  getThread().captured.reset();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a graph is its number, from 1.
  return give(graph, reinterpret_cast<cudaGraph_t>(intptr_t{1} + lowtideEndCapture()));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return give(status, getThread().captured == stream ? cudaStreamCaptureStatusActive
                                                     : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *capture, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  give(capture, getThread().captured == stream ? getThread().capture : 0);
  give(dependencies, 0);
  makeHandle(graph);
  return cudaStreamIsCapturing(stream, status);
}

/// This is the driver's form of it.
// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cuStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                      unsigned long long *capture, cudaGraph_t *graph,
                                      const cudaGraphNode_t **nodes, size_t *dependencies) {
  return cudaStreamGetCaptureInfo(stream, status, capture, graph, nodes, nullptr, dependencies);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
  return give(count, 1);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
  return give(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  bindContext();
  lowtideNoteLaunch();
  return convert(lowtideLaunchGraph(static_cast<int>(reinterpret_cast<intptr_t>(executable)) - 1));
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
