#include "lowtide/Planning/MinCut.h"

#include <gtest/gtest.h>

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

} // namespace
