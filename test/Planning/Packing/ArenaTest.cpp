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
