#include "Optimum.h"
#include "Problems.h"

#include <gtest/gtest.h>

using namespace lowtide::planning;

namespace {

/// Returns null if no schedule is within `bytes`.
const Schedule *findFastest(const Frontier &frontier, int64_t bytes) {
  auto found = std::ranges::lower_bound(frontier, bytes, std::greater(), &Schedule::peakBytes);
  return found == frontier.end() ? nullptr : &*found;
}

void expectSound(const ScheduleProblem &problem, const Frontier &frontier) {
  ASSERT_FALSE(frontier.empty());
  for (size_t point = 0; point < frontier.size(); ++point) {
    EXPECT_EQ(checkSchedule(problem, frontier[point]), std::nullopt);
    if (point > 0) {
      EXPECT_LT(frontier[point].peakBytes, frontier[point - 1].peakBytes);
      EXPECT_GT(frontier[point].seconds, frontier[point - 1].seconds);
    }
  }
}

TEST(Schedule, ADeepChainReachesLogarithmicMemory) {
  constexpr int kLevels = 8, kLayers = 1 << kLevels;
  ScheduleProblem problem = makeChain(kLayers);
  Frontier frontier = solveFrontier(problem);
  expectSound(problem, frontier);
  EXPECT_EQ(frontier.front().seconds, 2 * kLayers);
  ASSERT_LE(frontier.back().peakBytes, kLevels + 2);
  EXPECT_LE(findFastest(frontier, 2 << kLevels / 2)->seconds, 3 * kLayers)
      << "sqrt(n) checkpoints take one more forward";
  EXPECT_LE(findFastest(frontier, kLevels + 2)->seconds, (2 + kLevels / 2) * kLayers)
      << "bisection takes half a forward for each level";
}

TEST(Schedule, MovesWhatItCannotMakeAgainWithinTheHostsBudget) {
  constexpr int kLayers = 16;
  ScheduleProblem problem = makeChain(kLayers);
  for (int value = 0; value < kLayers; ++value) {
    auto receipt = static_cast<int>(problem.values.size());
    auto send = static_cast<int>(problem.tasks.size());
    problem.tasks.push_back(
        {.inputs = {value}, .outputs = {receipt}, .seconds = 1, .copiedBytes = 1, .hostBytes = 1});
    problem.tasks.push_back(
        {.inputs = {receipt}, .outputs = {value}, .seconds = 1, .copiedBytes = 1});
    problem.values[value] = {.bytes = 1, .send = send, .fetch = send + 1};
    problem.values.emplace_back();
  }
  int64_t kept = solveFrontier(problem).back().peakBytes;
  EXPECT_GE(kept, kLayers);
  for (int64_t budget : {4, 8}) {
    problem.hostBudget = budget;
    Frontier frontier = solveFrontier(problem);
    expectSound(problem, frontier);
    EXPECT_EQ(frontier.back().peakBytes, kept - budget);
  }
}

TEST(Schedule, ReordersBranchesAtNoCost) {
  ScheduleProblem problem;
  std::vector<int> wide, narrow;
  for (int branch = 0; branch < 16; ++branch)
    wide.push_back(addTask(problem, {}, {100}));
  for (int value : wide)
    narrow.push_back(addTask(problem, {value}, {1}));
  addTask(problem, narrow, {});
  Frontier frontier = solveFrontier(problem);
  ASSERT_EQ(frontier.size(), 1U);
  EXPECT_EQ(frontier[0].peakBytes, 116);
  EXPECT_EQ(frontier[0].seconds, 33);
}

TEST(Schedule, HandlesProblemsWithNothingToChoose) {
  ScheduleProblem problem;
  expectSound(problem, solveFrontier(problem));
  for (int64_t bytes : {0, 0, 8, 8}) {
    addTask(problem, {}, {bytes}, /*pure=*/false, /*seconds=*/0);
    expectSound(problem, solveFrontier(problem));
  }
}

TEST(Schedule, RandomProblemsPassTheChecker) {
  std::mt19937 random(0);
  for (int round = 0; round < 30; ++round) {
    ScheduleProblem problem =
        round % 2 == 0 ? makeRandomGraph(60, random) : makeRandomStep(25, random);
    for (size_t step = 1; step < problem.order.size(); ++step)
      if (!problem.isPure(problem.order[step - 1]) && !problem.isPure(problem.order[step]))
        problem.tasks[problem.order[step]].immediate = true;
    for (ScheduleProblem::Value &value : problem.values)
      value.overwritable = random() % 8 != 0;
    expectSound(problem, solveFrontier(problem));
  }
}

TEST(Schedule, AlternativesShareOneFrontier) {
  ScheduleProblem fast = makeChain(8), small = fast;
  for (ScheduleProblem::Value &value : fast.values)
    value.bytes = 2;
  small.tasks.back().seconds += 3;
  const ScheduleProblem *problems[] = {&fast, &small};
  Frontier frontier = solveFrontier(problems);
  EXPECT_EQ(frontier.front().problem, 0);
  EXPECT_EQ(frontier.back().problem, 1);
  for (const Schedule &point : frontier) {
    EXPECT_EQ(checkSchedule(*problems[point.problem], point), std::nullopt);
    EXPECT_EQ(findFastest(frontier, point.peakBytes), &point);
  }
  EXPECT_TRUE(std::ranges::is_sorted(frontier, {}, &Schedule::seconds));
}

TEST(Schedule, IsTheSameEveryTime) {
  std::mt19937 random(1);
  ScheduleProblem problem = makeRandomStep(30, random);
  EXPECT_TRUE(std::ranges::equal(solveFrontier(problem), solveFrontier(problem), {},
                                 &Schedule::sequence, &Schedule::sequence));
}

// Each point of the true frontier is a budget. Where the search meets it, the
// gap is in time; where it does not, the gap is in memory.
TEST(Schedule, SmallProblemsAreWithinTwoPercentOfTheOptimum) {
  constexpr int kProblems = 100;
  std::mt19937 random(2);
  double slower = 0, larger = 0;
  int met = 0, budgets = 0;
  for (int round = 0; round < kProblems; ++round) {
    ScheduleProblem problem =
        round % 2 == 0 ? makeRandomGraph(14, random) : makeRandomStep(7, random);
    Frontier frontier = solveFrontier(problem);
    auto optimum = solveExhaustively(problem);
    ASSERT_GE(frontier.back().peakBytes, optimum.back().first);
    larger += 1.0 * frontier.back().peakBytes / optimum.back().first - 1;
    for (auto [bytes, seconds] : optimum) {
      ++budgets;
      if (const Schedule *found = findFastest(frontier, bytes)) {
        ASSERT_GE(found->seconds, seconds);
        slower += found->seconds / seconds - 1;
        ++met;
      }
    }
  }
  EXPECT_LT(slower / met, 0.02);
  EXPECT_LT(larger / kProblems, 0.02);
  std::printf("Met %d of %d budgets in %.2f%% more time; the least peak is %.2f%% higher.\n", met,
              budgets, 100 * slower / met, 100 * larger / kProblems);
}

TEST(ScheduleChecker, NamesEachFault) {
  ScheduleProblem problem = makeChain(2);
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 3}, 3, 4}), std::nullopt);
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 3}, 2, 4}), "the peak is 3 bytes, not 2");
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 3}, 3, 3}),
            "the tasks take 4.000000 seconds, not 3.000000");
  EXPECT_EQ(checkSchedule(problem, {{1, 0, 2, 3}, 3, 4}), "step 0 reads value 0 before it is made");
  for (const Sequence &wrong : {Sequence{0, 1, 2, 2, 3}, {0, 1, 2}, {0, 1, 3, 2}})
    EXPECT_EQ(checkSchedule(problem, {wrong}),
              "tasks with effects are repeated, dropped or reordered");
  EXPECT_EQ(checkSchedule(problem, {{9}}), "task 9 does not exist");
  problem.tasks[3].immediate = true;
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 0, 3}, 3, 5}),
            "step 3 comes between tasks that belong together");
}

} // namespace
