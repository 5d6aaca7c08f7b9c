//===- Budget.h - What a budget asks of the schedule ----------------------===//

#ifndef LOWTIDE_PLANNING_BUDGET_H
#define LOWTIDE_PLANNING_BUDGET_H

#include "lowtide/Planning/Schedule.h"

#include <string_view>

namespace lowtide::planning {

struct Budget {
  enum class Kind : uint8_t { Auto, Lean, Min, Bytes };
  Kind kind = Kind::Auto;
  int64_t bytes = 0;

  /// Accepts auto, lean, min, and sizes such as 4096, 800 MB or 1.5GiB.
  static std::optional<Budget> parse(std::string_view text);
};

/// The same step in eager PyTorch, as far as it is known.
struct EagerStep {
  std::optional<int64_t> peakBytes;
  std::optional<double> seconds;
};

/// The schedule that `budget` picks. For a size that cannot be met, it is the
/// one with the lowest peak found.
Schedule solveBudget(const ScheduleProblem &problem, Budget budget, const EagerStep &eager);

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_BUDGET_H
