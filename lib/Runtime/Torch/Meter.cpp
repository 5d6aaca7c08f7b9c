//===- Meter.cpp - Measure what a library call really allocates -----------===//
//
// Both of PyTorch's allocators tell the thread's profiler of every block, so a
// meter poses as a profiler that is interested in nothing else.
//
//===----------------------------------------------------------------------===//

#include "Meter.h"
#include "Tensors.h"

#include <torch/csrc/profiler/orchestration/observer.h>

using namespace lowtide;
using namespace lowtide::runtime;
namespace profiler = torch::profiler::impl;

namespace {

/// The profiler that a meter poses as. It adds up the blocks of one kind of device.
struct Counter final : profiler::ProfilerStateBase {
  explicit Counter(c10::DeviceType device)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)),
        device(device) {}

  bool memoryProfilingEnabled() const override { return true; }
  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  void reportMemoryUsage(void *, int64_t bytes, size_t, size_t, c10::Device where) override {
    std::scoped_lock lock(state_mutex_);
    held += where.type() == device ? bytes : 0;
    peak = std::max(peak, held);
  }

  c10::DeviceType device;
  int64_t held = 0, peak = 0;
};

} // namespace

/// Installs a counter as the thread's profiler, for as long as the meter lives.
struct Meter::State {
  explicit State(c10::DeviceType device) : counter(std::make_shared<Counter>(device)) {}

  std::shared_ptr<Counter> counter;
  // A real profiler's callbacks would take the counter for their own state.
  at::DisableRecordFunctionGuard noCallbacks;
  c10::DebugInfoGuard installed{c10::DebugInfoKind::PROFILER_STATE, counter};
};

Meter::Meter(c10::DeviceType device) : state(std::make_unique<State>(device)) {}
Meter::~Meter() = default;
int64_t Meter::getPeak() const { return state->counter->peak; }
int64_t Meter::getHeld() const { return state->counter->held; }
void Meter::reset() { state->counter->held = state->counter->peak = 0; }

int64_t runtime::countHeldBytes(Frame &frame, size_t index, const Limit &limit) {
  const Program &program = frame.getProgram();
  std::vector<bool> isHandedOver(program.blocks.size());
  for (const Instruction &step : std::span(program.instructions).first(index))
    if (step.opcode == Instruction::Opcode::Gradient && limit.keepsGradients)
      isHandedOver[getBlockOf(program, step.subject)] = true;
  int64_t held = 0;
  for (uint32_t block = 0; block < program.blocks.size(); ++block)
    if (program.blocks[block].kind != Block::Kind::Input &&
        program.blocks[block].kind != Block::Kind::Host &&
        (frame.getBlock(block).owner || isHandedOver[block]))
      held += frame.getBinding().blockBytes[block];
  return held;
}

void runtime::runWithin(const Limit &limit, int64_t held, const std::string &name,
                        c10::DeviceType device, const Action &call) {
  // Whoever profiles a step must see all of it.
  if (profiler::profilerEnabled())
    return call();
  {
    Meter meter(device);
    call();
    held += meter.getPeak();
  }
  if (held > limit.bytes)
    limit.report(name, held);
}
