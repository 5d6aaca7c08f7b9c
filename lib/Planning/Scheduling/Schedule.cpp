//===- Schedule.cpp - The frontier of peak against time -------------------===//
//
// One sequence is edited under a moving ceiling, and each state that no other
// beats in both peak and time is kept. There are three phases:
//
//   descend  From the given order, lower the ceiling level by level, evicting
//            greedily. Fine steps and coarse ones fall into different traps, so
//            there are several descents.
//   squeeze  From the lowest peak, search at random for a lower one.
//   sweep    Pass up and down the frontier, searching at random for less time.
//
// No phase knows the budget. That is why a smaller one can never peak higher.
//
//===----------------------------------------------------------------------===//

#include "Refiner.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <map>

using namespace lowtide::planning;

namespace {

/// What the search may spend, in units of `Profile::work`: about 5 ns each.
struct Effort {
  Effort(double tasks, double share) {
    double whole = std::min(std::max(5e4, 6e3 * std::sqrt(tasks)) * tasks, 2e8) * share;
    greedy = std::llround(std::max(whole / 4, 1e4 * tasks));
    // Edits at random gain little on a long sequence, and miss the cache.
    random = std::llround(whole * 3 / 4 * std::min(1.0, 2000 / tasks));
  }

  int64_t greedy, random;
};

/// One way to lower the ceiling: in how many levels, and how far each looks below itself.
struct Descent {
  double levels;
  double foresight; ///< See `Evictor::relieve`.
};

/// The most promising come first, since a large problem has time for only the first.
constexpr Descent kDescents[] = {{64, 1}, {6, 1}, {24, 4}, {2, 0.5}};

/// The most that any one task reads, which is near the least peak at best.
int64_t estimateFloor(const ScheduleProblem &problem) {
  int64_t floor = 0;
  for (int id : problem.order) {
    int64_t bytes = problem.tasks[id].workspace;
    for (int value : problem.tasks[id].inputs)
      bytes += problem.values[value].bytes;
    floor = std::max(floor, bytes);
  }
  return floor;
}

/// The same schedule with room for its copies to run beside other tasks, if it has any.
std::optional<Schedule> allowOverlap(const ScheduleProblem &problem, Schedule schedule) {
  constexpr int64_t kCopiesInFlight = 2, kShareOfPeak = 8;
  constexpr double kHiddenShare = 0.9;
  int64_t largest = 0;
  double copying = 0;
  for (int id : schedule.sequence) {
    const ScheduleProblem::Task &task = problem.tasks[id];
    largest = std::max(largest, task.copiedBytes);
    copying += task.copiedBytes > 0 ? task.seconds : 0;
  }
  if (largest == 0)
    return std::nullopt;
  schedule.overlapBytes = std::min(kCopiesInFlight * largest, schedule.peakBytes / kShareOfPeak);
  schedule.hiddenSeconds = kHiddenShare * std::min(copying, schedule.seconds - copying);
  schedule.peakBytes += schedule.overlapBytes;
  schedule.seconds -= schedule.hiddenSeconds;
  return schedule;
}

/// The search for the frontier of one problem.
class Search {
public:
  Search(const ScheduleProblem &problem, double share)
      : timeline(problem), evictor(timeline), refiner(timeline, evictor),
        effort(timeline.profile.size(), share), floor(estimateFloor(problem)),
        origin(floor / 4 * 3), resolution(std::clamp(2e-7 * timeline.profile.size(), 0.004, 0.04)) {
  }

  Frontier run() {
    record();
    if (timeline.profile.size() > 1 && getPeak() > 0)
      runPhases();
    Frontier frontier;
    for (auto point = points.rbegin(); point != points.rend(); ++point)
      frontier.push_back(std::move(point->second));
    return frontier;
  }

private:
  int64_t getPeak() { return timeline.profile.getPeak().bytes; }
  int64_t getWork() const { return timeline.profile.work; }

  void runPhases() {
    const Sequence given = points.begin()->second.sequence;
    int64_t limit = getWork() + effort.greedy;
    for (Descent descent : kDescents) {
      timeline.load(given);
      descend(descent, getWork() + effort.greedy);
      if (getWork() + effort.greedy / 3 > limit)
        break;
    }
    limit = getWork() + effort.random;
    squeeze(getWork() + effort.random * 2 / 3);
    for (int sweeps = 3; sweeps > 0; --sweeps)
      sweep(/*up=*/sweeps % 2 != 0, getWork() + (limit - getWork()) / sweeps);
  }

  /// Adds the current sequence to the frontier, unless a point is as fast and
  /// peaks no more than the share `margin` higher.
  void record(double margin = 0) {
    constexpr double kRounding = 1e-9;
    int64_t peak = getPeak();
    auto above = points.upper_bound(peak + std::llround(margin * getHeight(peak)));
    if (above != points.begin() &&
        std::prev(above)->second.seconds <= std::max(timeline.getSeconds(), 0.0) * (1 + kRounding))
      return;
    Schedule schedule = timeline.getSchedule();
    auto point = points.lower_bound(peak);
    while (point != points.end() && point->second.seconds >= schedule.seconds * (1 - kRounding))
      point = points.erase(point);
    points[peak] = std::move(schedule);
  }

  double getHeight(int64_t bytes) const {
    return static_cast<double>(std::max<int64_t>(bytes - origin, 1));
  }

  /// The ceiling that is `share` of the way, on a logarithmic scale of height.
  int64_t interpolate(int64_t from, int64_t to, double share) const {
    return origin +
           std::llround(getHeight(from) * std::pow(getHeight(to) / getHeight(from), share));
  }

