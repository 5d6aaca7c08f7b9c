//===- Program.h - A compiled training step -------------------------------===//
//
// The contents of a program file: kernels, library calls, the memory plan, and
// one list of instructions that runs forward and then each stage of backward.
// Entries refer to each other by their index in the program's tables.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_PROGRAM_H
#define LOWTIDE_RUNTIME_PROGRAM_H

#include "lowtide/Support/Size.h"

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide::runtime {

constexpr uint32_t kProgramVersion = 6;

/// No grid has more threads. So a kernel can tell how far its loops may step past their end.
constexpr int64_t kMaxGridThreads = int64_t{1} << 24;

/// Each buffer of a GPU kernel starts at a multiple of this, its widest access.
constexpr int64_t kVectorBytes = 16;

/// What the runtime throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Memory that is acquired and released as a whole.
struct Block {
  enum class Kind : uint8_t {
    Input,   ///< The caller's tensor.
    Tangent, ///< The gradient of an output, given when backward starts.
    Segment, ///< A part of the arena.
    Owned,   ///< Allocated alone, because it escapes to the caller.
    Adopted, ///< Allocated by a library call as its result.
    Host,    ///< Pinned memory, in which values wait for backward.
    Last = Host
  };
  Kind kind = Kind::Segment;
  int64_t bytes = 0; ///< This is its size when every symbol is at its bound.
};

/// A range of a block, in use from instruction `first` to instruction `last`.
struct Buffer {
  uint32_t block = 0;
  int64_t offset = 0; ///< This holds when every symbol is at its bound.
  Size bytes;
  uint32_t first = 0, last = 0;
};

/// A strided view of a buffer, counted in elements.
struct Tensor {
  uint32_t buffer = 0;
  std::string type; ///< The element type as MLIR spells it.
  uint32_t elementBytes = 0;
  std::vector<Size> sizes, strides;
  Size offset;
};

/// The generated code of one loop nest, and the shape of its launch.
struct Kernel {
  struct Extent {
    Size points;
    int64_t perBlock = 1;
  };

  struct Cubin {
    uint32_t architecture = 0; ///< The compute capability times ten.
    std::string image;
  };

  std::string name;
  /// Position-independent machine code, PTX, or for the emulator LLVM IR.
  std::string code;
  uint64_t entry = 0; ///< Where in machine code the kernel starts.
  uint32_t numBuffers = 0;
  uint32_t numStreams = 0; ///< How many random sequences it draws from.
  /// On the host: independent pieces of work, and the elements in each.
  Size tasks, taskElements;
  /// On a GPU: the threads of a block, and the extents that blocks tile.
  uint32_t blockThreads = 0;
  std::vector<Extent> grid;
  std::vector<Cubin> cubins;
};

/// One argument of a library call.
struct Argument {
  enum class Kind : uint8_t { None, Bool, Int, Float, String, Tensor, List, Last = List };
  Kind kind = Kind::None;
  Size integer; ///< A bool, an int or the index of a tensor.
  double real = 0;
  std::string text;
  std::vector<Argument> items;
};

/// A call of a library operator, by its name.
struct Call {
  /// The operator that copies its second argument into its first.
  static constexpr const char *kCopy = "aten::copy_";

  std::string name, overload;
  std::vector<Argument> arguments;
  /// Whether the results are passed as trailing `out=` arguments. Otherwise
  /// the call allocates them and the plan adopts them.
  bool writesResults = false;
  /// A tensor for each flattened result, or -1 for one that is dropped.
  std::vector<int32_t> results;
  /// Whether it is still writing its results when it returns, so that they must not be touched.
  bool isPending = false;
  /// Unless it is -1, this symbol is set to one more than `definingDim` of the first result kept.
  int32_t definedSymbol = -1;
  uint32_t definingDim = 0;
};

/// Runs a body once for each `tile` of its `units`. The body's inputs are the edges, and its last
/// two symbols are the number of the tile, from 1, and the units in it.
struct Loop {
  struct Edge {
    uint32_t tensor = 0;
    int32_t dim = -1; ///< The one to cut. A result without one is a sum, and starts as zeros.
    bool isResult = false;
  };

  Size units;
  int64_t tile = 1;
  std::vector<Edge> edges;
};

/// One step of the executor.
struct Instruction {
  enum class Opcode : uint8_t {
    Allocate, ///< Acquire block `subject`.
    Release,  ///< Give up block `subject`.
    Retire,   ///< Buffer `subject` of a segment is dead.
    Launch,   ///< Run kernel `subject` on the buffers `operands`: reads, then writes.
    Call,     ///< Run call `subject`.
    Output,   ///< Tensor `subject` is output `operands[0]` of forward.
    Gradient, ///< Tensor `subject` is the gradient of input `operands[0]`.
    Pause,    ///< Forward, or a stage of backward, ends.
    Loop,     ///< Run loop `subject`.
    Send,     ///< Start to copy buffer `operands[0]` into buffer `subject`, on the host.
    Fetch,    ///< The same, from the host to the device.
    Wait,     ///< End the copy from buffer `operands[0]` into buffer `subject`.
    Last = Wait
  };
  Opcode opcode = Opcode::Pause;
  uint32_t subject = 0;
  std::vector<uint32_t> operands;
  uint32_t numWrites = 0;        ///< How many of a launch's operands it writes.
  std::vector<uint32_t> streams; ///< The random sequences that a launch draws from.
  /// The symbols that a launch passes, as its kernel numbers them. If this is empty, it passes all.
  std::vector<uint32_t> symbols;
};

/// A tensor that the caller supplies: input `index`, or the tangent of output `index`.
struct Parameter {
  uint32_t index = 0, tensor = 0;
  bool written = false;
};

/// The figures of a plan, for reports and for sharing a budget among graphs.
struct Summary {
  int64_t peakBytes = 0;  ///< The most held on top of the inputs.
  int64_t arenaBytes = 0; ///< The most held in segments.
  int64_t inputBytes = 0;
  int64_t placedBytes = 0, adoptedBytes = 0; ///< Totals over all buffers.
  double seconds = 0;
  /// The plans that the budget chose among, fastest first: the budget that each
  /// needs, the bytes that it saves for backward, and its time.
  std::vector<int64_t> frontierBytes, frontierSaved;
  std::vector<double> frontierSeconds;
  double eagerSeconds = 0;
  int64_t hostBytes = 0; ///< The pinned memory that a call takes.
};

/// A compiled training step: its tables, and the instructions that refer to them.
struct Program {
  /// "cuda", "emulated-cuda", or the host triple that the kernels were compiled for.
  std::string target;
  std::vector<int64_t> bounds; ///< The largest value that each symbol may take.
  std::vector<ProductBound> productBounds;
  bool usesSeed = false;
  Summary summary;
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  std::vector<Tensor> tensors;
  std::vector<Kernel> kernels;
  std::vector<Call> calls;
  std::vector<Parameter> inputs, tangents;
  std::vector<Instruction> instructions;
  /// The least compute capability that runs the PTX, times ten.
  uint32_t architecture = 0;
  std::vector<Loop> loops;
  /// One for each loop. They launch the outermost program's kernels.
  std::vector<Program> bodies;
};

std::string writeProgram(const Program &program);

/// Throws `Error` if `bytes` is not an intact program of a known version.
Program readProgram(std::string_view bytes);

/// Throws `Error` if an index, a symbol or an offset is out of range.
void checkProgram(const Program &program);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_PROGRAM_H
