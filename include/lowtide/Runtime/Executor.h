//===- Executor.h - Run a program -----------------------------------------===//
//
// An Executable is a loaded program. A Binding fixes its symbols. A Frame is
// one call in progress, and owns that call's memory, so calls never share any.
// Allocation, threads and library calls come from a Host.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_EXECUTOR_H
#define LOWTIDE_RUNTIME_EXECUTOR_H

#include "lowtide/Runtime/Code.h"
#include "lowtide/Runtime/Replay.h"

#include <map>
#include <set>

namespace lowtide::runtime {

/// The buffers and tensors whose sizes use one symbol.
struct Dependents {
  std::vector<uint32_t> buffers, tensors;
};

/// For each symbol that a call of `program` defines.
std::map<uint32_t, Dependents> findDependents(const Program &program);

/// A program whose kernels are loaded. All calls of the program share it.
class Executable {
public:
  /// `emulator` is the library that stands in for the driver under "emulated-cuda".
  explicit Executable(Program program, const std::string &emulator = "");
  /// The body of a loop of `outer`, whose kernels it shares.
  Executable(std::shared_ptr<const Executable> outer, uint32_t loop);

  const Program &getProgram() const { return outer ? outer->getProgram().bodies[loop] : program; }
  const Kernel &getKernel(uint32_t index) const { return getRoot().program.kernels[index]; }
  const Code &getCode() const { return *getRoot().code; }
  Replays &getReplays() const { return replays; }
  const Dependents &getDependents(uint32_t symbol) const { return dependents.at(symbol); }

private:
  const Executable &getRoot() const { return outer ? outer->getRoot() : *this; }

  std::shared_ptr<const Executable> outer;
  uint32_t loop = 0;
  Program program;
  std::unique_ptr<Code> code;
  mutable Replays replays{program};
  std::map<uint32_t, Dependents> dependents = findDependents(getProgram());
};

/// The sizes and offsets of a program for one value of each symbol.
///
/// A symbol that a call defines starts as the most that it can be, and offsets are laid out for
/// that.
struct Binding {
  /// Throws `Error` if a symbol is out of bounds or a tensor leaves its buffer.
  Binding(const Program &program, std::vector<int64_t> symbols);

  /// Lowers a symbol that a call defines to its real value. Throws as the constructor does.
  void define(const Program &program, uint32_t symbol, int64_t value, const Dependents &dependents);

  int64_t operator()(const Size &size) const { return size.evaluate(symbols); }

  std::vector<int64_t> symbols, blockBytes, bufferOffsets, bufferBytes;
  std::vector<bool> isAwaited; ///< By symbol: whether a call has yet to define it.
};

/// A block's memory. The host chooses what `owner` points to, except in a pinned block. Copies into
/// one of those may still be queued, so only the executor touches it, and only on a stream.
struct Memory {
  std::shared_ptr<void> owner;
  char *data = nullptr;
};

/// The planned buffers that `instruction` writes into.
std::vector<uint32_t> getBuffersWritten(const Program &program, const Instruction &instruction);
/// The buffers whose contents `instruction` reads, writes or hands over.
std::set<uint32_t> getBuffersUsed(const Program &program, const Instruction &instruction);
/// The blocks of those.
std::set<uint32_t> getBlocksUsed(const Program &program, const Instruction &instruction);

class Frame;

/// What the executor needs from the framework around it: memory, library calls and a way out.
class Host : public Queue {
public:
  virtual Memory allocate(int64_t bytes) = 0;
  /// Runs `launch` under the kernel's name.
  virtual void profile(const Kernel &kernel, const Action &launch) = 0;
  /// Runs a call, and gives `frame` the blocks that it adopts.
  virtual void call(Frame &frame, uint32_t index) = 0;
  virtual void loop(Frame &frame, uint32_t index) = 0;
  /// Takes the tensor of an Output or Gradient instruction.
  virtual void deliver(Frame &frame, uint32_t tensor, uint32_t position) = 0;
  /// Runs instruction `index` of the frame as `work`. A host may watch it, or make room for it.
  virtual void supervise(Frame &, size_t /*index*/, const Action &work) { work(); }

  Recorder recorder; ///< This is empty unless CUDA graphs are wanted.
};

/// One call in progress: the blocks that it holds, and the instruction that it has reached.
class Frame {
public:
  /// `seed` is eight bytes on the device, and may be empty if the program uses none.
  /// With `checking`, segments are poisoned wherever no buffer is live, and the
  /// bytes on both sides of each written buffer must come through unchanged.
  Frame(std::shared_ptr<const Executable> executable, std::shared_ptr<const Binding> binding,
        Memory seed, bool checking);

  /// Runs up to and including the next pause.
  void resume(Host &host);

  const Program &getProgram() const { return executable->getProgram(); }
  const Binding &getBinding() const { return own ? *own : *given; }
  /// Sets a symbol that a call defines. References to the binding do not survive this.
  void define(uint32_t symbol, int64_t value);
  /// The result is empty while the block is not held.
  Memory &getBlock(uint32_t block) { return blocks[block]; }
  /// Has the frame work on a copy of this pinned block, from when it next resumes.
  void markShared(uint32_t block) { sharedPinned.push_back(block); }
  /// The blocks that the host has moved off the device, and brings back when they are used.
  std::map<uint32_t, Memory> &getSpilled() { return spilled; }
  char *getAddress(uint32_t buffer) const;

private:
  void executeSupervised(size_t index, Host &host);
  void execute(const Instruction &instruction, Host &host);
  void allocate(uint32_t block, Host &host);
  void unsharePinned(uint32_t block, Host &host);
  void launch(const Instruction &instruction, Host &host);
  void startCopy(const Instruction &instruction, Host &host);
  void executeGuarded(const Instruction &instruction, Host &host);
  void executeStretch(const Stretch &stretch, Host &host);
  int64_t getMargin(uint32_t block) const;

  std::shared_ptr<const Executable> executable;
  std::shared_ptr<const Binding> given; // Other calls share this one.
  std::optional<Binding> own;           // A copy of it, once a call has defined a symbol.
  Memory seed;
  std::vector<Memory> blocks;
  std::vector<uint32_t> sharedPinned;
  std::map<uint32_t, Memory> spilled;
  /// By target. Each keeps its two blocks alive, so neither can be spilled.
  std::map<uint32_t, std::shared_ptr<Link::Transfer>> transfers;
  size_t next = 0;
  bool checking;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_EXECUTOR_H
