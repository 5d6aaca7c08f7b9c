//===- Budget.cpp - What a budget asks of the schedule --------------------===//

#include "lowtide/Planning/Budget.h"
#include "lowtide/Support/Size.h"

#include <algorithm>
#include <charconv>
#include <cmath>

using namespace lowtide::planning;

/// `auto` may take this much longer than the fastest plan, and `lean` than eager.
static constexpr double kAutoSlowdown = 1.02, kLeanSlowdown = 1.35;

std::optional<Budget> Budget::parse(std::string_view text) {
  if (text == "auto" || text == "lean" || text == "min")
    return Budget{text == "auto" ? Kind::Auto : text == "lean" ? Kind::Lean : Kind::Min};
  double number = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  std::string unit;
  for (char letter : std::string_view(end, text.end()))
    if (letter != ' ' || !unit.empty())
      unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (!unit.empty() && unit != "b") {
    size_t power = std::string_view("kmgt").find(unit[0]);
    if (power == std::string_view::npos || (unit.substr(1) != "b" && unit.substr(1) != "ib"))
      return std::nullopt;
    number *= std::pow(unit.size() == 3 ? 1024 : 1000, power + 1);
  }
  if (error != std::errc() || !std::isfinite(number) || number < 0)
    return std::nullopt;
  return Budget{Kind::Bytes, static_cast<int64_t>(std::min<double>(number, kMaxSize))};
}

Schedule lowtide::planning::solveBudget(const ScheduleProblem &problem, Budget budget,
                                        const EagerStep &eager) {
  if (budget.kind == Budget::Kind::Min || budget.kind == Budget::Kind::Bytes)
    return solveSchedule(problem, problem.order, {.bytes = budget.bytes});
  double fastest = 0;
  for (int task : problem.order)
    fastest += problem.tasks[task].seconds;
  double limit = kAutoSlowdown * fastest;
  if (budget.kind == Budget::Kind::Lean)
    limit = std::max(limit, kLeanSlowdown * eager.seconds.value_or(fastest));
  Schedule schedule = solveSchedule(problem, problem.order, {.seconds = limit});
  if (!eager.peakBytes || schedule.peakBytes <= *eager.peakBytes)
    return schedule;
  // Eager holds less, most likely because the model checkpoints itself. Turning
  // on the compiler must not cost memory, so spend time as checkpointing does.
  limit = std::max(limit, kLeanSlowdown * std::max(fastest, eager.seconds.value_or(0)));
  return solveSchedule(problem, schedule.sequence, {*eager.peakBytes, limit});
}