  /// A ceiling below the peak, by `share` of the way to the floor.
  int64_t getNextCeiling(double share) {
    return std::min(getPeak() - 1, interpolate(getPeak(), floor, share));
  }

  void lower(int64_t ceiling, double foresight, int64_t limit) {
    refiner.reorder(ceiling);
    evictor.relieve(ceiling, foresight, limit, observe);
    refiner.prune(std::max(ceiling, getPeak()));
    record();
    prices[getPeak()] = evictor.marginalPrice;
  }

  /// Takes up the price at which a descent reached `ceiling`.
  void recallPrice(int64_t ceiling) {
    auto price = prices.lower_bound(ceiling);
    evictor.marginalPrice = (price == prices.end() ? std::prev(price) : price)->second;
  }

  void descend(Descent descent, int64_t limit) {
    evictor.restart();
    int64_t levelWork = 0;
    for (int stuck = 0; stuck < 2 && getWork() < limit; --descent.levels) {
      int64_t peak = getPeak(), start = getWork();
      // Take longer strides rather than run out of work above the floor.
      if (levelWork > 0)
        descent.levels = std::min(descent.levels, 0.7 * (limit - start) / levelWork);
      int64_t ceiling = getNextCeiling(1 / std::max(descent.levels, 2.0));
      lower(ceiling, descent.foresight, limit);
      levelWork = (levelWork + getWork() - start) / 2;
      stuck = (peak - getPeak()) * 8 >= peak - ceiling ? 0 : stuck + 1;
    }
  }

  void squeeze(int64_t limit) {
    timeline.load(points.begin()->second.sequence);
    recallPrice(getPeak());
    int64_t slice = (limit - getWork()) / 24;
    for (int idle = 0; idle < 6 && getWork() < limit;) {
      int64_t peak = getPeak(), ceiling = getNextCeiling(0.1);
      refiner.explore(ceiling, slice * 3 / 4, observe);
      idle = (peak - getPeak()) * 100 >= peak - ceiling ? 0 : idle + 1;
      if (getPeak() < peak)
        lower(ceiling, 1, limit);
      refiner.prune(getPeak());
      refiner.explore(getPeak(), slice / 4, observe);
      record();
    }
  }

  /// Each level starts from the last one's result, if that is as good as the
  /// frontier's, so that what is found at one level spreads to the others.
  void sweep(bool up, int64_t limit) {
    int64_t least = points.begin()->first, most = points.rbegin()->first;
    int64_t affordable = (limit - getWork()) / (int64_t{400} * timeline.profile.size());
    int64_t levels = std::min<int64_t>({64, 2 * std::ssize(points), affordable});
    for (int64_t level = 0; level < levels && getWork() < limit; ++level) {
      double share = 1.0 * (up ? level : levels - 1 - level) / std::max<int64_t>(levels - 1, 1);
      int64_t ceiling = std::max(interpolate(least, most, share), least);
      int64_t end = getWork() + (limit - getWork()) / (levels - level);
      recallPrice(ceiling);
      if (getPeak() > ceiling)
        lower(ceiling, 1, end);
      else
        refiner.prune(ceiling);
      record();
      const Schedule &known = std::prev(points.upper_bound(ceiling))->second;
      if (getPeak() > ceiling || timeline.getSeconds() > known.seconds * (1 + 1e-9))
        timeline.load(known.sequence);
      refiner.explore(ceiling, end - getWork(), observe);
      record();
    }
  }

  Timeline timeline;
  Evictor evictor;
  Refiner refiner;
  const Effort effort;
  /// Heights are measured from `origin`, a little below `floor`. So the levels
  /// span what can change, even if gradients are most of the peak.
  const int64_t floor, origin;
  /// Within a level, points are kept this far apart, to bound their memory.
  const double resolution;
  const Observer observe = [this] { record(resolution); };
  std::map<int64_t, Schedule> points; // The key is the peak.
  std::map<int64_t, double> prices;   // The key is the peak.
};

} // namespace

Frontier lowtide::planning::solveFrontier(const ScheduleProblem &problem) {
  return Search(problem, 1).run();
}

Frontier lowtide::planning::solveFrontier(std::span<const ScheduleProblem *const> alternatives) {
  std::vector<std::future<Frontier>> searches;
  for (const ScheduleProblem *problem : alternatives)
    searches.push_back(
        std::async([=] { return Search(*problem, 1.0 / alternatives.size()).run(); }));
  Frontier all, best;
  for (int index = 0; index < std::ssize(alternatives); ++index) {
    for (Schedule &point : searches[index].get()) {
      point.problem = index;
      if (std::optional<Schedule> overlapped = allowOverlap(*alternatives[index], point))
        all.push_back(std::move(*overlapped));
      all.push_back(std::move(point));
    }
  }
  std::ranges::stable_sort(all, {},
                           [](const Schedule &p) { return std::pair(p.seconds, p.peakBytes); });
  for (Schedule &point : all)
    if (best.empty() || point.peakBytes < best.back().peakBytes)
      best.push_back(std::move(point));
  return best;
}

int64_t lowtide::planning::getBytesHeldAfter(const ScheduleProblem &problem,
                                             const Sequence &sequence, int task) {
  std::vector<bool> touched(problem.values.size());
  int64_t bytes = 0;
  for (auto step = std::ranges::find(sequence, task) + 1; step != sequence.end(); ++step) {
    for (int value : problem.tasks[*step].inputs) {
      bytes += touched[value] ? 0 : problem.values[value].bytes;
      touched[value] = true;
    }
    for (int value : problem.tasks[*step].outputs)
      touched[value] = true;
  }
  return bytes;
}
