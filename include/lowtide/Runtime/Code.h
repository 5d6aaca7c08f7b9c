//===- Code.h - A program's kernels, loaded for what runs them ------------===//

#ifndef LOWTIDE_RUNTIME_CODE_H
#define LOWTIDE_RUNTIME_CODE_H

#include "lowtide/Runtime/Link.h"
#include "lowtide/Runtime/Program.h"

#include <functional>
#include <memory>

namespace lowtide::runtime {

/// Where kernels run. A host needs only threads, and a GPU only a CUDA stream.
class Queue {
public:
  virtual ~Queue() = default;
  /// Runs `body` over ranges of at least `grain` tasks that cover [0, tasks).
  virtual void parallelFor(int64_t tasks, int64_t grain,
                           const std::function<void(int64_t, int64_t)> &body) = 0;

  int device = 0;
  void *stream = nullptr; ///< A CUstream of that device's primary context.
};

/// One run of a kernel, with the addresses and sizes that it has in this call.
struct Launch {
  const Kernel &kernel;
  const Instruction &instruction;
  std::span<void *> buffers;
  std::span<const int64_t> bufferBytes, symbols;
  const void *seed; ///< Eight bytes on the device, if the kernel draws from it.
};

/// Any number of threads may use it. Every method throws `Error` on failure.
class Code {
public:
  virtual ~Code() = default;
  /// Runs `work`, from which alone the other methods may be called.
  virtual void enter(Queue &queue, const std::function<void()> &work) const = 0;
  virtual void launch(Queue &queue, const Launch &launch) const = 0;
  virtual void fill(Queue &queue, char *address, int64_t bytes, char value) const = 0;
  /// Waits for the queue, so only checking mode uses it.
  virtual std::string read(Queue &queue, const char *address, int64_t bytes) const = 0;
  /// Whether work given to the queue is being recorded rather than run.
  virtual bool isCapturing(Queue &queue) const = 0;
  /// Only a GPU has one.
  virtual Link &getLink(Queue &) const { throw Error("a program for the host has no link"); }
};

/// These take the code out of `program`'s kernels.
std::unique_ptr<Code> loadHostCode(Program &program);
/// `driver` is the library to load. Kernels are loaded when a device first runs one.
std::unique_ptr<Code> loadCudaCode(Program &program, const std::string &driver);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_CODE_H
