//===- Optimum.h - The true frontier of a small problem -------------------===//

#ifndef LOWTIDE_TEST_PLANNING_OPTIMUM_H
#define LOWTIDE_TEST_PLANNING_OPTIMUM_H

#include "lowtide/Planning/Schedule.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <unordered_map>

namespace lowtide::planning {

/// Every (peak, seconds) that no schedule beats, fastest first, for a problem of
/// at most 32 values and no immediate tasks.
///
/// The search runs from the end of the schedule to its start. A state is the set
/// of values that later steps read, and the number of impure tasks still to place.
/// States are visited in order of time, and again if a slower path peaks lower.
inline std::vector<std::pair<int64_t, double>> solveExhaustively(const ScheduleProblem &problem) {
  Sequence impure = problem.order;
  std::erase_if(impure, [&](int task) { return problem.isPure(task); });
  auto toSet = [](const std::vector<int> &values) {
    uint32_t set = 0;
    for (int value : values)
      set |= 1U << value;
    return set;
  };
  auto countBytes = [&](uint32_t set) {
    int64_t bytes = 0;
    for (; set != 0; set &= set - 1)
      bytes += problem.values[std::countr_zero(set)].bytes;
    return bytes;
  };

  // What the impure tasks from each one on make, no step before them can read.
  std::vector<uint32_t> unmade(impure.size() + 1, 0);
  for (size_t left = impure.size(); left-- > 0;)
    unmade[left] = unmade[left + 1] | toSet(problem.tasks[impure[left]].outputs);

  using Label = std::tuple<double, int64_t, uint32_t, uint32_t>; // Seconds, peak, left, wanted.
  std::priority_queue<Label, std::vector<Label>, std::greater<>> queue;
  std::unordered_map<uint64_t, int64_t> lowest;
  std::vector<std::pair<int64_t, double>> frontier;
  auto isNew = [&](int64_t peak, uint32_t left, uint32_t wanted) {
    auto known = lowest.find(uint64_t{left} << 32 | wanted);
    return (frontier.empty() || peak < frontier.back().first) &&
           (known == lowest.end() || peak < known->second);
  };
  for (queue.emplace(0, 0, impure.size(), 0); !queue.empty();) {
    auto [seconds, peak, left, wanted] = queue.top();
    queue.pop();
    if (!isNew(peak, left, wanted))
      continue;
    lowest[uint64_t{left} << 32 | wanted] = peak;
    if (left == 0 && wanted == 0)
      frontier.emplace_back(peak, seconds);
    for (int id = 0; id < std::ssize(problem.tasks); ++id) {
      const ScheduleProblem::Task &task = problem.tasks[id];
      uint32_t inputs = toSet(task.inputs), outputs = toSet(task.outputs);
      bool isPure = problem.isPure(id);
      if (isPure ? (outputs & wanted) == 0 : left == 0 || id != impure[left - 1])
        continue;
      uint32_t held = wanted | inputs | (task.skipsUnreadOutputs ? 0 : outputs), unplaced = wanted;
      for (auto [output, input] : task.inPlace) {
        if ((unplaced >> output & (held & ~wanted) >> input & 1) != 0 &&
            problem.values[input].overwritable) {
          unplaced &= ~(1U << output);
          held &= ~(1U << input);
        }
      }
      int64_t higher = std::max(peak, countBytes(held) + task.workspace);
      uint32_t fewer = isPure ? left : left - 1, before = (wanted & ~outputs) | inputs;
      if ((before & unmade[fewer]) == 0 && isNew(higher, fewer, before))
        queue.emplace(seconds + task.seconds, higher, fewer, before);
    }
  }
  return frontier;
}

} // namespace lowtide::planning

#endif // LOWTIDE_TEST_PLANNING_OPTIMUM_H
