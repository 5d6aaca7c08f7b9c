//===- Executor.h - Run a program -----------------------------------------===//
//
// An Executable is a loaded program. A Binding fixes its symbols. A Frame is
// one call in progress, and owns that call's memory, so calls never share any.
// Allocation, threads and library calls come from a Host.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_EXECUTOR_H
#define LOWTIDE_RUNTIME_EXECUTOR_H

#include "lowtide/Runtime/Program.h"

#include <functional>
#include <memory>

namespace lowtide::runtime {

/// A generated host kernel. It runs the tasks [begin, end). `scalars` holds the
/// seed, the symbols, and then the random streams.
using HostKernel = void (*)(void *const *buffers, const int64_t *scalars, int64_t begin,
                            int64_t end);

class Executable {
public:
  explicit Executable(Program program);

  const Program &getProgram() const { return program; }
  HostKernel getKernel(uint32_t index) const { return kernels[index]; }

private:
  Program program;
  std::shared_ptr<void> code;
  std::vector<HostKernel> kernels;
};

/// The sizes and offsets of a program for one value of each symbol.
struct Binding {
  /// Throws `Error` if a symbol is out of bounds or a tensor leaves its buffer.
  Binding(const Program &program, std::vector<int64_t> symbols);

  int64_t operator()(const Size &size) const { return size.evaluate(symbols); }

  std::vector<int64_t> symbols, blockBytes, bufferOffsets, bufferBytes;
};

/// A block's memory. The host chooses what `owner` points to.
struct Memory {
  std::shared_ptr<void> owner;
  char *data = nullptr;
};

/// The planned buffers that `instruction` writes into.
std::vector<uint32_t> getBuffersWritten(const Program &program, const Instruction &instruction);

class Frame;

class Host {
public:
  virtual ~Host() = default;
  virtual Memory allocate(int64_t bytes) = 0;
  /// Runs `body` over ranges of at least `grain` tasks that cover [0, tasks).
  virtual void launch(const Kernel &kernel, int64_t tasks, int64_t grain,
                      const std::function<void(int64_t, int64_t)> &body) = 0;
  /// Runs a call, and gives `frame` the blocks that it adopts.
  virtual void call(Frame &frame, uint32_t index) = 0;
  /// Takes the tensor of an Output or Gradient instruction.
  virtual void deliver(Frame &frame, uint32_t tensor, uint32_t position) = 0;
};

class Frame {
public:
  /// With `checking`, segments are poisoned wherever no buffer is live, and the
  /// bytes on both sides of each written buffer must come through unchanged.
  Frame(std::shared_ptr<const Executable> executable, std::shared_ptr<const Binding> binding,
        int64_t seed, bool checking);

  /// Runs up to and including the next pause.
  void resume(Host &host);

  const Program &getProgram() const { return executable->getProgram(); }
  const Binding &getBinding() const { return *binding; }
  /// Empty while the block is not held.
  Memory &getBlock(uint32_t block) { return blocks[block]; }
  char *getAddress(uint32_t buffer) const;

private:
  void execute(const Instruction &instruction, Host &host);
  void allocate(uint32_t block, Host &host);
  void launch(const Instruction &instruction, Host &host);
  void executeGuarded(const Instruction &instruction, Host &host);
  int64_t getMargin(uint32_t block) const;

  std::shared_ptr<const Executable> executable;
  std::shared_ptr<const Binding> binding;
  std::vector<int64_t> scalars;
  std::vector<Memory> blocks;
  size_t next = 0;
  bool checking;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_EXECUTOR_H
