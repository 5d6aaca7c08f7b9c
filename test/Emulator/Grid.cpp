//===- Grid.cpp - Run a kernel's threads on one host thread ---------------===//
//
// Blocks run one after another. Each thread of a block is a fiber that runs
// until it must wait at a barrier or a shuffle, so one may get as far ahead of
// the others as the hardware would ever let it.
//
//===----------------------------------------------------------------------===//

#include "Grid.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <utility>

using namespace lowtide::emulator;

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = size_t{1} << 19;

class Grid {
public:
  Grid(Launch launch, unsigned order)
      : launch(std::move(launch)), order(order), random(order),
        sanitizer(this->launch.buffers, {this->launch.kernel->shared,
                                         static_cast<size_t>(this->launch.kernel->numShared)}),
        fibers(this->launch.kernel->synchronizes != 0 ? this->launch.threads : 1) {
    for (int64_t &parameter : this->launch.parameters)
      parameters.push_back(&parameter);
  }

  std::string run() {
    for (unsigned number : arrange(launch.blocks)) {
      block = number;
      if (fault.empty())
        runBlock();
    }
    return fault;
  }

  void access(int64_t address, int64_t bytes, int64_t alignment, Space space, Access kind,
              int64_t origin) {
    if (std::string problem =
            sanitizer.check(address, bytes, alignment, space, kind, origin, {block, thread, epoch});
        !problem.empty())
      stop(problem);
  }

  void barrier(const void *site) {
    fibers[thread].site = site;
    wait(State::AtBarrier);
  }

  uint32_t shuffle(uint32_t members, uint32_t value, unsigned source) {
    if ((members >> thread % kWarp & 1) == 0 || (members >> source & 1) == 0)
      stop("a shuffle with a lane that is not in its mask");
    Fiber &self = fibers[thread];
    self.members = members;
    self.offered = value;
    self.source = source;
    self.state = State::AtShuffle;
    std::span warp = std::span(fibers).subspan(thread - thread % kWarp);
    auto forAll = [&](auto test) {
      for (unsigned lane = 0; lane < kWarp; ++lane)
        if ((members >> lane & 1) != 0 && (lane >= warp.size() || !test(warp[lane])))
          return false;
      return true;
    };
    if (forAll(
            [&](Fiber &lane) { return lane.state == State::AtShuffle && lane.members == members; }))
      forAll([&](Fiber &lane) {
        lane.received = warp[lane.source].offered;
        lane.state = State::Ready;
        return true;
      });
    else
      wait(State::AtShuffle);
    return self.received;
  }

  [[noreturn]] void stop(const std::string &problem) {
    fault =
        "block " + std::to_string(block) + ", thread " + std::to_string(thread) + ": " + problem;
    setcontext(&scheduler);
    std::abort();
  }

  Launch launch;
  unsigned block = 0, thread = 0;

private:
  enum class State : uint8_t { Ready, AtBarrier, AtShuffle, Done };

  struct Fiber {
    ucontext_t context{};
    State state = State::Ready;
    const void *site = nullptr;
    uint32_t members = 0, offered = 0, source = 0, received = 0;
  };

  std::vector<unsigned> arrange(unsigned count) {
    std::vector<unsigned> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order == 1)
      std::ranges::reverse(numbers);
    else if (order > 1)
      std::shuffle(numbers.begin(), numbers.end(), random);
    return numbers;
  }

  void wait(State state) {
    fibers[thread].state = state;
    swapcontext(&fibers[thread].context, &scheduler);
  }

  /// Threads that never wait share one fiber.
  void runFiber() {
    Fiber &self = fibers[thread];
    if (launch.kernel->synchronizes != 0) {
      launch.kernel->entry(parameters.data());
    } else {
      for (unsigned number : arrange(launch.threads)) {
        thread = number;
        launch.kernel->entry(parameters.data());
      }
    }
    self.state = State::Done;
  }

  void startFibers();

  void runBlock() {
    sanitizer.startBlock();
    startFibers();
    for (epoch = 1;; ++epoch) {
      for (bool ran = true; std::exchange(ran, false);) {
        for (unsigned number : arrange(fibers.size())) {
          if (fibers[number].state != State::Ready || !fault.empty())
            continue;
          thread = number;
          ran = true;
          swapcontext(&scheduler, &fibers[number].context);
        }
      }
      auto isDone = [](const Fiber &fiber) { return fiber.state == State::Done; };
      if (!fault.empty() || std::ranges::all_of(fibers, isDone))
        return;
      for (Fiber &fiber : fibers) {
        if (fiber.state != State::AtBarrier || fiber.site != fibers[0].site)
          fault = "block " + std::to_string(block) +
                  ": threads wait at a barrier or a shuffle that others do not reach";
        fiber.state = State::Ready;
      }
    }
  }

  unsigned order, epoch = 0;
  std::mt19937 random;
  Sanitizer sanitizer;
  std::vector<Fiber> fibers;
  std::vector<void *> parameters;
  ucontext_t scheduler{};
  std::string fault;
};

Grid *running = nullptr;

void Grid::startFibers() {
  static std::vector<std::unique_ptr<std::array<char, kStackBytes>>> stacks;
  for (size_t number = 0; number < fibers.size(); ++number) {
    if (number == stacks.size())
      stacks.push_back(std::make_unique_for_overwrite<std::array<char, kStackBytes>>());
    ucontext_t &context = fibers[number].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[number]->data(), .ss_size = kStackBytes};
    context.uc_link = &scheduler;
    makecontext(&context, [] { running->runFiber(); }, 0);
    fibers[number].state = State::Ready;
  }
}

} // namespace

std::string lowtide::emulator::runGrid(Launch launch, unsigned order) {
  Grid grid(std::move(launch), order);
  running = &grid;
  std::string fault = grid.run();
  running = nullptr;
  return fault;
}

// What lowtide-emulate binds a kernel to.
extern "C" {

void emulateAccess(int64_t address, int64_t bytes, int64_t alignment, int64_t space, int64_t access,
                   int64_t origin) {
  running->access(address, bytes, alignment, static_cast<Space>(space), static_cast<Access>(access),
                  origin);
}

unsigned threadId() __asm__("emulate.read.ptx.sreg.tid.x");
unsigned blockId() __asm__("emulate.read.ptx.sreg.ctaid.x");
unsigned blockSize() __asm__("emulate.read.ptx.sreg.ntid.x");
unsigned gridSize() __asm__("emulate.read.ptx.sreg.nctaid.x");
void barrier(unsigned number) __asm__("emulate.barrier.cta.sync.aligned.all");
uint32_t butterfly(uint32_t members, uint32_t value, uint32_t distance,
                   uint32_t clamp) __asm__("emulate.shfl.sync.bfly.i32");

unsigned threadId() { return running->thread; }
unsigned blockId() { return running->block; }
unsigned blockSize() { return running->launch.threads; }
unsigned gridSize() { return running->launch.blocks; }
void barrier(unsigned) { running->barrier(__builtin_return_address(0)); }

uint32_t butterfly(uint32_t members, uint32_t value, uint32_t distance, uint32_t clamp) {
  if (clamp != kWarp - 1)
    running->stop("a shuffle over less than a warp, which is not emulated");
  return running->shuffle(members, value, (running->thread ^ distance) % kWarp);
}
}
