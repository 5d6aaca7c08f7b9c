#include "lowtide/Planning/MinCut.h"

#include <gtest/gtest.h>
#include <limits>
#include <random>

using namespace lowtide::planning;

namespace {

TEST(MinCut, SavesTheNarrowestValue) {
  std::vector<CutNode> nodes = {
      {8, false, false, {}}, {2, true, false, {0}}, {8, true, true, {1}}, {8, true, true, {1}}};
  EXPECT_EQ(solveMinCut(nodes), (std::vector{false, false, true, true}));
}

TEST(MinCut, RecomputesNothingOnATie) {
  std::vector<CutNode> nodes = {{8, false, false, {}}, {8, true, true, {0}}};
  EXPECT_EQ(solveMinCut(nodes), (std::vector{false, false}));
}

TEST(MinCut, NeverRecomputesWhatItMayNot) {
  std::vector<CutNode> nodes = {{0, false, false, {}}, {8, false, true, {0}}, {8, true, true, {1}}};
  EXPECT_EQ(solveMinCut(nodes), (std::vector{false, false, true}));
}

/// What must be saved if the nodes whose bits are set are recomputed.
int64_t getSavedWeight(const std::vector<CutNode> &nodes, unsigned recomputed) {
  unsigned read = 0;
  int64_t weight = 0;
  for (size_t node = nodes.size(); node-- > 0;) {
    if ((recomputed >> node & 1) == 0) {
      weight += nodes[node].needed || (read >> node & 1) != 0 ? nodes[node].weight : 0;
      continue;
    }
    if (!nodes[node].recomputable)
      return std::numeric_limits<int64_t>::max();
    for (int input : nodes[node].inputs)
      read |= 1U << input;
  }
  return weight;
}

TEST(MinCut, AgreesWithBruteForce) {
  constexpr int kNodes = 10;
  std::mt19937 random(0);
  auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 500; ++round) {
    std::vector<CutNode> nodes;
    for (int node = 0; node < kNodes; ++node) {
      nodes.push_back({below(12), node > 1 && below(5) > 0, below(3) == 0, {}});
      if (node > 1)
        nodes.back().inputs = {below(node), node - 1 - below(2)};
    }
    std::vector<bool> answer = solveMinCut(nodes);
    unsigned chosen = 0;
    for (int node = 0; node < kNodes; ++node)
      chosen |= answer[node] ? 1U << node : 0;
    int64_t weight = getSavedWeight(nodes, chosen);
    for (unsigned other = 0; other < 1U << kNodes; ++other) {
      int64_t otherWeight = getSavedWeight(nodes, other);
      ASSERT_TRUE(weight < otherWeight || (weight == otherWeight && (chosen & ~other) == 0))
          << "round " << round;
    }
  }
}

} // namespace
