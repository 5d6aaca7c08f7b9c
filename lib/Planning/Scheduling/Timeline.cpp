//===- Timeline.cpp - A sequence that can be edited on trial --------------===//

#include "Timeline.h"

#include <algorithm>

using namespace lowtide::planning;

bool ScheduleProblem::isPure(int task) const {
  const std::vector<int> &outputs = tasks[task].outputs;
  if (tasks[task].copiedBytes > 0)
    return true;
  return !outputs.empty() &&
         std::ranges::all_of(outputs, [&](int value) { return values[value].recipe >= 0; });
}

/// Also adds a last task, which stands for `Profile::kEnd`.
static ScheduleProblem chainImpureTasks(ScheduleProblem problem) {
  int token = -1;
  for (int task : problem.order) {
    if (problem.isPure(task))
      continue;
    if (token >= 0)
      problem.tasks[task].inputs.push_back(token);
    token = static_cast<int>(problem.values.size());
    problem.values.emplace_back();
    problem.tasks[task].outputs.push_back(token);
  }
  problem.tasks.emplace_back();
  return problem;
}

Timeline::Timeline(const ScheduleProblem &given)
    : problem(chainImpureTasks(given)), touches(problem.values.size()) {
  for (int task = 0; task < std::ssize(problem.tasks); ++task)
    pure.push_back(static_cast<char>(problem.isPure(task)));
  load(problem.order);
}

void Timeline::load(const Sequence &sequence) {
  int64_t work = profile.work;
  profile = Profile();
  profile.work = work;
  for (std::vector<Touch> &list : touches)
    list.clear();
  steps = {{.task = static_cast<int>(problem.tasks.size()) - 1}};
  unused.clear();
  seconds = 0;
  hostBytes = 0;
  for (int task : sequence)
    insert(task, Profile::kEnd);
  log.clear();
  profile.rebalance();
  settle();
  commit();
}

Schedule Timeline::getSchedule() {
  Schedule schedule{profile.getSteps(), profile.getPeak().bytes, 0};
  for (int &step : schedule.sequence) {
    schedule.seconds += getTask(step).seconds;
    step = getTaskId(step);
  }
  profile.work += profile.size();
  return schedule;
}

bool Timeline::isRepeat(int step) const {
  return isPure(step) && std::ranges::all_of(getTask(step).outputs, [&](int value) {
           return touches[value].front().step != step || !isRead(value, 1);
         });
}

void Timeline::updateRise(int step) {
  const ScheduleProblem::Task &task = getTask(step);
  auto survives = [&](int value) { return isRead(value, countTouches(value, getPlace(step)) + 1); };
  int64_t rise = task.workspace;
  for (int value : task.outputs)
    if (!task.skipsUnreadOutputs || survives(value))
      rise += problem.values[value].bytes;
  paired.clear();
  for (auto [output, input] : task.inPlace) {
    if (!problem.values[input].overwritable || survives(input) || !survives(output) ||
        std::ranges::any_of(paired, [&](int value) { return value == input || value == output; }))
      continue;
    paired.push_back(input);
    paired.push_back(output);
    rise -= problem.values[input].bytes;
  }
  profile.setRise(step, rise);
  profile.work += std::ssize(task.outputs) + 2 * std::ssize(task.inPlace);
}

/// Starts (`sign` is 1) or stops (-1) holding `value` after another step's `touch`.
void Timeline::hold(Touch touch, int value, int sign) {
  steps[touch.step].readOutputs += touch.makes ? sign : 0;
  if (touch.makes && steps[touch.step].readOutputs == 0)
    unread.push_back(touch.step);
  if (problem.values[value].bytes == 0)
    return;
  profile.addChange(touch.step, sign * problem.values[value].bytes);
  const ScheduleProblem::Task &task = getTask(touch.step);
  if (!task.inPlace.empty() || (touch.makes && task.skipsUnreadOutputs))
    updateRise(touch.step);
}

// Whether a value is held after a touch depends on the next touch alone. So a
// new touch changes its predecessor only if it differs in kind from the old next.
void Timeline::link(int step, Place place) {
  profile.insert(step, place);
  steps[step].exists = true;
  steps[step].readOutputs = 0;
  const ScheduleProblem::Task &task = getTask(step);
  for (bool makes : {false, true}) {
    for (int value : makes ? task.outputs : task.inputs) {
      size_t index = countTouches(value, place);
      bool survives = isRead(value, index);
      touches[value].insert(touches[value].begin() + static_cast<ptrdiff_t>(index), {step, makes});
      if (survives != makes)
        continue;
      int sign = makes ? 1 : -1;
      profile.addChange(step, sign * problem.values[value].bytes);
      steps[step].readOutputs += makes;
      if (index > 0)
        hold(touches[value][index - 1], value, -sign);
      else
        unmadeValues -= sign;
    }
  }
  updateRise(step);
  if (steps[step].readOutputs == 0)
    unread.push_back(step);
  seconds += task.seconds;
  hostBytes += task.hostBytes;
  profile.work += 8 + 4 * (std::ssize(task.inputs) + std::ssize(task.outputs));
}

void Timeline::unlink(int step) {
  const ScheduleProblem::Task &task = getTask(step);
  for (bool makes : {false, true}) {
    for (int value : makes ? task.outputs : task.inputs) {
      size_t index = countTouches(value, getPlace(step));
      touches[value].erase(touches[value].begin() + static_cast<ptrdiff_t>(index));
      if (isRead(value, index) != makes)
        continue;
      int sign = makes ? 1 : -1;
      if (index > 0)
        hold(touches[value][index - 1], value, sign);
      else
        unmadeValues += sign;
    }
  }
  profile.remove(step);
  steps[step].exists = false;
  seconds -= task.seconds;
  hostBytes -= task.hostBytes;
  profile.work += 8 + 4 * (std::ssize(task.inputs) + std::ssize(task.outputs));
}

int Timeline::insert(int task, int before) {
  if (unused.empty()) {
    unused.push_back(getStepLimit());
    steps.emplace_back();
  }
  int step = unused.back();
  unused.pop_back();
  steps[step].task = task;
  splitsTasks |= getTask(before).immediate;
  log.push_back({step, Edit::Kind::Created, 0});
  link(step, getPlace(before));
  return step;
}

void Timeline::remove(int step) {
  log.push_back({step, Edit::Kind::Removed, getPlace(step)});
  unlink(step);
}

void Timeline::move(int step, int before) {
  splitsTasks |= getTask(step).immediate || getTask(profile.getNext(step)).immediate ||
                 getTask(before).immediate;
  log.push_back({step, Edit::Kind::Moved, getPlace(step)});
  unlink(step);
  link(step, getPlace(before));
}

bool Timeline::settle() {
  if (unmadeValues > 0 || splitsTasks)
    return false;
  while (!unread.empty()) {
    int step = unread.back();
    unread.pop_back();
    if (exists(step) && isPure(step) && steps[step].readOutputs == 0)
      remove(step);
  }
  return true;
}

void Timeline::rollBack(Mark mark) {
  for (; log.size() > mark.edits; log.pop_back()) {
    auto [step, kind, place] = log.back();
    if (kind != Edit::Kind::Removed)
      unlink(step);
    if (kind == Edit::Kind::Created)
      unused.push_back(step);
    else
      link(step, place);
  }
  seconds = mark.seconds;
  splitsTasks = false;
  unread.clear();
}

void Timeline::commit() {
  for (const Edit &edit : log)
    if (edit.kind == Edit::Kind::Removed)
      unused.push_back(edit.step);
  log.clear();
  if (profile.isLopsided())
    profile.rebalance();
}
