//===- ProgramChecker.cpp - Check the references within a program ---------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>
#include <utility>

using namespace lowtide;
using namespace lowtide::runtime;

namespace {

void require(bool holds, const char *what) {
  if (!holds)
    throw Error(std::string("the program is inconsistent: ") + what);
}

/// Checks that each entry of a program refers only to what exists.
struct Checker {
  void size(const Size &value) const {
    require(value.getNumSymbols() <= program.bounds.size(), "a size uses an unknown symbol");
  }

  void tensorIndex(int64_t index) const {
    require(index >= 0 && index < std::ssize(program.tensors), "a tensor does not exist");
  }

  Block::Kind kindOf(uint32_t tensor) const {
    return program.blocks[program.buffers[program.tensors[tensor].buffer].block].kind;
  }

  void memory() const {
    for (int64_t bound : program.bounds)
      require(bound >= 1 && bound <= kMaxSize, "a symbol's bound is out of range");
    for (const ProductBound &product : program.productBounds)
      require(product.most >= 1 && std::ranges::is_sorted(product.symbols) &&
                  !product.symbols.empty() && product.symbols.back() < program.bounds.size(),
              "a product's bound is malformed");
    for (const Block &block : program.blocks)
      require(block.bytes >= 0 && block.bytes <= kMaxSize, "a block's size is out of range");
    for (const Buffer &buffer : program.buffers) {
      require(buffer.block < program.blocks.size(), "a buffer's block does not exist");
      size(buffer.bytes);
      int64_t bytes = program.productBounds.empty()
                          ? buffer.bytes.evaluate(program.bounds)
                          : buffer.bytes.upperBound(program.bounds, program.productBounds);
      require(buffer.offset >= 0 && buffer.offset % kAlignment == 0 &&
                  saturatingAdd(buffer.offset, bytes) <= program.blocks[buffer.block].bytes,
              "a buffer lies outside its block");
    }
    for (const Tensor &tensor : program.tensors) {
      require(tensor.buffer < program.buffers.size(), "a tensor's buffer does not exist");
      require(tensor.sizes.size() == tensor.strides.size() && tensor.elementBytes > 0,
              "a tensor's layout is malformed");
      size(tensor.offset);
      for (const auto *sizes : {&tensor.sizes, &tensor.strides})
        for (const Size &value : *sizes)
          size(value);
    }
  }

  void argument(const Argument &value) const {
    size(value.integer);
    if (value.kind == Argument::Kind::Tensor)
      tensorIndex(value.integer.getConstant());
    for (const Argument &item : value.items)
      argument(item);
  }

  void work() const {
    for (const Kernel &kernel : program.kernels) {
      require(kernel.entry < kernel.code.size(), "a kernel starts outside its code");
      require(kernel.grid.empty() || (kernel.blockThreads >= 1 && kernel.blockThreads <= 1024),
              "a kernel's block size is out of range");
      for (const Kernel::Extent &extent : kernel.grid) {
        require(extent.perBlock >= 1 && extent.perBlock <= kMaxSize,
                "a kernel's grid is malformed");
      }
    }
    std::set<int32_t> defined;
    for (const Call &call : program.calls) {
      if (call.definedSymbol != -1)
        require(call.definedSymbol >= 0 && call.definedSymbol < std::ssize(program.bounds) &&
                    defined.insert(call.definedSymbol).second && !call.writesResults &&
                    !call.isPending,
                "a call defines a symbol that it cannot");
      for (const Argument &value : call.arguments)
        argument(value);
      for (int32_t result : call.results) {
        if (result == -1 && !call.writesResults)
          continue;
        tensorIndex(result);
        require(call.writesResults || kindOf(result) == Block::Kind::Adopted,
                "a call allocates a result that the plan does not adopt");
      }
    }
  }

  void parameters(const std::vector<Parameter> &list, Block::Kind kind) const {
    for (const Parameter &parameter : list) {
      tensorIndex(parameter.tensor);
      require(kindOf(parameter.tensor) == kind, "a parameter has the wrong kind of block");
    }
  }

  void launch(const Instruction &step) const {
    require(step.subject < kernels.size(), "a kernel does not exist");
    const Kernel &kernel = kernels[step.subject];
    require(step.operands.size() == kernel.numBuffers && step.streams.size() == kernel.numStreams &&
                step.numWrites <= step.operands.size(),
            "a launch has the wrong number of operands");
    for (uint32_t buffer : step.operands)
      require(buffer < program.buffers.size(), "a buffer does not exist");
    for (uint32_t symbol : step.symbols)
      require(symbol < program.bounds.size(), "a launch passes an unknown symbol");
    auto passed = [&](const Size &value) {
      if (step.symbols.empty())
        return size(value);
      require(value.getNumSymbols() <= step.symbols.size(), "a launch passes too few symbols");
    };
    passed(kernel.tasks);
    passed(kernel.taskElements);
    for (const Kernel::Extent &extent : kernel.grid)
      passed(extent.points);
  }

