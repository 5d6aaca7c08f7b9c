//===- Driver.cpp - A stand-in for the CUDA driver ------------------------===//
//
// It defines the entry points that the executor calls, against NVIDIA's own
// header, and refuses what the real driver documents as an error. Its one
// device is an sm_80 whose memory is the host's. Its grids are tiny, so that
// every kernel has to stride. The functions named lowtide... are for tests.
//
//===----------------------------------------------------------------------===//

#include "Grid.h"
#include "Modules.h"

#include <cstring>
#include <cuda.h>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

using namespace lowtide::emulator;

namespace {

using Work = std::function<CUresult()>;

struct Device {
  std::recursive_mutex mutex;
  bool isInitialized = false;
  std::list<Module> modules;
  std::vector<Module *> uncompiled;
  std::vector<std::vector<Work>> graphs;
  std::map<std::string, int64_t> calls;
  std::string failing;
  unsigned order = 0;
};

struct HostThread {
  std::vector<CUcontext> contexts;
  std::optional<std::vector<Work>> captured;
  std::vector<Buffer> buffers;
  std::string detail;
};

Device &getDevice() {
  static Device &device = *new Device;
  return device;
}

HostThread &getThread() {
  thread_local HostThread thread;
  return thread;
}

CUcontext getPrimaryContext() { return reinterpret_cast<CUcontext>(&getDevice()); }

CUresult fail(CUresult result, std::string detail) {
  getThread().detail = std::move(detail);
  return result;
}

enum class Needs : uint8_t { Nothing, Initialization, Context, NoCapture };

/// Counts the call, checks what it needs, and runs it.
CUresult enter(const char *name, Needs needs, const Work &work) {
  Device &device = getDevice();
  std::scoped_lock lock(device.mutex);
  ++device.calls[name];
  if (device.failing == name)
    return fail(CUDA_ERROR_UNKNOWN, "a planted failure of " + std::exchange(device.failing, ""));
  if (needs >= Needs::Initialization && !device.isInitialized)
    return fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
  if (needs >= Needs::Context && getThread().contexts.empty())
    return fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  if (needs >= Needs::NoCapture && getThread().captured)
    return fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is being captured");
  return work();
}

CUresult enqueue(Work work) {
  std::optional<std::vector<Work>> &captured = getThread().captured;
  if (!captured)
    return work();
  captured->push_back(std::move(work));
  return CUDA_SUCCESS;
}

template <typename T>
Work give(T *result, std::type_identity_t<T> value) {
  return [=] {
    *result = value;
    return CUDA_SUCCESS;
  };
}

// NOLINTNEXTLINE(performance-no-int-to-ptr): the device's addresses are the host's.
char *toHost(CUdeviceptr address) { return reinterpret_cast<char *>(address); }

CUresult checkLimits(const Kernel &kernel, unsigned blocks, unsigned threads) {
  int64_t shared = 0;
  for (const SharedArray &array : std::span(kernel.shared, kernel.numShared))
    shared += array.bytes;
  if (blocks < 1 || blocks > kMaxBlocks || threads < 1 ||
      threads > (kernel.maxThreads > 0 ? kernel.maxThreads : 1024))
    return fail(CUDA_ERROR_INVALID_VALUE, "the grid or the block is too large, or empty");
  if (shared > 49152 || kernel.numParameters * 8 > 4096)
    return fail(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                "too much shared memory, or too many parameters");
  return CUDA_SUCCESS;
}

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuGetErrorName(CUresult, const char **name) { return give(name, "an emulated error")(); }
CUresult cuGetErrorString(CUresult, const char **text) {
  return give(text, getThread().detail.c_str())();
}

CUresult cuInit(unsigned) {
  return enter(__func__, Needs::Nothing, give(&getDevice().isInitialized, true));
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  if (ordinal != 0)
    return fail(CUDA_ERROR_INVALID_DEVICE, "there is one device");
  return enter(__func__, Needs::Initialization, give(device, 0));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  static const std::map<CUdevice_attribute, int> kAttributes = {
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, kMaxBlocks},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0}};
  if (!kAttributes.contains(attribute))
    return fail(CUDA_ERROR_INVALID_VALUE, "that attribute is not emulated");
  return enter(__func__, Needs::Initialization, give(value, kAttributes.at(attribute)));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
  return enter(__func__, Needs::Initialization, give(context, getPrimaryContext()));
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  const std::vector<CUcontext> &stack = getThread().contexts;
  return enter(__func__, Needs::Initialization,
               give(context, stack.empty() ? nullptr : stack.back()));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return enter(__func__, Needs::Initialization, [&] {
    if (context != getPrimaryContext())
      return fail(CUDA_ERROR_INVALID_CONTEXT, "that is no context");
    getThread().contexts.push_back(context);
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (!getThread().contexts.empty())
    getThread().contexts.pop_back();
  else
    return fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  return enter(__func__, Needs::Initialization, give(context, getPrimaryContext()));
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned, CUjit_option *,
                            void **) {
  return enter(__func__, Needs::NoCapture, [&] {
    std::string source = static_cast<const char *>(image);
    if (source.find("ptx_kernel") == std::string::npos)
      return fail(CUDA_ERROR_INVALID_IMAGE, "the emulator loads only LLVM IR");
    Device &device = getDevice();
    device.uncompiled.push_back(&device.modules.emplace_back(Module{source}));
    return give(module, reinterpret_cast<CUmodule>(device.uncompiled.back()))();
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return enter(__func__, Needs::NoCapture, [&] {
    if (reinterpret_cast<Module *>(module)->source.find('@' + std::string(name) + '(') ==
        std::string::npos)
      return fail(CUDA_ERROR_NOT_FOUND, std::string("the module has no ") + name);
    return give(function, reinterpret_cast<CUfunction>(module))();
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocksY, unsigned blocksZ,
                        unsigned threads, unsigned threadsY, unsigned threadsZ, unsigned shared,
                        CUstream, void **parameters, void **extra) {
  return enter(__func__, Needs::Context, [&] {
    if (blocksY * blocksZ * threadsY * threadsZ != 1 || shared != 0 || extra)
      return fail(CUDA_ERROR_NOT_SUPPORTED, "only plain launches in one dimension are emulated");
    if (!getDevice().uncompiled.empty())
      compileModules(std::exchange(getDevice().uncompiled, {}));
    Launch launch{reinterpret_cast<Module *>(function)->kernel, blocks, threads};
    if (!launch.kernel)
      return fail(CUDA_ERROR_INVALID_PTX, "the module could not be compiled for the host");
    if (CUresult result = checkLimits(*launch.kernel, blocks, threads); result != CUDA_SUCCESS)
      return result;
    for (void *parameter : std::span(parameters, launch.kernel->numParameters))
      launch.parameters.push_back(*static_cast<int64_t *>(parameter));
    launch.buffers = std::exchange(getThread().buffers, {});
    launch.buffers.resize(std::min(launch.buffers.size(), launch.parameters.size()));
    for (size_t index = 0; index < launch.buffers.size(); ++index)
      launch.buffers[index].begin = launch.parameters[index];
    return enqueue([launch] {
      std::string fault = runGrid(launch, getDevice().order);
      return fault.empty() ? CUDA_SUCCESS : fail(CUDA_ERROR_LAUNCH_FAILED, fault);
    });
  });
}

CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void *data) {
  return enter(__func__, Needs::Context, [&] {
    return enqueue([=] {
      function(data);
      return CUDA_SUCCESS;
    });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream) {
  return enter(__func__, Needs::Context, [&] {
    return enqueue([=] {
      std::memset(toHost(address), value, bytes);
      return CUDA_SUCCESS;
    });
  });
}

CUresult cuMemcpyDtoHAsync(void *host, CUdeviceptr address, size_t bytes, CUstream) {
  return enter(__func__, Needs::NoCapture, [&] {
    std::memcpy(host, toHost(address), bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream) {
  return enter(__func__, Needs::NoCapture, [] { return CUDA_SUCCESS; });
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status) {
  return enter(__func__, Needs::Context,
               give(status, getThread().captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                 : CU_STREAM_CAPTURE_STATUS_NONE));
}

/// The parameter after the buffers points to the seed.
void lowtideDescribeBuffers(const int64_t *bytes, size_t count, size_t written) {
  std::vector<Buffer> &buffers = getThread().buffers = {};
  for (size_t index = 0; index < count; ++index)
    buffers.push_back({.bytes = bytes[index], .isWritable = index + written >= count});
  buffers.push_back({.bytes = sizeof(int64_t)});
}

void lowtideSetOrder(unsigned order) { getDevice().order = order; }
void lowtideFailNext(const char *name) { getDevice().failing = name; }
int64_t lowtideCountCalls(const char *name) { return getDevice().calls[name]; }

void lowtideBeginCapture() { getThread().captured.emplace(); }

int lowtideEndCapture() {
  std::scoped_lock lock(getDevice().mutex);
  getDevice().graphs.push_back(
      std::exchange(getThread().captured, {}).value_or(std::vector<Work>()));
  return static_cast<int>(getDevice().graphs.size()) - 1;
}

CUresult lowtideLaunchGraph(int graph) {
  return enter(__func__, Needs::NoCapture, [&] {
    for (const Work &work : getDevice().graphs[graph])
      if (CUresult result = work(); result != CUDA_SUCCESS)
        return result;
    return CUDA_SUCCESS;
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
