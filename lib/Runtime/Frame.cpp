//===- Frame.cpp - Run a program's instructions ---------------------------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>
#include <utility>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

/// A NaN in every floating-point type, and -1 as an integer.
static constexpr char kPoison = static_cast<char>(0xFF);

Frame::Frame(std::shared_ptr<const Executable> executable, std::shared_ptr<const Binding> binding,
             Memory seed, bool checking)
    : executable(std::move(executable)), given(std::move(binding)), seed(std::move(seed)),
      blocks(getProgram().blocks.size()), checking(checking) {}

/// When checking, each segment has a guard of its own at both ends.
int64_t Frame::getMargin(uint32_t block) const {
  return checking && getProgram().blocks[block].kind == Block::Kind::Segment ? kAlignment : 0;
}

char *Frame::getAddress(uint32_t buffer) const {
  uint32_t block = getProgram().buffers[buffer].block;
  if (!blocks[block].owner)
    throw Error("the program uses a block that it does not hold");
  return blocks[block].data + getMargin(block) + getBinding().bufferOffsets[buffer];
}

void Frame::define(uint32_t symbol, int64_t value) {
  if (!own)
    own = *given;
  own->define(getProgram(), symbol, value, executable->getDependents(symbol));
}

void Frame::allocate(uint32_t block, Host &host) {
  int64_t bytes = getBinding().blockBytes[block] + 2 * getMargin(block);
  if (const Block &planned = getProgram().blocks[block]; planned.kind == Block::Kind::Host) {
    // As much as the bounds need, so that calls of any size share it.
    auto pinned = executable->getCode().getLink(host).borrow(host.stream, planned.bytes);
    blocks[block] = {pinned, pinned.get()};
  } else {
    blocks[block] = host.allocate(bytes);
  }
  if (checking)
    executable->getCode().fill(host, blocks[block].data, bytes, kPoison);
}

/// A retained graph holds the block too, and must find it as forward left it.
void Frame::unsharePinned(uint32_t block, Host &host) {
  Memory shared = blocks[block];
  allocate(block, host);
  auto ends = std::make_shared<std::pair<Memory, Memory>>(blocks[block], shared);
  executable->getCode()
      .getLink(host)
      .start(host.stream, Direction::ToHost, blocks[block].data, shared.data,
             getBinding().blockBytes[block], std::move(ends))
      ->wait(host.stream);
}

void Frame::launch(const Instruction &instruction, Host &host) {
  const Kernel &kernel = executable->getKernel(instruction.subject);
  if (!instruction.streams.empty() && !seed.data)
    throw Error(kernel.name + " draws random numbers, and the call has no seed");
  std::vector<void *> buffers(instruction.operands.size());
  std::vector<int64_t> bytes(buffers.size());
  for (size_t index = 0; index < buffers.size(); ++index) {
    buffers[index] = getAddress(instruction.operands[index]);
    bytes[index] = getBinding().bufferBytes[instruction.operands[index]];
  }
  const std::vector<int64_t> &all = getBinding().symbols;
  std::vector<int64_t> some(instruction.symbols.size());
  std::ranges::transform(instruction.symbols, some.begin(), [&](uint32_t at) { return all[at]; });
  Launch launch{kernel, instruction, buffers, bytes, some.empty() ? all : some, seed.data};
  host.profile(kernel, [&] { executable->getCode().launch(host, launch); });
}

void Frame::startCopy(const Instruction &instruction, Host &host) {
  uint32_t target = instruction.subject, source = instruction.operands[0];
  const std::vector<Buffer> &buffers = getProgram().buffers;
  auto ends = std::make_shared<std::pair<Memory, Memory>>(blocks[buffers[target].block],
                                                          blocks[buffers[source].block]);
  transfers[target] = executable->getCode().getLink(host).start(
      host.stream, instruction.opcode == Opcode::Send ? Direction::ToHost : Direction::ToDevice,
      getAddress(target), getAddress(source),
      std::min(getBinding().bufferBytes[target], getBinding().bufferBytes[source]),
      std::move(ends));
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
      executable->getCode().fill(host, getAddress(instruction.subject),
                                 getBinding().bufferBytes[instruction.subject], kPoison);
    return;
  case Opcode::Launch:
    return launch(instruction, host);
  case Opcode::Call:
    return host.call(*this, instruction.subject);
  case Opcode::Loop:
    return host.loop(*this, instruction.subject);
  case Opcode::Send:
  case Opcode::Fetch:
    return startCopy(instruction, host);
  case Opcode::Wait:
    transfers.at(instruction.subject)->wait(host.stream);
    transfers.erase(instruction.subject);
    return;
  case Opcode::Output:
  case Opcode::Gradient:
    return host.deliver(*this, instruction.subject, instruction.operands[0]);
  case Opcode::Pause:
    return;
  }
}

