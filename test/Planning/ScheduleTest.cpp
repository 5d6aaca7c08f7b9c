#include "lowtide/Planning/Budget.h"

#include <gtest/gtest.h>
#include <random>

using namespace lowtide::planning;

namespace {

/// Appends a task with one output, which has the task's own number.
int addTask(ScheduleProblem &problem, std::vector<int> inputs, int64_t bytes, bool pure = true) {
  auto id = static_cast<int>(problem.tasks.size());
  problem.values.push_back({.bytes = bytes, .recipe = pure ? id : -1});
  problem.tasks.push_back({.inputs = std::move(inputs), .outputs = {id}, .seconds = 1});
  problem.order.push_back(id);
  return id;
}

/// Forward through `layers` layers, and backward reading each one's result.
ScheduleProblem makeChain(int layers) {
  ScheduleProblem problem;
  int last = addTask(problem, {}, 1);
  while (last + 1 < layers)
    last = addTask(problem, {last}, 1);
  for (int layer = layers - 1; layer >= 0; --layer)
    last = addTask(problem, {last, layer}, 1, /*pure=*/false);
  return problem;
}

ScheduleProblem makeRandom(std::mt19937 &random) {
  ScheduleProblem problem;
  for (int task = 0; task < 60; ++task) {
    std::vector<int> inputs;
    if (task > 1)
      inputs = {task - 1, static_cast<int>(random() % (task - 1))};
    addTask(problem, inputs, int64_t{1} << random() % 4, task < 59 && random() % 8 != 0);
    problem.tasks.back().workspace = static_cast<int64_t>(random() % 3);
    for (int input : inputs)
      if (problem.values[input].bytes == problem.values[task].bytes)
        problem.tasks.back().inPlace.push_back({task, input});
  }
  return problem;
}

TEST(Schedule, TradesTimeForMemoryOnAChain) {
  ScheduleProblem problem = makeChain(64);
  EXPECT_EQ(solveSchedule(problem, problem.order, {.bytes = 65}).seconds, 128);
  Schedule once = solveSchedule(problem, problem.order, {.seconds = 192});
  EXPECT_LE(once.peakBytes, 18) << "one extra forward should do as well as sqrt(n) checkpoints";
  EXPECT_LT(solveSchedule(problem, problem.order, {}).peakBytes, once.peakBytes);
}

TEST(Schedule, RandomProblemsPassTheCheckerAndAreMonotonic) {
  std::mt19937 random(0);
  for (int round = 0; round < 40; ++round) {
    ScheduleProblem problem = makeRandom(random);
    int64_t least = solveSchedule(problem, problem.order, {}).peakBytes, previous = 0;
    for (int64_t budget = least; budget < 2 * least; budget += 5) {
      Schedule schedule = solveSchedule(problem, problem.order, {.bytes = budget});
      EXPECT_EQ(checkSchedule(problem, schedule), std::nullopt);
      EXPECT_LE(schedule.peakBytes, budget);
      EXPECT_GE(schedule.peakBytes, std::exchange(previous, schedule.peakBytes));
    }
  }
}

TEST(ScheduleChecker, NamesEachFault) {
  ScheduleProblem problem = makeChain(2);
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 3}, 3}), std::nullopt);
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 3}, 2}), "the peak is 3 bytes, not 2");
  EXPECT_EQ(checkSchedule(problem, {{1, 0, 2, 3}, 3}), "step 0 reads value 0 before it is made");
  EXPECT_EQ(checkSchedule(problem, {{0, 1, 2, 2, 3}, 3}),
            "tasks with effects are repeated, dropped or reordered");
  EXPECT_EQ(checkSchedule(problem, {{9}, 3}), "task 9 does not exist");
}

TEST(Budget, NamedBudgetsKeepToTheirTime) {
  ScheduleProblem problem = makeChain(100);
  EXPECT_EQ(solveBudget(problem, {Budget::Kind::Auto}, {}).seconds, 204);
  EXPECT_LE(solveBudget(problem, {Budget::Kind::Lean}, {.seconds = 180}).seconds, 243);
}

TEST(Budget, ParsesSizes) {
  auto bytes = [](const char *text) {
    return Budget::parse(text).value_or(Budget{.bytes = -1}).bytes;
  };
  EXPECT_EQ(bytes("12GiB"), int64_t{12} << 30);
  EXPECT_EQ(bytes("800 MB"), 800'000'000);
  EXPECT_EQ(bytes("1.5kib"), 1536);
  for (const char *bad : {"", "GiB", "-1", "nan", "12 gigs", "1e9", "Lean"})
    EXPECT_EQ(bytes(bad), -1) << bad;
}

} // namespace
