//===- Frame.cpp - Run a program's instructions ---------------------------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>
#include <cstring>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

/// A NaN in every floating-point type, and -1 as an integer.
static constexpr int kPoison = 0xFF;
/// Fewer elements than this are not worth waking another thread for.
static constexpr int64_t kGrainElements = 16384;

Frame::Frame(std::shared_ptr<const Executable> executable, std::shared_ptr<const Binding> binding,
             int64_t seed, bool checking)
    : executable(std::move(executable)), binding(std::move(binding)), scalars{seed},
      blocks(getProgram().blocks.size()), checking(checking) {
  scalars.insert(scalars.end(), getBinding().symbols.begin(), getBinding().symbols.end());
}

/// When checking, each segment has a guard of its own at both ends.
int64_t Frame::getMargin(uint32_t block) const {
  return checking && getProgram().blocks[block].kind == Block::Kind::Segment ? kAlignment : 0;
}

char *Frame::getAddress(uint32_t buffer) const {
  uint32_t block = getProgram().buffers[buffer].block;
  if (!blocks[block].owner)
    throw Error("the program uses a block that it does not hold");
  return blocks[block].data + getMargin(block) + binding->bufferOffsets[buffer];
}

void Frame::allocate(uint32_t block, Host &host) {
  int64_t bytes = binding->blockBytes[block] + 2 * getMargin(block);
  blocks[block] = host.allocate(bytes);
  if (checking)
    std::fill_n(blocks[block].data, bytes, static_cast<char>(kPoison));
}

void Frame::launch(const Instruction &instruction, Host &host) {
  const Kernel &kernel = getProgram().kernels[instruction.subject];
  std::vector<void *> buffers;
  buffers.reserve(instruction.operands.size());
  for (uint32_t buffer : instruction.operands)
    buffers.push_back(getAddress(buffer));
  scalars.resize(1 + binding->symbols.size());
  scalars.insert(scalars.end(), instruction.streams.begin(), instruction.streams.end());
  HostKernel entry = executable->getKernel(instruction.subject);
  int64_t grain = kGrainElements / std::max<int64_t>((*binding)(kernel.taskElements), 1);
  host.launch(
      kernel, (*binding)(kernel.tasks), std::max<int64_t>(grain, 1),
      [&](int64_t begin, int64_t end) { entry(buffers.data(), scalars.data(), begin, end); });
}

void Frame::execute(const Instruction &instruction, Host &host) {
  switch (instruction.opcode) {
  case Opcode::Allocate:
    return allocate(instruction.subject, host);
  case Opcode::Release:
    blocks[instruction.subject] = {};
    return;
  case Opcode::Retire:
    if (checking)
      std::memset(getAddress(instruction.subject), kPoison,
                  binding->bufferBytes[instruction.subject]);
    return;
  case Opcode::Launch:
    return launch(instruction, host);
  case Opcode::Call:
    return host.call(*this, instruction.subject);
  case Opcode::Output:
  case Opcode::Gradient:
    return host.deliver(*this, instruction.subject, instruction.operands[0]);
  case Opcode::Pause:
    return;
  }
}

std::vector<uint32_t> runtime::getBuffersWritten(const Program &program,
                                                 const Instruction &instruction) {
  std::vector<uint32_t> written;
  if (instruction.opcode == Opcode::Launch)
    written.assign(instruction.operands.end() - instruction.numWrites, instruction.operands.end());
  if (instruction.opcode == Opcode::Call && program.calls[instruction.subject].writesResults)
    for (int32_t tensor : program.calls[instruction.subject].results)
      written.push_back(program.tensors[tensor].buffer);
  return written;
}

// The guards are whatever the plan put next to the buffer, so that checking
// runs the very offsets that an unchecked run does.
void Frame::executeGuarded(const Instruction &instruction, Host &host) {
  const Program &program = getProgram();
  std::vector<std::pair<char *, char *>> written;
  for (uint32_t buffer : getBuffersWritten(program, instruction))
    if (getMargin(program.buffers[buffer].block) > 0)
      written.emplace_back(getAddress(buffer), getAddress(buffer) + binding->bufferBytes[buffer]);
  std::vector<std::pair<const char *, char>> guards;
  for (auto [begin, end] : written)
    for (const char *edge : {begin - kAlignment, end})
      for (const char *byte = edge; byte < edge + kAlignment; ++byte)
        if (std::ranges::none_of(
                written, [&](auto range) { return range.first <= byte && byte < range.second; }))
          guards.emplace_back(byte, *byte);
  execute(instruction, host);
  if (std::ranges::any_of(guards, [](auto guard) { return *guard.first != guard.second; }))
    throw Error((instruction.opcode == Opcode::Launch ? program.kernels[instruction.subject].name
                                                      : program.calls[instruction.subject].name) +
                " wrote outside its buffer");
}

void Frame::resume(Host &host) {
  const std::vector<Instruction> &instructions = getProgram().instructions;
  if (next == instructions.size())
    throw Error("the program has already finished");
  while (instructions[next++].opcode != Opcode::Pause) {
    if (checking)
      executeGuarded(instructions[next - 1], host);
    else
      execute(instructions[next - 1], host);
  }
}
