//===- Evictor.h - Trade time for memory at a price -----------------------===//
//
// To evict a value from the gap between two of its touches is to make it again
// just before the second:
//
//        make     peak       read               make    peak    again read
//   v    |=========|==========|       ->    v    |=|     |        |====|
//
// Each input of its recipe that is dead by then is kept longer, or made again in
// turn. Where a later step makes one of them anyway, that step can move up, so
// the values of one block come to share a recomputation. Where nothing else reads the
// first instance, the work is only postponed, and costs nothing.
//
// A value may instead be sent to the host at the first touch and fetched for the
// second, if that is cheaper and the host has room.
//
// A price in seconds per byte decides among these. Bytes count by pressure: the
// share of the crowded steps at which they are held. So one long gap that spans
// many peaks is worth as much as a short gap at each.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_PLANNING_SCHEDULING_EVICTOR_H
#define LOWTIDE_PLANNING_SCHEDULING_EVICTOR_H

#include "../Random.h"
#include "Timeline.h"

#include <functional>

namespace lowtide::planning {

/// Is called after each commit.
using Observer = std::function<void()>;

/// Lowers a timeline's peak by evictions, and plans the chain of tasks that each one needs.
class Evictor {
public:
  explicit Evictor(Timeline &timeline);

  /// Evicts, most bytes per second first, until the peak is within `ceiling` or
  /// no price helps. Steps below the ceiling have pressure too, down to `foresight`
  /// times the excess above it. Commits as it goes.
  void relieve(int64_t ceiling, double foresight, int64_t workLimit, const Observer &observe);

  /// Evicts the best of a few of the values that wait at the peak, if one takes
  /// no more than `seconds`. Does not commit.
  bool evictAtPeak(int64_t ceiling, double seconds, Random &random);

  /// Evicts some value that waits at `step`, whatever that gains. Does not commit.
  bool evictAny(int step, int64_t ceiling, Random &random);

  /// Forgets how dear memory has become, for a new descent.
  void restart();

  /// What a byte cost at the end of the last `relieve`. The next starts near it.
  double marginalPrice = 0;

private:
  /// Ends where `reader` reads `value`.
  struct Gap {
    int value, reader;
  };

  struct Eviction {
    struct Link {
      int task;
      bool hoisted;
      int sentAfter = -1; ///< For a fetch, the step after which its value must first be sent.
    };
    Gap gap;
    int start = 0;  ///< The step at which the gap opens.
    int before = 0; ///< `chain` goes ahead of this step.
    std::vector<Link> chain;
    double seconds = 0;
    int64_t hostBytes = 0;
    double gained = 0, lost = 0; ///< Bytes by pressure.

    double getMerit() const;
  };

  /// The pressure of all steps ahead of one, and with that one.
  struct Pressure {
    double before = 0, after = 0;
  };

  bool isFull() const { return timeline.profile.size() > maxSteps; }

  void measurePressure(int64_t level);
  Pressure getPressure(int step) const;
  double getHoldingCost(int value, int from) const;
  double getGain(int value, size_t read, int before) const;

  bool plan(Gap gap, int before, double allowance);
  bool tryRecomputing(int value, int dying, double limit);
  bool remake(int value, int dying, double limit);
  bool recompute(int value, int dying, double limit);
  bool provide(int value, int dying, double limit);
  double getCost() const { return eviction.seconds + price * eviction.lost; }

  int insert(int task, int before);
  std::optional<int64_t> apply(int64_t ceiling);
  bool tryEviction(int64_t ceiling);
  int findEmptiestStep() const;
  bool runRound(int64_t ceiling, int64_t workLimit, const Observer &observe);
  std::vector<Gap> sampleGaps(int step, size_t count, Random &random);

  Timeline &timeline;
  const ScheduleProblem &problem;
  std::vector<int> evictable;
  int maxSteps;
  double price = 0, minPrice = 0;

  std::vector<Pressure> pressures; // Each step has one, unless there is a `focus`,
  int focus = -1;                  // which is a step that has all the pressure.

  Eviction eviction;                         // This is the one being planned.
  std::vector<int64_t> provided, overpriced; // The last `visit` that found each value so.
  std::vector<int> trail;                    // The values provided in this visit.
  int64_t visit = 0;
  int maxRecipes = 0, recipesLeft = 0;
};

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_SCHEDULING_EVICTOR_H
