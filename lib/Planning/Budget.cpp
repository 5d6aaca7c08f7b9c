//===- Budget.cpp - What a budget asks of the schedule --------------------===//

#include "lowtide/Planning/Budget.h"
#include "lowtide/Support/Size.h"

#include <algorithm>
#include <cctype>
#include <limits>

using namespace lowtide::planning;

/// A named budget other than `min` spends no time on less than one part in this many of its peak.
static constexpr int64_t kNegligible = 256;

/// The bytes in a unit such as "B", "MB" or "gib". No unit at all is one byte.
static std::optional<int64_t> parseUnit(std::string_view text) {
  std::string unit;
  for (char letter : text.substr(std::min(text.find_first_not_of(' '), text.size())))
    unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (unit.empty() || unit == "b")
    return 1;
  size_t prefix = std::string_view("kmgt").find(unit[0]);
  if (prefix == std::string_view::npos || (unit.substr(1) != "b" && unit.substr(1) != "ib"))
    return std::nullopt;
  int64_t bytes = 1;
  for (size_t power = 0; power <= prefix; ++power)
    bytes *= unit.size() == 3 ? 1024 : 1000;
  return bytes;
}

/// Removes the digits at the start of `text`, and returns them.
static std::string_view takeDigits(std::string_view &text) {
  std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

std::optional<int64_t> lowtide::planning::parseBytes(std::string_view text) {
  std::string_view whole = takeDigits(text), fraction;
  if (text.starts_with('.')) {
    text.remove_prefix(1);
    fraction = takeDigits(text);
  }
  std::optional<int64_t> unit = parseUnit(text);
  if (!unit || (whole.empty() && fraction.empty()))
    return std::nullopt;
  // This is done in integers, since as a double 8.2 MB is a little under 8,200,000 bytes.
  int64_t bytes = 0, fractionBytes = 0;
  for (char digit : whole)
    bytes = std::min(bytes * 10 + (digit - '0') * *unit, kMaxSize);
  for (auto digit = fraction.rbegin(); digit != fraction.rend(); ++digit)
    fractionBytes = (fractionBytes + (*digit - '0') * *unit) / 10;
  return std::min(bytes + fractionBytes, kMaxSize);
}

std::optional<Budget> Budget::parse(std::string_view text) {
  if (text == "auto" || text == "lean" || text == "min")
    return Budget{text == "auto" ? Kind::Auto : text == "lean" ? Kind::Lean : Kind::Min};
  if (std::optional<int64_t> bytes = parseBytes(text))
    return Budget{Kind::Bytes, *bytes};
  return std::nullopt;
}

/// The most that a plan should hold. Turning on the compiler must not cost memory, so for a named
/// budget that is eager's peak, or as near to it as the frontier comes.
static int64_t getCeiling(const Frontier &frontier, Budget budget, const EagerStep &eager) {
  if (budget.kind == Budget::Kind::Bytes)
    return budget.bytes;
  int64_t least = frontier.back().peakBytes, peak = eager.peakBytes.value_or(lowtide::kMaxSize);
  return peak >= least ? peak : least + least / kNegligible;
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
  // Eager may hold less, most likely because the model checkpoints itself.
  return *std::max(picked, fastestWithin(getCeiling(frontier, budget, eager)));
}

std::optional<int64_t> lowtide::planning::placeSchedule(const Frontier &frontier, Budget budget,
                                                        const EagerStep &eager,
                                                        const Placer &place) {
  // No schedule is skipped, so a smaller size never ends on an earlier one.
  int64_t least = std::numeric_limits<int64_t>::max();
  int64_t ceiling = getCeiling(frontier, budget, eager);
  for (const Schedule *next = &pickSchedule(frontier, budget, eager); next <= &frontier.back();
       ++next) {
    std::optional<int64_t> peak = place(*next);
    if (!peak || *peak <= ceiling)
      return peak;
    least = std::min(least, *peak);
  }
  return least;
}
