//===- Problems.h - Scheduling problems for tests -------------------------===//

#ifndef LOWTIDE_TEST_PLANNING_PROBLEMS_H
#define LOWTIDE_TEST_PLANNING_PROBLEMS_H

#include "lowtide/Planning/Schedule.h"

#include <algorithm>
#include <random>

namespace lowtide::planning {

/// Appends a task with an output of each size, and returns its first output.
inline int addTask(ScheduleProblem &problem, std::vector<int> inputs,
                   const std::vector<int64_t> &sizes, bool pure = true, double seconds = 1) {
  auto id = static_cast<int>(problem.tasks.size()), first = static_cast<int>(problem.values.size());
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  problem.tasks.push_back({.inputs = std::move(inputs), .seconds = seconds});
  for (int64_t bytes : sizes) {
    problem.tasks.back().outputs.push_back(static_cast<int>(problem.values.size()));
    problem.values.push_back({.bytes = bytes, .recipe = pure ? id : -1});
  }
  problem.order.push_back(id);
  return first;
}

/// Forward through `layers` layers, and backward reading each one's result.
inline ScheduleProblem makeChain(int layers) {
  ScheduleProblem problem;
  int last = addTask(problem, {}, {1});
  while (last + 1 < layers)
    last = addTask(problem, {last}, {1});
  for (int layer = layers - 1; layer >= 0; --layer)
    last = addTask(problem, {last, layer}, {1}, /*pure=*/false);
  return problem;
}

/// Appends a task of random size, cost and kind.
inline int addRandomTask(ScheduleProblem &problem, std::vector<int> inputs, bool pure,
                         std::mt19937 &random) {
  std::vector<int64_t> sizes(random() % 6 == 0 ? 2 : 1);
  for (int64_t &bytes : sizes)
    bytes = int64_t{4} << random() % 4;
  int first = addTask(problem, std::move(inputs), sizes, pure, 1 << random() % 4);
  ScheduleProblem::Task &task = problem.tasks.back();
  if (random() % 2 == 0) {
    task.workspace = static_cast<int64_t>(random() % 4 == 0 ? random() % 16 : 0);
    return first;
  }
  task.skipsUnreadOutputs = true;
  for (int output : task.outputs)
    for (int input : task.inputs)
      if (problem.values[input].bytes == problem.values[output].bytes)
        task.inPlace.push_back({output, input});
  return first;
}

/// Tasks that read any earlier values. A last one reads those that no other does.
inline ScheduleProblem makeRandomGraph(int tasks, std::mt19937 &random) {
  ScheduleProblem problem;
  std::vector<int> unread;
  for (int task = 1; task < tasks; ++task) {
    std::vector<int> inputs;
    if (size_t values = problem.values.size(); values > 0)
      inputs = {static_cast<int>(values - 1 - random() % std::min<size_t>(values, 3)),
                static_cast<int>(random() % values)};
    for (int input : inputs)
      std::erase(unread, input);
    unread.push_back(addRandomTask(problem, inputs, random() % 8 != 0, random));
  }
  addTask(problem, unread, {});
  return problem;
}

/// A forward with skip connections, a backward that mirrors it, and gradients
/// that are held to the end.
inline ScheduleProblem makeRandomStep(int layers, std::mt19937 &random) {
  ScheduleProblem problem;
  std::vector<int> saved, gradients;
  auto pickRecent = [&](size_t end) {
    return static_cast<int>(end - 1 - random() % std::min<size_t>(end, 4));
  };
  for (int layer = 0; layer < layers; ++layer) {
    std::vector<int> inputs;
    if (layer > 0)
      inputs = {saved.back(), pickRecent(problem.values.size())};
    saved.push_back(addRandomTask(problem, inputs, random() % 10 != 0, random));
  }
  int tangent = addTask(problem, {saved.back()}, {4}, /*pure=*/false);
  for (int layer = layers - 2; layer >= 0; --layer) {
    int from = tangent;
    tangent = addRandomTask(problem, {from, saved[layer]}, true, random);
    if (random() % 3 == 0)
      gradients.push_back(
          addTask(problem, {from, pickRecent(saved[layer] + 1)}, {2}, /*pure=*/false, 2));
  }
  gradients.push_back(tangent);
  addTask(problem, gradients, {});
  return problem;
}

} // namespace lowtide::planning

#endif // LOWTIDE_TEST_PLANNING_PROBLEMS_H
