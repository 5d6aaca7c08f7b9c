//===- Refiner.cpp - Improve a sequence under a ceiling -------------------===//

#include "Refiner.h"

#include <algorithm>

using namespace lowtide::planning;

/// A disturbance is followed by at most this many evictions, and as many removals.
static constexpr int kMaxRepairs = 4;
/// Edits that gain nothing lead a short sequence to better ones. A long one they
/// only shuffle, which parts values from their readers and so wastes the cache.
static constexpr int kMaxWanderingSteps = 64;

//===----------------------------------------------------------------------===//
// Order
//===----------------------------------------------------------------------===//

/// The first step that `step` can go ahead of and still free all that it does.
int Refiner::findEarliest(int step) const {
  int last = -1;
  for (int value : timeline.getTask(step).inputs) {
    const std::vector<Timeline::Touch> &touches = timeline.getTouches(value);
    size_t index = timeline.countTouches(value, timeline.getPlace(step));
    bool frees = timeline.problem.values[value].bytes > 0 && !timeline.isRead(value, index + 1);
    // A value that lives on only has to have been made.
    int other = touches[frees ? index - 1 : 0].step;
    if (last < 0 || timeline.getPlace(other) > timeline.getPlace(last))
      last = other;
  }
  int before = last < 0 ? step : timeline.profile.getNext(last);
  while (before != step && timeline.getTask(before).immediate)
    before = timeline.profile.getNext(before);
  return before;
}

/// The first step that reads an output of `step`.
int Refiner::findLatest(int step) const {
  int first = Profile::kEnd;
  for (int value : timeline.getTask(step).outputs) {
    size_t next = timeline.countTouches(value, timeline.getPlace(step)) + 1;
    if (!timeline.isRead(value, next))
      continue;
    int reader = timeline.getTouches(value)[next].step;
    if (timeline.getPlace(reader) < timeline.getPlace(first))
      first = reader;
  }
  return first;
}

void Refiner::reorder(int64_t ceiling) {
  Profile &profile = timeline.profile;
  for (int step : profile.getSteps()) {
    if (!timeline.exists(step) || profile.getChange(step) == 0)
      continue;
    bool up = profile.getChange(step) < 0;
    int before = up ? findEarliest(step) : findLatest(step), next = profile.getNext(step);
    profile.work += 8;
    if (before == step || before == next)
      continue;
    int first = up ? before : next, last = up ? next : before;
    int64_t crowded =
        profile.getPeak(timeline.getPlace(up ? before : step), timeline.getPlace(last));
    if (crowded <= ceiling)
      continue;
    Peak peak = profile.getPeak();
    Timeline::Mark mark = timeline.mark();
    timeline.move(step, before);
    // On its way down a step may come to hold more in inputs than it spares.
    if (timeline.settle() && (up || profile.getChange(step) >= 0) && profile.getPeak() <= peak &&
        profile.getPeak(timeline.getPlace(up ? step : first), timeline.getPlace(last)) < crowded)
      timeline.commit();
    else
      timeline.rollBack(mark);
  }
}

//===----------------------------------------------------------------------===//
// Needless repeats
//===----------------------------------------------------------------------===//

/// The bytes that would be held in place of the repeated `step`, or 0 if they
/// plainly do not fit under `ceiling`.
double Refiner::countHeldBytes(int step, int64_t ceiling) {
  const ScheduleProblem::Task &task = timeline.getTask(step);
  Timeline::Place place = timeline.getPlace(step), from = 0;
  int64_t held = 0, freed = 0;
  for (int value : task.outputs) {
    size_t index = timeline.countTouches(value, place);
    if (timeline.isRead(value, index + 1)) {
      held += timeline.problem.values[value].bytes;
      from = std::max(from, timeline.getPlace(timeline.getTouches(value)[index - 1].step));
    }
  }
  for (int value : task.inputs) {
    size_t index = timeline.countTouches(value, place);
    if (!timeline.isRead(value, index + 1) &&
        timeline.getPlace(timeline.getTouches(value)[index - 1].step) <= from)
      freed += timeline.problem.values[value].bytes;
  }
  // The chain that leads to the step goes with it, so its own steps are left out.
  Timeline::Place to = place;
  for (int first = step, links = 0; links < 4; ++links) {
    first = timeline.profile.getPrevious(first);
    if (first < 0 || !timeline.isRepeat(first))
      break;
    to = timeline.getPlace(first);
  }
  bool fits = timeline.profile.getPeak(from + 1, to) + held - freed <= ceiling;
  return fits ? static_cast<double>(std::max<int64_t>(held - freed, 1)) : 0;
}

bool Refiner::tryRemoving(int step, int64_t ceiling) {
  Timeline::Mark mark = timeline.mark();
  timeline.remove(step);
  if (timeline.settle() && timeline.profile.getPeak().bytes <= ceiling)
    return true;
  timeline.rollBack(mark);
  return false;
}

void Refiner::prune(int64_t ceiling) {
  std::vector<std::pair<double, int>> needless;
  for (int step : timeline.profile.getSteps()) {
    timeline.profile.work += 2;
    double held = timeline.isRepeat(step) ? countHeldBytes(step, ceiling) : 0;
    Timeline::Mark mark = timeline.mark();
    if (held > 0 && tryRemoving(step, ceiling)) {
      needless.emplace_back((mark.seconds - timeline.getSeconds()) / held, step);
      timeline.rollBack(mark);
    }
  }
  std::ranges::sort(needless, std::greater());
  for (auto [price, step] : needless)
    if (timeline.exists(step) && timeline.isRepeat(step) && countHeldBytes(step, ceiling) > 0 &&
        tryRemoving(step, ceiling))
      timeline.commit();
}

