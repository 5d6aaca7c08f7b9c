//===- CudaCode.cpp - Load and launch GPU kernels -------------------------===//
//
// Kernels live in each device's primary context, which PyTorch uses too. They
// are never unloaded: that would have to wait for launches in flight, at some
// arbitrary moment of garbage collection. Programs share equal modules instead.
//
//===----------------------------------------------------------------------===//

#include "Driver.h"
#include "lowtide/Runtime/Code.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

using namespace lowtide;
using namespace lowtide::runtime;
using Handle = Driver::Handle;

namespace {

/// The most that a kernel's parameters may take on every supported GPU.
constexpr size_t kParameterBytes = 4096;

/// One device's primary context, and the modules that have been loaded into it.
class Gpu {
public:
  static Gpu &get(const Driver &driver, int ordinal) {
    static std::mutex mutex;
    static auto &gpus = *new std::map<std::pair<const Driver *, int>, Gpu>;
    std::scoped_lock lock(mutex);
    return gpus.try_emplace({&driver, ordinal}, driver, ordinal).first->second;
  }

  Gpu(const Driver &driver, int ordinal) : driver(driver) {
    int device = 0, major = 0, minor = 0;
    driver.getDevice(&device, ordinal);
    driver.getAttribute(&major, Driver::kMajorVersion, device);
    driver.getAttribute(&minor, Driver::kMinorVersion, device);
    driver.getAttribute(&maxBlocks, Driver::kMaxGridX, device);
    driver.retainContext(&context, device);
    architecture = 10 * major + minor;
  }

  /// A cubin runs on its own major version, from its minor one up. A driver
  /// older than the assembler refuses it, and can still compile the PTX.
  Handle load(const Kernel &kernel) {
    const Kernel::Cubin *best = nullptr;
    for (const Kernel::Cubin &cubin : kernel.cubins)
      if (cubin.architecture / 10 == architecture / 10 && cubin.architecture <= architecture &&
          (!best || best->architecture < cubin.architecture))
        best = &cubin;
    std::scoped_lock lock(mutex);
    Handle &module = modules[kernel.code], function = nullptr;
    if (!module &&
        (!best || driver.loadModule.address(&module, best->image.data(), 0, nullptr, nullptr) != 0))
      module = compile(kernel.code);
    driver.getFunction(&function, module, kernel.name.c_str());
    return function;
  }

  Handle context = nullptr;
  uint32_t architecture = 0;
  int maxBlocks = 0;

private:
  Handle compile(const std::string &ptx) const {
    std::array<char, 2048> log{};
    std::array<int, 2> options = {Driver::kErrorLog, Driver::kErrorLogBytes};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes this number as a pointer.
    std::array<void *, 2> values = {log.data(), reinterpret_cast<void *>(log.size() - 1)};
    Handle module = nullptr;
    try {
      driver.loadModule(&module, ptx.c_str(), options.size(), options.data(), values.data());
    } catch (const Error &error) {
      throw Error(error.what() + std::string(log[0] != 0 ? "\n" : "") + log.data());
    }
    return module;
  }

  const Driver &driver;
  std::mutex mutex;
  std::map<std::string, Handle> modules; // The key is a module's PTX.
};

/// A program's PTX and cubins, which it loads on each device that first runs one of them.
class CudaCode final : public Code {
public:
  CudaCode(Program &program, std::string library)
      : library(std::move(library)), architecture(program.architecture),
        isEmulated(program.target != "cuda") {
    if (architecture == 0)
      throw Error("CUDA programs of format version 1 cannot be launched; compile the graph again");
    for (Kernel &kernel : program.kernels) {
      size_t parameters = kernel.numBuffers + 1 + program.bounds.size() + kernel.numStreams;
      if (kernel.grid.empty() || parameters * sizeof(int64_t) > kParameterBytes)
        throw Error(kernel.name + " has no grid, or more parameters than a launch can pass");
      images.push_back({.name = kernel.name,
                        .code = std::move(kernel.code),
                        .cubins = std::move(kernel.cubins)});
    }
  }

