//===- Timeline.h - A sequence that can be edited on trial ----------------===//
//
// A step is one appearance of a task. Each value lists the steps that make or
// read it, in order, and it is held from one of them to the next exactly if that
// next one is a read. So an edit touches only the neighbours in those lists:
//
//     make    read           read    make   read
//      |=======|==============|       |======|
//
// Every edit is logged, so that any number of them can be taken back.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_PLANNING_SCHEDULING_TIMELINE_H
#define LOWTIDE_PLANNING_SCHEDULING_TIMELINE_H

#include "Profile.h"
#include "lowtide/Planning/Schedule.h"

namespace lowtide::planning {

/// A sequence of tasks that can be edited and rolled back, and always knows its peak and its time.
class Timeline {
public:
  using Place = Profile::Place;

  /// A step that makes or reads a value.
  struct Touch {
    int step;
    bool makes;
  };

  /// A state to return to. It is good until the next `commit`.
  struct Mark {
    size_t edits;
    double seconds;
  };

  /// Starts from the given order.
  explicit Timeline(const ScheduleProblem &given);

  /// Replaces the sequence, and commits.
  void load(const Sequence &sequence);
  Schedule getSchedule();

  /// Adds a step for a pure task ahead of the step `before`, and returns it.
  int insert(int task, int before);
  void remove(int step);
  /// Moves `step` ahead of the step `before`.
  void move(int step, int before);
  /// Removes the pure steps that edits have left without a reader. Returns
  /// whether the sequence is then a schedule; if not, roll it back.
  bool settle();

  Mark mark() const { return {log.size(), seconds}; }
  void rollBack(Mark mark);
  void commit();

  bool exists(int step) const { return steps[step].exists; }
  int getTaskId(int step) const { return steps[step].task; }
  const ScheduleProblem::Task &getTask(int step) const { return problem.tasks[steps[step].task]; }
  bool isPure(int step) const { return pure[steps[step].task] != 0; }
  /// How many of the outputs of `step` are read.
  int countReadOutputs(int step) const { return steps[step].readOutputs; }
  /// Whether `step` is pure, and an earlier step makes all that is read of it.
  bool isRepeat(int step) const;
  /// All steps are numbered below this.
  int getStepLimit() const { return static_cast<int>(steps.size()); }
  Place getPlace(int step) const { return profile.getPlace(step); }
  double getSeconds() const { return seconds; }
  int64_t getHostBytes() const { return hostBytes; }

  const std::vector<Touch> &getTouches(int value) const { return touches[value]; }
  /// How many steps ahead of `place` touch `value`.
  size_t countTouches(int value, Place place) const {
    const std::vector<Touch> &list = touches[value];
    size_t low = 0, high = list.size();
    while (high - low > 4) {
      size_t middle = (low + high) / 2;
      (getPlace(list[middle].step) < place ? low : high) = middle;
    }
    while (low < high && getPlace(list[low].step) < place)
      ++low;
    return low;
  }
  /// Whether touch number `index` of `value` exists and is a read.
  bool isRead(int value, size_t index) const {
    return index < touches[value].size() && !touches[value][index].makes;
  }

  /// The given problem, in which each impure task also reads an empty value
  /// from the one before. So no edit can reorder them unnoticed.
  const ScheduleProblem problem;
  Profile profile;

private:
  struct Step {
    int task = 0, readOutputs = 0;
    bool exists = false;
  };

  struct Edit {
    enum class Kind : uint8_t { Created, Removed, Moved };
    int step;
    Kind kind;
    Place place; ///< Where the step was before.
  };

  void link(int step, Place place);
  void unlink(int step);
  void hold(Touch touch, int value, int sign);
  void updateRise(int step);

  std::vector<char> pure;                  // There is one for each task.
  std::vector<std::vector<Touch>> touches; // Each value has a list.
  std::vector<Step> steps;
  std::vector<int> unused, unread, paired;
  std::vector<Edit> log;
  double seconds = 0;
  int64_t hostBytes = 0;
  int unmadeValues = 0; // This counts the values whose first touch is a read.
  bool splitsTasks = false;
};

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_SCHEDULING_TIMELINE_H
