//===- Uses.cpp - The buffers that an instruction touches -----------------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

std::vector<uint32_t> runtime::getBuffersWritten(const Program &program,
                                                 const Instruction &instruction) {
  std::vector<uint32_t> written;
  if (instruction.opcode == Opcode::Launch)
    written.assign(instruction.operands.end() - instruction.numWrites, instruction.operands.end());
  if (instruction.opcode == Opcode::Call && program.calls[instruction.subject].writesResults)
    for (int32_t tensor : program.calls[instruction.subject].results)
      written.push_back(program.tensors[tensor].buffer);
  if (instruction.opcode == Opcode::Loop)
    for (const Loop::Edge &edge : program.loops[instruction.subject].edges)
      if (edge.isResult)
        written.push_back(program.tensors[edge.tensor].buffer);
  if (instruction.opcode == Opcode::Send || instruction.opcode == Opcode::Fetch)
    written.push_back(instruction.subject);
  return written;
}

static void forEachTensor(const std::vector<Argument> &arguments,
                          const std::function<void(int64_t)> &visit) {
  for (const Argument &argument : arguments) {
    if (argument.kind == Argument::Kind::Tensor)
      visit(argument.integer.getConstant());
    forEachTensor(argument.items, visit);
  }
}

std::set<uint32_t> runtime::getBuffersUsed(const Program &program, const Instruction &instruction) {
  std::set<uint32_t> buffers;
  auto addTensor = [&](int64_t tensor) {
    if (tensor >= 0)
      buffers.insert(program.tensors[tensor].buffer);
  };
  if (instruction.opcode == Opcode::Launch)
    buffers.insert(instruction.operands.begin(), instruction.operands.end());
  if (instruction.opcode == Opcode::Send || instruction.opcode == Opcode::Fetch)
    buffers = {instruction.subject, instruction.operands[0]};
  if (instruction.opcode == Opcode::Call) {
    forEachTensor(program.calls[instruction.subject].arguments, addTensor);
    std::ranges::for_each(program.calls[instruction.subject].results, addTensor);
  }
  if (instruction.opcode == Opcode::Loop)
    for (const Loop::Edge &edge : program.loops[instruction.subject].edges)
      addTensor(edge.tensor);
  if (instruction.opcode == Opcode::Output || instruction.opcode == Opcode::Gradient)
    addTensor(instruction.subject);
  return buffers;
}

std::set<uint32_t> runtime::getBlocksUsed(const Program &program, const Instruction &instruction) {
  std::set<uint32_t> blocks;
  for (uint32_t buffer : getBuffersUsed(program, instruction))
    blocks.insert(program.buffers[buffer].block);
  return blocks;
}
