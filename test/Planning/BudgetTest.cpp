#include "lowtide/Planning/Budget.h"
#include "lowtide/Support/Size.h"

#include <gtest/gtest.h>

using namespace lowtide::planning;
using Kind = Budget::Kind;

namespace {

int64_t pickPeak(Budget budget, const EagerStep &eager = {}) {
  Frontier frontier{{{}, 100, 1}, {{}, 80, 1.01}, {{}, 60, 1.1}, {{}, 40, 1.3}, {{}, 20, 2}};
  return pickSchedule(frontier, budget, eager).peakBytes;
}

TEST(Budget, ASizePicksTheFastestWithinIt) {
  EXPECT_EQ(pickPeak({Kind::Bytes, 1000}), 100);
  EXPECT_EQ(pickPeak({Kind::Bytes, 60}), 60);
  EXPECT_EQ(pickPeak({Kind::Bytes, 59}), 40);
  EXPECT_EQ(pickPeak({Kind::Bytes, 19}), 20) << "the least, if none is";
}

TEST(Budget, NamedBudgetsKeepToTheirTime) {
  EXPECT_EQ(pickPeak({Kind::Auto}), 80);
  EXPECT_EQ(pickPeak({Kind::Lean}), 40);
  EXPECT_EQ(pickPeak({Kind::Lean}, {.seconds = 0.9}), 60);
  EXPECT_EQ(pickPeak({Kind::Lean}, {.seconds = 0.1}), 80) << "never more memory than auto";
  EXPECT_EQ(pickPeak({Kind::Min}), 20);
}

TEST(Budget, NamedBudgetsSpendAnyTimeToStayBelowEager) {
  EXPECT_EQ(pickPeak({Kind::Auto}, {.peakBytes = 70}), 60);
  EXPECT_EQ(pickPeak({Kind::Auto}, {.peakBytes = 20}), 20);
  EXPECT_EQ(pickPeak({Kind::Lean}, {.peakBytes = 30}), 20);
}

TEST(Budget, TightensWhilePlacementOvershoots) {
  Frontier frontier{{{}, 100, 1}, {{}, 90, 2}, {{}, 80, 3}, {{}, 70, 4}};
  std::vector<int64_t> tried;
  auto placeWithin = [&](Budget budget, const EagerStep &eager = {}) {
    tried.clear();
    return placeSchedule(frontier, budget, eager, [&](const Schedule &schedule) {
      tried.push_back(schedule.peakBytes);
      return schedule.peakBytes + 15;
    });
  };
  EXPECT_EQ(placeWithin({Kind::Bytes, 99}), 95);
  EXPECT_EQ(tried, (std::vector<int64_t>{90, 80}));
  EXPECT_EQ(placeWithin({Kind::Bytes, 80}), 85) << "the least, if none is within it";
  EXPECT_EQ(placeWithin({Kind::Auto}), 115) << "a named budget has no size to overshoot";
  EXPECT_EQ(placeWithin({Kind::Auto}, {.peakBytes = 100}), 95);
  auto fail = [](const Schedule &) { return std::nullopt; };
  EXPECT_EQ(placeSchedule(frontier, {Kind::Bytes, 99}, {}, fail), std::nullopt);
}

TEST(Budget, ParsesSizes) {
  auto bytes = [](const char *text) {
    return Budget::parse(text).value_or(Budget{.bytes = -1}).bytes;
  };
  EXPECT_EQ(bytes("12GiB"), int64_t{12} << 30);
  EXPECT_EQ(bytes("800 MB"), 800'000'000);
  EXPECT_EQ(bytes("1.5kib"), 1536);
  for (const char *bad : {"", "GiB", "-1", "nan", "12 gigs", "1e9", "Lean", ".", "1.2.3"})
    EXPECT_EQ(bytes(bad), -1) << bad;
}

TEST(Budget, SizesAreExactAndRoundDown) {
  EXPECT_EQ(parseBytes("8.2MB"), 8'200'000);
  EXPECT_EQ(parseBytes("0.999999999999999999999KiB"), 1023);
  EXPECT_EQ(parseBytes(".5 kb"), 500);
  EXPECT_EQ(parseBytes("99999999999999999999999TiB"), lowtide::kMaxSize);
  EXPECT_EQ(parseBytes("lean"), std::nullopt);
}

} // namespace
