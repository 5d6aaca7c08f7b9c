//===- Timeline.h - Memory over time for one sequence ---------------------===//

#ifndef LOWTIDE_PLANNING_TIMELINE_H
#define LOWTIDE_PLANNING_TIMELINE_H

#include "lowtide/Planning/Schedule.h"

namespace lowtide::planning {

/// The instances that a sequence makes, and the bytes held at each step.
struct Timeline {
  struct Instance {
    int value;
    int def, last; ///< Steps. Equal if nothing reads the instance.
    int previous;  ///< The instance of the same value before this one, or -1.
    int firstRead = -1;
  };

  /// Drops the pure tasks whose outputs nothing reads, then simulates the rest.
  /// Returns false if some task reads a value that nothing has made.
  bool simulate(const ScheduleProblem &problem, const Sequence &candidate);

  /// The latest instance of `value` made before `step`, or -1.
  int instanceBefore(int value, int step) const;
  /// The earliest instance of `value` made at or after `step`, or -1.
  int instanceFrom(int value, int step) const;

  Sequence sequence;
  std::vector<Instance> instances;
  std::vector<int> latest; ///< By value.
  std::vector<int64_t> memory;
  int64_t peak = 0;
  int peakStep = 0, stepsAtPeak = 0;
  double seconds = 0;

private:
  bool dropDeadTasks(const ScheduleProblem &problem, const Sequence &candidate);
  void findInstances(const ScheduleProblem &problem);
  void countMemory(const ScheduleProblem &problem);
};

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_TIMELINE_H