// The guards are whatever the plan put next to the buffer, so that checking
// runs the very offsets that an unchecked run does.
void Frame::executeGuarded(const Instruction &instruction, Host &host) {
  const Program &program = getProgram();
  std::vector<std::pair<char *, char *>> written;
  for (uint32_t buffer : getBuffersWritten(program, instruction))
    if (getMargin(program.buffers[buffer].block) > 0)
      written.emplace_back(getAddress(buffer),
                           getAddress(buffer) + getBinding().bufferBytes[buffer]);
  auto readGuards = [&] {
    std::string guards;
    for (auto [begin, end] : written) {
      for (const char *byte : {begin - kAlignment, end}) {
        for (char value : executable->getCode().read(host, byte, kAlignment)) {
          if (std::ranges::none_of(
                  written, [&](auto range) { return range.first <= byte && byte < range.second; }))
            guards += value;
          ++byte;
        }
      }
    }
    return guards;
  };
  std::string before = readGuards();
  execute(instruction, host);
  if (readGuards() == before)
    return;
  std::string name = "a loop";
  if (instruction.opcode == Opcode::Launch)
    name = executable->getKernel(instruction.subject).name;
  else if (instruction.opcode == Opcode::Call)
    name = program.calls[instruction.subject].name;
  throw Error(name + " wrote outside its buffer");
}

void Frame::executeSupervised(size_t index, Host &host) {
  const Instruction &instruction = getProgram().instructions[index];
  // A neighbour that is being fetched changes at any moment, so it cannot serve as a guard.
  bool isGuarded = checking && instruction.opcode != Opcode::Fetch &&
                   (transfers.empty() || getProgram().target != "cuda");
  auto work = [&] { isGuarded ? executeGuarded(instruction, host) : execute(instruction, host); };
  host.supervise(*this, index, std::ref(work));
}

void Frame::executeStretch(const Stretch &stretch, Host &host) {
  const Program &program = getProgram();
  std::span steps(program.instructions.data() + stretch.begin, stretch.end - stretch.begin);
  auto executeThose = [&](bool allocate) {
    for (size_t index = stretch.begin; index < stretch.end; ++index)
      if ((program.instructions[index].opcode == Opcode::Allocate) == allocate)
        executeSupervised(index, host);
  };
  executeThose(/*allocate=*/true);
  if (!spilled.empty())
    return executeThose(/*allocate=*/false);
  Replays::Key key = getBinding().symbols;
  key.insert(key.end(), {host.device, reinterpret_cast<intptr_t>(host.stream),
                         stretch.draws ? reinterpret_cast<intptr_t>(seed.data) : 0});
  for (uint32_t block : stretch.blocks)
    key.push_back(reinterpret_cast<intptr_t>(blocks[block].data));
  executable->getReplays().run(stretch, key, host.recorder, [&] {
    for (const Instruction &step : steps)
      if (isRecordable(program, step))
        execute(step, host);
  });
  for (const Instruction &step : steps)
    if (step.opcode != Opcode::Allocate && !isRecordable(program, step))
      execute(step, host);
}

void Frame::resume(Host &host) {
  const std::vector<Instruction> &instructions = getProgram().instructions;
  if (next == instructions.size())
    throw Error("the program has already finished");
  executable->getCode().enter(host, [&] {
    for (uint32_t block : std::exchange(sharedPinned, {}))
      unsharePinned(block, host);
    // Within the caller's own capture, launches become part of the caller's graph.
    bool replays = host.recorder && !checking && !executable->getCode().isCapturing(host);
    for (; instructions[next].opcode != Opcode::Pause; ++next) {
      const Stretch *stretch = replays ? executable->getReplays().findStretch(next) : nullptr;
      if (stretch && spilled.empty()) {
        executeStretch(*stretch, host);
        next = stretch->end - 1;
      } else {
        executeSupervised(next, host);
      }
    }
    ++next;
  });
}