  void loop(const Loop &value, const Program &body) const {
    size(value.units);
    require(value.tile >= 1 && value.tile <= kMaxSize, "a loop's tile is out of range");
    for (const Loop::Edge &edge : value.edges) {
      tensorIndex(edge.tensor);
      require(edge.dim >= -1 && edge.dim < std::ssize(program.tensors[edge.tensor].sizes),
              "a loop cuts a dimension that does not exist");
    }
    require(body.kernels.empty() && body.tangents.empty() && body.target == program.target &&
                body.architecture == program.architecture &&
                body.bounds.size() == program.bounds.size() + 2,
            "a loop's body is malformed");
    Checker{body, kernels}.run();
  }

  void instruction(const Instruction &step) const {
    switch (step.opcode) {
    case Instruction::Opcode::Allocate:
    case Instruction::Opcode::Release:
      return require(step.subject < program.blocks.size(), "a block does not exist");
    case Instruction::Opcode::Retire:
      return require(step.subject < program.buffers.size(), "a buffer does not exist");
    case Instruction::Opcode::Launch:
      return launch(step);
    case Instruction::Opcode::Loop:
      return require(step.subject < program.loops.size(), "a loop does not exist");
    case Instruction::Opcode::Call:
      return require(step.subject < program.calls.size(), "a call does not exist");
    case Instruction::Opcode::Output:
    case Instruction::Opcode::Gradient:
      tensorIndex(step.subject);
      require(step.operands.size() == 1, "a result has no position");
      return require(kindOf(step.subject) != Block::Kind::Segment &&
                         (kindOf(step.subject) != Block::Kind::Host ||
                          step.opcode == Instruction::Opcode::Gradient),
                     "a result is in the arena");
    case Instruction::Opcode::Send:
    case Instruction::Opcode::Fetch:
    case Instruction::Opcode::Wait:
      return require(step.operands.size() == 1 &&
                         std::max(step.subject, step.operands[0]) < program.buffers.size(),
                     "a copy's buffer does not exist");
    case Instruction::Opcode::Pause:
      return;
    }
  }

  /// While a copy is in flight, its target is not used, and neither end is written or given up.
  void copies() const {
    using enum Instruction::Opcode;
    std::map<uint32_t, uint32_t> sources; // By target.
    bool isInForward = true;
    for (const Instruction &step : program.instructions) {
      if (step.opcode == Wait) {
        auto copy = sources.extract(step.subject);
        require(copy && copy.mapped() == step.operands[0], "a wait has no copy");
        continue;
      }
      for (auto [target, source] : sources) {
        std::vector<uint32_t> changed = getBuffersWritten(program, step);
        for (uint32_t buffer : {target, source})
          require(std::ranges::count(changed, buffer) == 0 &&
                      (step.opcode != Retire || step.subject != buffer) &&
                      (step.opcode != Release || step.subject != program.buffers[buffer].block),
                  "memory is reused while a copy is in flight");
        require(!getBuffersUsed(program, step).contains(target),
                "a copy is read before the wait for it");
      }
      if (step.opcode == Send || step.opcode == Fetch)
        sources[step.subject] = step.operands[0];
      if (step.opcode == Pause &&
          (std::exchange(isInForward, false) || &step == &program.instructions.back()))
        require(sources.empty(), "a copy is never waited for");
    }
  }

  void run() const {
    memory();
    work();
    parameters(program.inputs, Block::Kind::Input);
    parameters(program.tangents, Block::Kind::Tangent);
    require(program.loops.size() == program.bodies.size(), "a loop has no body");
    for (size_t index = 0; index < program.loops.size(); ++index)
      loop(program.loops[index], program.bodies[index]);
    for (const Instruction &step : program.instructions)
      instruction(step);
    copies();
    require(!program.instructions.empty() &&
                program.instructions.back().opcode == Instruction::Opcode::Pause,
            "the last instruction is not a pause");
  }

  const Program &program;
  const std::vector<Kernel> &kernels;
};

} // namespace

void runtime::checkProgram(const Program &program) { Checker{program, program.kernels}.run(); }