  /// A thread has no context until something sets one, and autograd's may be the first.
  void enter(Queue &queue, const std::function<void()> &work) const override {
    const Driver &driver = Driver::get(library);
    Gpu &gpu = Gpu::get(driver, queue.device);
    Handle current = nullptr;
    driver.getContext(&current);
    if (current != gpu.context)
      driver.pushContext(gpu.context);
    try {
      load(driver, gpu, queue.device);
      work();
    } catch (...) {
      if (current != gpu.context)
        driver.popContext.address(&current); // The first error is the one to report.
      throw;
    }
    if (current != gpu.context)
      driver.popContext(&current);
  }

  void launch(Queue &queue, const Launch &launch) const override {
    const Loaded &loaded = find(queue);
    const Kernel &kernel = launch.kernel;
    int64_t blocks = 1;
    for (const auto &[points, perBlock] : kernel.grid)
      blocks = saturatingMul(blocks, (points.evaluate(launch.symbols) + perBlock - 1) / perBlock);
    blocks = std::min({blocks, loaded.maxBlocks, kMaxGridThreads / kernel.blockThreads});
    if (blocks <= 0)
      return;

    const std::vector<uint32_t> &sequences = launch.instruction.streams;
    std::vector<int64_t> values;
    values.reserve(launch.buffers.size() + 1 + launch.symbols.size() + sequences.size());
    for (void *buffer : launch.buffers)
      values.push_back(reinterpret_cast<intptr_t>(buffer));
    if (std::ranges::any_of(values, [](int64_t address) { return address % kVectorBytes != 0; }))
      throw Error(kernel.name + " is given a misaligned buffer");
    values.push_back(reinterpret_cast<intptr_t>(launch.seed));
    values.insert(values.end(), launch.symbols.begin(), launch.symbols.end());
    values.insert(values.end(), sequences.begin(), sequences.end());
    std::vector<void *> parameters(values.size());
    std::ranges::transform(values, parameters.begin(), [](int64_t &value) { return &value; });

    const Driver &driver = *loaded.driver;
    if (driver.describeBuffers)
      driver.describeBuffers(launch.bufferBytes.data(), launch.bufferBytes.size(),
                             launch.instruction.numWrites);
    driver.check(driver.launch.address(loaded.functions[launch.instruction.subject], blocks, 1, 1,
                                       kernel.blockThreads, 1, 1, /*dynamic shared bytes*/ 0,
                                       queue.stream, parameters.data(), nullptr),
                 kernel.name.c_str());
  }

  void fill(Queue &queue, char *address, int64_t bytes, char value) const override {
    if (bytes > 0)
      find(queue).driver->fill(reinterpret_cast<Driver::Address>(address), value, bytes,
                               queue.stream);
  }

  std::string read(Queue &queue, const char *address, int64_t bytes) const override {
    const Driver &driver = *find(queue).driver;
    std::string copy(bytes, 0);
    driver.copyToHost(copy.data(), reinterpret_cast<Driver::Address>(address), bytes, queue.stream);
    driver.synchronize(queue.stream);
    return copy;
  }

  bool isCapturing(Queue &queue) const override {
    int status = 0;
    find(queue).driver->isCapturing(queue.stream, &status);
    return status != 0;
  }

  Link &getLink(Queue &queue) const override {
    return Link::get(isEmulated ? library : "", queue.device);
  }

private:
  struct Loaded {
    const Driver *driver;
    int64_t maxBlocks;
    std::vector<Handle> functions;
  };

  /// Loads every kernel at once, so that none is loaded while a CUDA stream is captured.
  void load(const Driver &driver, Gpu &gpu, int ordinal) const {
    std::scoped_lock lock(mutex);
    if (devices.contains(ordinal))
      return;
    if (gpu.architecture < architecture)
      throw Error("the program needs sm_" + std::to_string(architecture) + ", and GPU " +
                  std::to_string(ordinal) + " is sm_" + std::to_string(gpu.architecture));
    Loaded loaded{&driver, gpu.maxBlocks, {}};
    for (const Kernel &image : images)
      loaded.functions.push_back(gpu.load(image));
    devices.emplace(ordinal, std::move(loaded));
  }

  const Loaded &find(const Queue &queue) const {
    std::scoped_lock lock(mutex);
    return devices.at(queue.device);
  }

  std::string library;
  uint32_t architecture;
  bool isEmulated;
  std::vector<Kernel> images;
  mutable std::mutex mutex;
  mutable std::map<int, Loaded> devices;
};

} // namespace

std::unique_ptr<Code> runtime::loadCudaCode(Program &program, const std::string &driver) {
  return std::make_unique<CudaCode>(program, driver);
}
