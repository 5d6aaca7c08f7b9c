//===- Budget.h - What a budget asks of the schedule ----------------------===//

#ifndef LOWTIDE_PLANNING_BUDGET_H
#define LOWTIDE_PLANNING_BUDGET_H

#include "lowtide/Planning/Schedule.h"

#include <functional>
#include <string_view>

namespace lowtide::planning {

/// `auto` may take this many times as long as the fastest plan.
constexpr double kAutoSlowdown = 1.02;
/// `lean` may take this many times as long as eager PyTorch.
constexpr double kLeanSlowdown = 1.35;

/// The bytes of a size such as 4096, 800 MB or 1.5GiB, rounded down, and at most `kMaxSize`.
std::optional<int64_t> parseBytes(std::string_view text);

/// How the user trades memory against time: by a name, or by the most bytes that a plan may hold.
struct Budget {
  enum class Kind : uint8_t { Auto, Lean, Min, Bytes };
  Kind kind = Kind::Auto;
  int64_t bytes = 0;

  /// Accepts auto, lean, min, and whatever `parseBytes` does.
  static std::optional<Budget> parse(std::string_view text);
};

/// The same step in eager PyTorch, as far as it is known.
struct EagerStep {
  std::optional<int64_t> peakBytes;
  std::optional<double> seconds;
};

/// The schedule that `budget` picks. For a size that cannot be met, it is the
/// one with the lowest peak.
const Schedule &pickSchedule(const Frontier &frontier, Budget budget, const EagerStep &eager);

/// Places a schedule in memory and returns its true peak, or nothing on an error.
using Placer = std::function<std::optional<int64_t>(const Schedule &)>;

/// Places the schedule that `budget` picks, and then tighter ones for as long as
/// the true peak overshoots a size, or eager's peak under a named budget. Returns
/// the last peak, or the least if none is within that, or nothing if `place` fails.
std::optional<int64_t> placeSchedule(const Frontier &frontier, Budget budget,
                                     const EagerStep &eager, const Placer &place);

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_BUDGET_H
