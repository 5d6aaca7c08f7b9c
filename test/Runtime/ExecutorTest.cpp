#include "lowtide/Runtime/Executor.h"

#include <cstring>
#include <gtest/gtest.h>
#include <random>
#include <sys/utsname.h>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

namespace {

/// Two buffers of 4 * s0 bytes in one segment, and a call that fills the first.
Program makeProgram() {
  utsname host{};
  uname(&host);
  Size count = Size::symbol(0);
  return {.target = host.machine,
          .bounds = {128},
          .blocks = {{Block::Kind::Segment, 1024}},
          .buffers = {{0, 0, count * 4, 0, 4}, {0, 512, count * 4, 0, 4}},
          .tensors = {{0, "f32", 4, {count}, {1}, 0}},
          .calls = {{.name = "fill", .writesResults = true, .results = {0}}},
          .instructions = {{Opcode::Allocate},
                           {Opcode::Call},
                           {Opcode::Pause},
                           {Opcode::Retire},
                           {Opcode::Pause},
                           {Opcode::Release},
                           {Opcode::Pause}}};
}

/// Its call zeroes the range [begin, end) of the first buffer.
struct FillingHost : Host {
  FillingHost(int begin, int end) : begin(begin), end(end) {}

  Memory allocate(int64_t bytes) override {
    auto owner = std::make_shared<std::vector<char>>(bytes);
    return {owner, owner->data()};
  }
  void call(Frame &frame, uint32_t) override {
    std::memset(frame.getAddress(0) + begin, 0, end - begin);
  }
  void parallelFor(int64_t, int64_t, const std::function<void(int64_t, int64_t)> &) override {}
  void profile(const Kernel &, const Action &) override {}
  void loop(Frame &, uint32_t) override { FAIL() << "the program has no loop"; }
  void deliver(Frame &, uint32_t, uint32_t) override {}

  int begin, end;
};

Frame makeCheckingFrame() {
  auto executable = std::make_shared<Executable>(makeProgram());
  auto binding = std::make_shared<Binding>(executable->getProgram(), std::vector<int64_t>{128});
  return {executable, binding, {}, /*checking=*/true};
}

TEST(Checking, PoisonsABufferWhenItDies) {
  FillingHost host(0, 512);
  Frame frame = makeCheckingFrame();
  frame.resume(host);
  EXPECT_EQ(frame.getAddress(0)[511], 0);
  frame.resume(host);
  EXPECT_EQ(static_cast<uint8_t>(frame.getAddress(0)[511]), 0xFF);
  frame.resume(host);
  EXPECT_THROW(frame.getAddress(0), Error);
  EXPECT_THROW(frame.resume(host), Error);
}

TEST(Checking, CatchesAWriteOverEitherEdge) {
  for (FillingHost host : {FillingHost(-1, 512), FillingHost(0, 513)})
    EXPECT_THROW(makeCheckingFrame().resume(host), Error);
}

TEST(Binding, SmallerSizesSettleIntoASmallerSegment) {
  Binding binding(makeProgram(), {10});
  EXPECT_EQ(binding.bufferOffsets, (std::vector<int64_t>{0, 256}));
  EXPECT_EQ(binding.blockBytes[0], 296);
}

TEST(Binding, EachBufferSettlesOntoTheHighestThatItMeets) {
  std::mt19937 random(0);
  Program program{.bounds = {128}, .blocks = {{Block::Kind::Segment, 1 << 20}}};
  for (int64_t index = 0; index < 300; ++index) {
    uint32_t first = random() % 200, last = first + random() % 20;
    auto elementBytes = static_cast<int64_t>(1 + random() % 16);
    program.buffers.push_back({0, index * 2048, Size::symbol(0) * elementBytes, first, last});
  }
  Binding binding(program, {50});
  for (size_t upper = 0; upper < program.buffers.size(); ++upper) {
    int64_t offset = 0;
    for (size_t lower = 0; lower < upper; ++lower)
      if (program.buffers[lower].first <= program.buffers[upper].last &&
          program.buffers[upper].first <= program.buffers[lower].last)
        offset = std::max(offset, binding.bufferOffsets[lower] + binding.bufferBytes[lower]);
    ASSERT_EQ(binding.bufferOffsets[upper], alignUp(offset)) << "buffer " << upper;
  }
}

TEST(Binding, RefusesWhatIsOutOfBounds) {
  Program program = makeProgram();
  EXPECT_THROW(Binding(program, {129}), Error);
  EXPECT_THROW(Binding(program, {}), Error);
  program.tensors[0].offset = 1;
  EXPECT_THROW(Binding(program, {128}), Error);
}

TEST(Executable, RefusesAnotherTarget) {
  Program program = makeProgram();
  program.target = "vax";
  EXPECT_THROW(Executable{program}, Error);
}

} // namespace
