//===- Budget.cpp - What a budget asks of the schedule --------------------===//

#include "lowtide/Planning/Budget.h"
#include "lowtide/Support/Size.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

using namespace lowtide::planning;

/// `auto` may take this much longer than the fastest plan, and `lean` than eager.
static constexpr double kAutoSlowdown = 1.02, kLeanSlowdown = 1.35;
/// `lean` spends no time on less than one part in this many of its peak.
static constexpr int64_t kNegligible = 256;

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

const Schedule &lowtide::planning::pickSchedule(const Frontier &frontier, Budget budget,
                                                const EagerStep &eager) {
  auto fastestWithin = [&](int64_t bytes) {
    return std::partition_point(frontier.begin(), frontier.end() - 1,
                                [&](const Schedule &point) { return point.peakBytes > bytes; });
  };
  auto smallestWithin = [&](double seconds) {
    return std::ranges::upper_bound(frontier, seconds, {}, &Schedule::seconds) - 1;
  };
  if (budget.kind == Budget::Kind::Min)
    return frontier.back();
  if (budget.kind == Budget::Kind::Bytes)
    return *fastestWithin(budget.bytes);
  double fastest = frontier.front().seconds, limit = kAutoSlowdown * fastest;
  if (budget.kind == Budget::Kind::Lean)
    limit = std::max(limit, kLeanSlowdown * eager.seconds.value_or(fastest));
  auto picked = smallestWithin(limit);
  if (budget.kind == Budget::Kind::Lean)
    picked = fastestWithin(picked->peakBytes + picked->peakBytes / kNegligible);
  if (!eager.peakBytes || picked->peakBytes <= *eager.peakBytes)
    return *picked;
  // Eager holds less, most likely because the model checkpoints itself. Turning
  // on the compiler must not cost memory, so spend time as checkpointing does.
  limit = std::max(limit, kLeanSlowdown * std::max(fastest, eager.seconds.value_or(0)));
  return *std::min(fastestWithin(*eager.peakBytes), smallestWithin(limit));
}

std::optional<int64_t> lowtide::planning::placeSchedule(const Frontier &frontier, Budget budget,
                                                        const EagerStep &eager,
                                                        const Placer &place) {
  // No schedule is skipped, so a smaller size never ends on an earlier one.
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const Schedule *next = &pickSchedule(frontier, budget, eager); next <= &frontier.back();
       ++next) {
    std::optional<int64_t> peak = place(*next);
    if (!peak || budget.kind != Budget::Kind::Bytes || *peak <= budget.bytes)
      return peak;
    least = std::min(least, *peak);
  }
  return least;
}
