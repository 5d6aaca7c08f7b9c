//===- Timeline.cpp - Memory over time for one sequence -------------------===//

#include "Timeline.h"

#include <algorithm>
#include <ranges>

using namespace lowtide::planning;

bool ScheduleProblem::isPure(int task) const {
  const std::vector<int> &outputs = tasks[task].outputs;
  return !outputs.empty() &&
         std::ranges::all_of(outputs, [&](int value) { return values[value].recipe >= 0; });
}

bool Timeline::dropDeadTasks(const ScheduleProblem &problem, const Sequence &candidate) {
  std::vector<char> wanted(problem.values.size(), 0);
  sequence.clear();
  for (auto it = candidate.rbegin(); it != candidate.rend(); ++it) {
    const ScheduleProblem::Task &task = problem.tasks[*it];
    bool read = false;
    for (int value : task.outputs) {
      read |= wanted[value] != 0;
      wanted[value] = 0;
    }
    if (!read && problem.isPure(*it))
      continue;
    for (int value : task.inputs)
      wanted[value] = 1;
    sequence.push_back(*it);
  }
  std::ranges::reverse(sequence);
  return std::ranges::find(wanted, 1) == wanted.end();
}

void Timeline::findInstances(const ScheduleProblem &problem) {
  instances.clear();
  latest.assign(problem.values.size(), -1);
  seconds = 0;
  for (int step = 0; step < std::ssize(sequence); ++step) {
    const ScheduleProblem::Task &task = problem.tasks[sequence[step]];
    seconds += task.seconds;
    for (int value : task.inputs) {
      Instance &instance = instances[latest[value]];
      instance.last = step;
      if (instance.firstRead < 0)
        instance.firstRead = step;
    }
    for (int value : task.outputs) {
      instances.push_back({value, step, step, latest[value]});
      latest[value] = static_cast<int>(instances.size()) - 1;
    }
  }
}

void Timeline::countMemory(const ScheduleProblem &problem) {
  memory.assign(sequence.size() + 1, 0);
  for (const Instance &instance : instances) {
    if (instance.firstRead < 0 && problem.tasks[sequence[instance.def]].skipsUnreadOutputs)
      continue;
    memory[instance.def] += problem.values[instance.value].bytes;
    memory[instance.last + 1] -= problem.values[instance.value].bytes;
  }
  memory.pop_back();
  int64_t live = 0;
  peak = peakStep = stepsAtPeak = 0;
  std::vector<int> paired;
  for (int step = 0; step < std::ssize(sequence); ++step) {
    const ScheduleProblem::Task &task = problem.tasks[sequence[step]];
    live += memory[step];
    memory[step] = live + task.workspace;
    paired.clear();
    for (auto [output, input] : task.inPlace) {
      const Instance &donor = instances[instanceBefore(input, step)];
      if (donor.last != step || !problem.values[input].overwritable ||
          instances[instanceFrom(output, step)].firstRead < 0 ||
          std::ranges::any_of(paired, [&](int value) { return value == input || value == output; }))
        continue;
      paired.insert(paired.end(), {input, output});
      memory[step] -= problem.values[input].bytes;
    }
    if (memory[step] > peak) {
      peak = memory[step];
      peakStep = step;
      stepsAtPeak = 0;
    }
    stepsAtPeak += memory[step] == peak;
  }
}

bool Timeline::simulate(const ScheduleProblem &problem, const Sequence &candidate) {
  if (!dropDeadTasks(problem, candidate))
    return false;
  findInstances(problem);
  countMemory(problem);
  return true;
}

int Timeline::instanceBefore(int value, int step) const {
  int instance = latest[value];
  while (instance >= 0 && instances[instance].def >= step)
    instance = instances[instance].previous;
  return instance;
}

int Timeline::instanceFrom(int value, int step) const {
  int found = -1;
  for (int instance = latest[value]; instance >= 0 && instances[instance].def >= step;
       instance = instances[instance].previous)
    found = instance;
  return found;
}
