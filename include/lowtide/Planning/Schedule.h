//===- Schedule.h - Order and recomputation under a budget ----------------===//
//
// A schedule is a sequence of tasks in which a task may appear many times. Each
// appearance makes a new instance of its outputs. A task reads the latest
// instance of each input, and an instance dies at its last read. So a sequence
// alone determines memory over time.
//
// A value may also go to the host and come back. That is two more pure tasks: one
// sends it, and makes a receipt without bytes, and one fetches it by that receipt.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_PLANNING_SCHEDULE_H
#define LOWTIDE_PLANNING_SCHEDULE_H

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lowtide::planning {

using Sequence = std::vector<int>;

/// Tasks that read and make values, with one order in which they are known to work.
struct ScheduleProblem {
  struct Value {
    int64_t bytes = 0;
    /// The pure task that makes this value again, or -1 if none may.
    int recipe = -1;
    bool overwritable = true;
    /// The tasks that send this value to the host and fetch it, or -1 if it must stay.
    int send = -1, fetch = -1;
  };

  struct InPlace {
    int output, input;
  };

  struct Task {
    std::vector<int> inputs, outputs; ///< No value appears twice among them.
    double seconds = 0;
    int64_t workspace = 0;
    /// An output may take the memory of an input that dies here. Each output
    /// takes the first such input that is still free.
    std::vector<InPlace> inPlace;
    /// Outputs that nothing reads are never written.
    bool skipsUnreadOutputs = false;
    /// Nothing may run between this task and the impure one before it.
    bool immediate = false;
    /// What it moves over the link, if it is a copy. A copy is pure.
    int64_t copiedBytes = 0;
    /// What it takes of the host's budget, for the rest of the step.
    int64_t hostBytes = 0;
  };

  std::vector<Value> values;
  std::vector<Task> tasks;
  /// The given order. Tasks that are only recipes are not in it.
  Sequence order;
  int64_t hostBudget = 0;

  /// Whether `task` may be repeated or left out. The others run once each, and
  /// keep their order among themselves.
  bool isPure(int task) const;
};

/// A solution: the tasks in the order that they run, and the peak and the time that follow.
struct Schedule {
  Sequence sequence;
  int64_t peakBytes = 0;
  double seconds = 0;
  int problem = 0; ///< Which of several alternatives it solves.
  /// The room that `peakBytes` includes for copies to run beside other tasks, and the time of
  /// those copies that `seconds` therefore leaves out.
  int64_t overlapBytes = 0;
  double hiddenSeconds = 0;
};

/// Schedules in order of falling peak and rising time.
using Frontier = std::vector<Schedule>;

/// Searches order and recomputation at every budget at once. The search is
/// bounded by work and has a fixed seed, so its result depends on `problem` alone.
Frontier solveFrontier(const ScheduleProblem &problem);

/// One frontier for several problems, any of which may be solved. They share the work, and
/// each has a thread.
Frontier solveFrontier(std::span<const ScheduleProblem *const> alternatives);

/// The bytes that `sequence` holds just after `task`, which it runs once.
int64_t getBytesHeldAfter(const ScheduleProblem &problem, const Sequence &sequence, int task);

/// Returns what is wrong with `schedule`, if anything. Shares no code with the
/// solver.
std::optional<std::string> checkSchedule(const ScheduleProblem &problem, const Schedule &schedule);

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_SCHEDULE_H
