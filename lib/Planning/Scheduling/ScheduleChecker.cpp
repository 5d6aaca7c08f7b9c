//===- ScheduleChecker.cpp - Check a schedule without the solver ----------===//

#include "lowtide/Planning/Schedule.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

using namespace lowtide::planning;

/// For each step, the values among its inputs and outputs that a later step
/// reads before anything makes them again.
static std::vector<std::set<int>> findSurvivors(const ScheduleProblem &problem,
                                                const Sequence &sequence) {
  std::vector<std::set<int>> survivors(sequence.size());
  std::set<int> wanted;
  for (size_t step = sequence.size(); step-- > 0;) {
    const ScheduleProblem::Task &task = problem.tasks[sequence[step]];
    for (int value : task.outputs)
      if (wanted.erase(value))
        survivors[step].insert(value);
    for (int value : task.inputs)
      if (wanted.contains(value))
        survivors[step].insert(value);
    wanted.insert(task.inputs.begin(), task.inputs.end());
  }
  return survivors;
}

static std::optional<std::string> checkEffects(const ScheduleProblem &problem,
                                               const Sequence &sequence) {
  auto effects = [&](Sequence tasks) {
    std::erase_if(tasks, [&](int task) { return problem.isPure(task); });
    return tasks;
  };
  for (int task : sequence)
    if (task < 0 || task >= std::ssize(problem.tasks))
      return "task " + std::to_string(task) + " does not exist";
  if (effects(sequence) != effects(problem.order))
    return "tasks with effects are repeated, dropped or reordered";
  for (size_t step = 1; step < sequence.size(); ++step)
    if (problem.tasks[sequence[step]].immediate && problem.isPure(sequence[step - 1]))
      return "step " + std::to_string(step - 1) + " comes between tasks that belong together";
  return std::nullopt;
}

std::optional<std::string> lowtide::planning::checkSchedule(const ScheduleProblem &problem,
                                                            const Schedule &schedule) {
  if (auto fault = checkEffects(problem, schedule.sequence))
    return fault;
  std::vector<std::set<int>> survivors = findSurvivors(problem, schedule.sequence);
  std::map<int, bool> held; // Whether each value in memory may be overwritten.
  int64_t live = 0, peak = 0, sent = 0;
  double seconds = 0;
  for (size_t step = 0; step < schedule.sequence.size(); ++step) {
    const ScheduleProblem::Task &task = problem.tasks[schedule.sequence[step]];
    auto survives = [&](int value) { return survivors[step].contains(value); };
    auto drop = [&](int value) { live -= held.erase(value) ? problem.values[value].bytes : 0; };
    for (int value : task.inputs) {
      if (!held.contains(value))
        return "step " + std::to_string(step) + " reads value " + std::to_string(value) +
               " before it is made";
    }
    std::set<int> placed;
    for (auto [output, input] : task.inPlace)
      if (survives(output) && !survives(input) && held.contains(input) && held[input] &&
          placed.insert(output).second)
        drop(input);
    for (int value : task.outputs) {
      if (survives(value) || !task.skipsUnreadOutputs) {
        held[value] = problem.values[value].overwritable;
        live += problem.values[value].bytes;
      }
    }
    peak = std::max(peak, live + task.workspace);
    seconds += task.seconds;
    sent += task.hostBytes;
    for (const std::vector<int> *values : {&task.inputs, &task.outputs})
      for (int value : *values)
        if (!survives(value))
          drop(value);
  }
  if (sent > problem.hostBudget)
    return "it sends " + std::to_string(sent) + " bytes to the host, which has no room for them";
  peak += schedule.overlapBytes;
  seconds -= schedule.hiddenSeconds;
  if (peak != schedule.peakBytes)
    return "the peak is " + std::to_string(peak) + " bytes, not " +
           std::to_string(schedule.peakBytes);
  if (std::abs(seconds - schedule.seconds) > 1e-6 * seconds)
    return "the tasks take " + std::to_string(seconds) + " seconds, not " +
           std::to_string(schedule.seconds);
  return std::nullopt;
}
