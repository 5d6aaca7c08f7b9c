#include "lowtide/Planning/Arena.h"

#include <gtest/gtest.h>
#include <random>

using namespace lowtide::planning;

namespace {

TEST(Arena, RandomProblemsPassTheChecker) {
  std::mt19937 random(0);
  auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 200; ++round) {
    ArenaProblem problem;
    for (int step = 0; step < 60; ++step)
      problem.slack.push_back(below(1 + round * 10));
    for (int buffer = 0; buffer < 80; ++buffer) {
      int begin = below(60);
      problem.buffers.push_back({begin, begin + 1 + below(60 - begin), below(50)});
    }
    EXPECT_EQ(checkArena(problem, packArena(problem)), std::nullopt);
  }
}

TEST(Arena, SlackDecidesTheNumberOfSegments) {
  ArenaProblem problem{{{0, 2, 8}, {1, 4, 4}, {2, 3, 8}}, {0, 0, 0, 0}};
  EXPECT_EQ(packArena(problem).segmentBytes.size(), 2U);
  problem.slack = {4, 0, 0, 8};
  EXPECT_EQ(packArena(problem).segmentBytes, std::vector<int64_t>{12});
}

TEST(Arena, FindsOneSegmentThatNeedsNoSlack) {
  // No buffer is as large as the 8 bytes that are live at every step.
  ArenaProblem problem{{{0, 1, 6}, {0, 2, 2}, {1, 3, 3}, {1, 2, 3}, {2, 3, 5}}, {0, 0, 0}};
  Arena arena = packArena(problem);
  EXPECT_EQ(checkArena(problem, arena), std::nullopt);
  EXPECT_EQ(arena.segmentBytes, std::vector<int64_t>{8});
}

TEST(Arena, RepacksSegmentsThatCannotBeStacked) {
  // Filling gaps leaves segments of 4 and 3 bytes, and step 0 cannot afford both.
  ArenaProblem problem{{{0, 1, 4}, {1, 2, 3}, {1, 2, 3}, {4, 5, 1}}, {2, 1, 0, 0, 0}};
  Arena arena = packArena(problem);
  EXPECT_EQ(checkArena(problem, arena), std::nullopt);
  EXPECT_EQ(arena.segmentBytes, (std::vector<int64_t>{6, 1}));
}

TEST(Arena, ADeepStepNeedsFewSegments) {
  // Each layer saves one value, and has a temporary in forward and in backward.
  constexpr int kLayers = 10'000;
  ArenaProblem problem{{}, std::vector<int64_t>(size_t{2} * kLayers)};
  for (int layer = 0; layer < kLayers; ++layer) {
    int back = 2 * kLayers - 1 - layer;
    problem.buffers.insert(
        problem.buffers.end(),
        {{layer, back + 1, 4 + layer % 3}, {layer, layer + 1, 8}, {back, back + 1, 8}});
    // Gradients take half of what backward frees.
    problem.slack[layer] = int64_t{4} * (kLayers - 1 - layer);
    problem.slack[back] = problem.slack[layer] / 2;
  }
  Arena arena = packArena(problem);
  EXPECT_EQ(checkArena(problem, arena), std::nullopt);
  EXPECT_LT(arena.segmentBytes.size(), 50U);
  EXPECT_EQ(packArena(problem).segmentBytes, arena.segmentBytes);
}

TEST(Arena, MayBeEmpty) { EXPECT_TRUE(packArena({}).segmentBytes.empty()); }

TEST(ArenaChecker, NamesEachFault) {
  ArenaProblem problem{{{0, 2, 8}, {1, 3, 8}}, {8, 0, 7}};
  EXPECT_EQ(checkArena(problem, {{8, 8}, {{0, 0}, {1, 0}}}), std::nullopt);
  EXPECT_EQ(checkArena(problem, {{16}, {{0, 0}, {0, 7}}}), "buffers 0 and 1 overlap");
  EXPECT_EQ(checkArena(problem, {{15}, {{0, 0}, {0, 8}}}), "buffer 1 lies outside its segment");
  EXPECT_EQ(checkArena(problem, {{16}, {{0, 0}, {0, 8}}}),
            "step 2 holds more idle bytes than its slack");
  EXPECT_EQ(checkArena(problem, {{16}, {{0, 0}}}), "there is not one slot for each buffer");
}

} // namespace