//===----------------------------------------------------------------------===//
// Random search
//===----------------------------------------------------------------------===//

/// Any step, or one a few dozen steps from the peak at most.
int Refiner::pickStep(bool nearPeak) {
  Profile &profile = timeline.profile;
  int step = Profile::kEnd;
  if (!nearPeak) {
    while (!timeline.exists(step))
      step = random.below(timeline.getStepLimit());
    return step;
  }
  step = profile.findPeakStep();
  bool forward = random.oneIn(2);
  for (int distance = random.below(size_t{1} << random.below(6)); distance > 0; --distance) {
    int other = forward ? profile.getNext(step) : profile.getPrevious(step);
    if (other <= Profile::kEnd)
      break;
    step = other;
  }
  return step;
}

/// Returns -1 if a few looks find none.
int Refiner::pickRepeat() {
  for (int looks = 0; looks < 16; ++looks) {
    timeline.profile.work += 4;
    if (int step = pickStep(false); timeline.isRepeat(step))
      return step;
  }
  return -1;
}

/// Moves `step` some way up or down, with the steps on its way that it needs,
/// or that need it.
bool Refiner::shift(int step) {
  Profile &profile = timeline.profile;
  const bool down = random.oneIn(2);
  auto feeds = [&](int maker, int reader) {
    return std::ranges::any_of(timeline.getTask(maker).outputs, [&](int value) {
      size_t index = timeline.countTouches(value, timeline.getPlace(reader));
      return timeline.isRead(value, index) && timeline.getTouches(value)[index].step == reader;
    });
  };
  std::vector<int> group{step};
  int passed = -1;
  size_t moving = 0;
  for (int distance = 1 + random.below(size_t{2} << random.below(5)); distance > 0; --distance) {
    step = down ? profile.getNext(step) : profile.getPrevious(step);
    if (step <= Profile::kEnd)
      break;
    profile.work += 4 * std::ssize(group);
    if (std::ranges::any_of(
            group, [&](int member) { return down ? feeds(member, step) : feeds(step, member); })) {
      group.push_back(step);
    } else {
      passed = step;
      moving = group.size();
    }
  }
  if (passed < 0)
    return false;
  group.resize(moving);
  if (!down)
    std::ranges::reverse(group);
  int before = down ? profile.getNext(passed) : passed;
  for (int member : group)
    timeline.move(member, before);
  return timeline.settle();
}

/// Removes a repeat, moves some steps or evicts a value. Over the ceiling, it does
/// so near the peak.
bool Refiner::disturb(int64_t ceiling, bool overCeiling) {
  int kind = random.below(8);
  if (kind < (overCeiling ? 1 : 5)) {
    int step = overCeiling ? pickStep(true) : pickRepeat();
    if (step < 0 || !timeline.isRepeat(step))
      return false;
    timeline.remove(step);
    return timeline.settle();
  }
  int step = pickStep(overCeiling || random.oneIn(2));
  return kind % 2 == 0 ? shift(step) : evictor.evictAny(step, ceiling, random);
}

/// Edits the timeline, and returns whether to keep the result.
bool Refiner::attempt(int64_t ceiling) {
  Profile &profile = timeline.profile;
  const Peak peak = profile.getPeak();
  const double seconds = timeline.getSeconds() * (1 + 1e-12);
  const bool overCeiling = peak.bytes > ceiling;
  auto isLowEnough = [&] {
    return profile.getPeak().bytes <= ceiling || (overCeiling && profile.getPeak() < peak);
  };
  if (!disturb(ceiling, overCeiling))
    return false;
  while (random.oneIn(3))
    if (!disturb(ceiling, overCeiling || profile.getPeak().bytes > ceiling))
      return false;
  if (overCeiling && profile.getPeak() == peak && timeline.getSeconds() <= seconds)
    return true;
  for (int repairs = 0; !isLowEnough(); ++repairs) {
    double spare =
        overCeiling ? std::numeric_limits<double>::infinity() : seconds - timeline.getSeconds();
    if (repairs == kMaxRepairs || spare < 0 ||
        !evictor.evictAtPeak(overCeiling ? peak.bytes - 1 : ceiling, spare, random))
      return false;
  }
  if (overCeiling)
    return true;
  for (int tries = 0; tries < kMaxRepairs && timeline.getSeconds() > seconds; ++tries)
    if (int step = pickRepeat(); step >= 0 && countHeldBytes(step, ceiling) > 0)
      tryRemoving(step, ceiling);
  return timeline.getSeconds() <= seconds * (profile.size() <= kMaxWanderingSteps ? 1 : 1 - 1e-9);
}

void Refiner::explore(int64_t ceiling, int64_t work, const Observer &observe) {
  Profile &profile = timeline.profile;
  for (int64_t limit = profile.work + work; profile.work < limit; profile.work += 32) {
    Timeline::Mark mark = timeline.mark();
    if (attempt(ceiling)) {
      timeline.commit();
      observe();
    } else {
      timeline.rollBack(mark);
    }
  }
}
