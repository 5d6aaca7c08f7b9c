//===- Replay.cpp - Run stretches of a program as CUDA graphs -------------===//

#include "lowtide/Runtime/Replay.h"
#include "lowtide/Runtime/Executor.h"

#include <algorithm>
#include <set>

using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

/// Launching a graph costs about as much as launching two kernels.
static constexpr int kLeastWork = 3;
/// For each stretch. Once it has this many recordings, other addresses launch one by one.
static constexpr size_t kMaxRecordings = 8, kMaxSeen = 16;

bool lowtide::runtime::isRecordable(const Program &program, const Instruction &instruction) {
  if (instruction.opcode != Opcode::Call)
    return instruction.opcode == Opcode::Launch;
  // A call that sends its result to the host decides there what to launch.
  const Call &call = program.calls[instruction.subject];
  return call.writesResults && std::ranges::none_of(call.results, [&](int32_t result) {
           return result >= 0 &&
                  program.blocks[program.buffers[program.tensors[result].buffer].block].kind ==
                      Block::Kind::Host;
         });
}

std::vector<Stretch> lowtide::runtime::findStretches(const Program &program) {
  std::vector<Stretch> stretches;
  std::set<uint32_t> blocks;
  size_t begin = 0;
  int work = 0;
  bool hasReleased = false, draws = false;
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction &step = program.instructions[index];
    bool isWork = isRecordable(program, step);
    bool interrupts = step.opcode == Opcode::Pause || step.opcode == Opcode::Loop ||
                      step.opcode == Opcode::Send || step.opcode == Opcode::Fetch ||
                      step.opcode == Opcode::Wait || (step.opcode == Opcode::Call && !isWork);
    if (interrupts || (step.opcode == Opcode::Allocate && hasReleased)) {
      if (work >= kLeastWork)
        stretches.push_back({begin, index, {blocks.begin(), blocks.end()}, draws});
      begin = index + (interrupts ? 1 : 0);
      blocks.clear();
      work = 0;
      hasReleased = draws = false;
    }
    // An input's memory is not the plan's, so when it goes does not move the peak.
    hasReleased |=
        step.opcode == Opcode::Release && program.blocks[step.subject].kind != Block::Kind::Input;
    if (isWork) {
      blocks.merge(getBlocksUsed(program, step));
      draws |= !step.streams.empty();
      ++work;
    }
  }
  return stretches;
}

Replays::Replays(const Program &program) {
  for (const Stretch &stretch : findStretches(program))
    histories[stretch.begin].stretch = stretch;
}

const Stretch *Replays::findStretch(size_t instruction) const {
  auto found = histories.find(instruction);
  return found == histories.end() ? nullptr : &found->second.stretch;
}

void Replays::run(const Stretch &stretch, const Key &key, const Recorder &record,
                  const Action &work) {
  History &history = histories.at(stretch.begin);
  const Action *action = &work;
  bool records = false;
  {
    std::scoped_lock lock(mutex);
    if (auto found = history.recordings.find(key); found != history.recordings.end()) {
      action = &found->second;
    } else if (history.recordings.size() < kMaxRecordings) {
      records = std::erase(history.seen, key) > 0;
      history.seen.push_front(key);
      history.seen.resize(std::min(history.seen.size(), kMaxSeen));
    }
  }
  // Recording may wait for Python's lock, so it must not hold this one.
  if (records) {
    Action replay = record(work);
    std::scoped_lock lock(mutex);
    action = &history.recordings.try_emplace(key, std::move(replay)).first->second;
  }
  (*action)();
}
