//===- Evictor.cpp - Trade time for memory at a price ---------------------===//

#include "Evictor.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

using namespace lowtide::planning;

static constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// Planning one eviction looks at few recipes while that is enough, and never at
/// more than the most. On a long chain, every plan would otherwise walk far back.
static constexpr int kFewRecipes = 16, kMaxRecipes = 1024;
/// A repair chooses among this many gaps, and tries the best few.
static constexpr size_t kSampledGaps = 12, kTriedGaps = 3;
/// Values under this share of the largest are not worth evicting.
static constexpr int64_t kNegligibleShare = 4096;
/// A sequence grows to at most `kSmallGrowth` times the given order, and past
/// `kLongSequence` steps to at most `kLargeGrowth` times.
static constexpr int kSmallGrowth = 8, kLargeGrowth = 3, kLongSequence = 30'000;

static bool canEvict(const ScheduleProblem::Value &value) {
  return value.recipe >= 0 || value.fetch >= 0;
}

double Evictor::Eviction::getMerit() const { return (gained - lost) / std::max(seconds, 1e-12); }

Evictor::Evictor(Timeline &timeline)
    : timeline(timeline), problem(timeline.problem), provided(problem.values.size(), 0),
      overpriced(problem.values.size(), 0) {
  auto given = static_cast<int>(problem.order.size());
  maxSteps = std::max(kLargeGrowth * given, std::min(kSmallGrowth * given, kLongSequence));
  int64_t largest = 0;
  for (const ScheduleProblem::Value &value : problem.values)
    largest = std::max(largest, canEvict(value) ? value.bytes : 0);
  minPrice = 1;
  for (int id = 0; id < std::ssize(problem.values); ++id) {
    const ScheduleProblem::Value &value = problem.values[id];
    if (!canEvict(value) || value.bytes * kNegligibleShare <= largest)
      continue;
    evictable.push_back(id);
    for (int task : {value.recipe, value.fetch})
      if (task >= 0)
        minPrice = std::min(minPrice, std::max(problem.tasks[task].seconds, 1e-9) /
                                          static_cast<double>(value.bytes));
  }
  // Any run of this list is then a fair sample.
  Random random;
  for (size_t count = evictable.size(); count > 1; --count)
    std::swap(evictable[count - 1], evictable[random.below(count)]);
  restart();
}

void Evictor::restart() {
  marginalPrice = 0;
  maxRecipes = kFewRecipes;
}

//===----------------------------------------------------------------------===//
// Pressure
//===----------------------------------------------------------------------===//

/// Gives each step a pressure in proportion to what it holds above `level`.
void Evictor::measurePressure(int64_t level) {
  Profile &profile = timeline.profile;
  std::vector<int> steps = profile.getSteps();
  focus = -1;
  pressures.resize(timeline.getStepLimit());
  int64_t live = 0;
  double total = 0;
  for (int step : steps) {
    pressures[step].before = total;
    total += static_cast<double>(std::max<int64_t>(live + profile.getRise(step) - level, 0));
    pressures[step].after = total;
    live += profile.getChange(step);
  }
  for (int step : steps)
    pressures[step] = {pressures[step].before / total, pressures[step].after / total};
  profile.work += 2 * std::ssize(steps);
}

Evictor::Pressure Evictor::getPressure(int step) const {
  if (focus < 0)
    return pressures[step];
  Timeline::Place place = timeline.getPlace(step), crowded = timeline.getPlace(focus);
  return {place > crowded ? 1.0 : 0.0, place >= crowded ? 1.0 : 0.0};
}

/// What it loses to hold `value` from the step `from` until the chain.
double Evictor::getHoldingCost(int value, int from) const {
  int64_t bytes = problem.values[value].bytes;
  double held =
      static_cast<double>(bytes) * (getPressure(eviction.before).before - getPressure(from).after);
  // There may be room today to hold a larger value in place of a smaller one.
  // Over a long way, a lower ceiling would have to undo that at great cost.
  if (timeline.profile.areFarApart(from, eviction.before))
    held = std::max(held, static_cast<double>(bytes - problem.values[eviction.gap.value].bytes));
  return held;
}

/// What it gains not to hold `value` from the touch ahead of number `read` to
/// the step `before`.
double Evictor::getGain(int value, size_t read, int before) const {
  Timeline::Touch start = timeline.getTouches(value)[read - 1];
  Pressure pressure = getPressure(start.step);
  double from = pressure.after;
  if (pressure.before != pressure.after) {
    // That step may itself be spared the value, or overwrite it.
    const ScheduleProblem::Task &task = timeline.getTask(start.step);
    if (start.makes ? task.skipsUnreadOutputs || task.outputs.size() == 1
                    : std::ranges::count(task.inPlace, value, &ScheduleProblem::InPlace::input) > 0)
      from = pressure.before;
  }
  return static_cast<double>(problem.values[value].bytes) * (getPressure(before).before - from);
}

//===----------------------------------------------------------------------===//
// Planning one eviction
//===----------------------------------------------------------------------===//

/// Appends whatever makes `value` again. `dying` is the step that made it
/// before if that step will then have no use, or else -1.
bool Evictor::recompute(int value, int dying, double limit) {
  const ScheduleProblem::Value &facts = problem.values[value];
  const ScheduleProblem::Task &task = problem.tasks[facts.recipe];
  timeline.profile.work += 8 + 4 * std::ssize(task.inputs);
  double seconds = task.seconds;
  bool hoisted = false;
  if (dying >= 0) {
    seconds = std::max(seconds - timeline.getTask(dying).seconds, 0.0);
  } else if (value != eviction.gap.value) {
    const std::vector<Timeline::Touch> &touches = timeline.getTouches(value);
    size_t next = timeline.countTouches(value, timeline.getPlace(eviction.before));
    if (next < touches.size() && timeline.getTaskId(touches[next].step) == facts.recipe) {
      double held = static_cast<double>(facts.bytes) *
                    (getPressure(touches[next].step).before - getPressure(eviction.before).before);
      hoisted = price * held < seconds;
      eviction.lost += hoisted ? held : 0;
    }
  }
  eviction.seconds += hoisted ? 0 : seconds;
  if (getCost() > limit || --recipesLeft < 0)
    return false;
  for (int output : task.outputs) {
    provided[output] = visit;
    trail.push_back(output);
  }
  for (int input : task.inputs)
    if (provided[input] != visit && !provide(input, dying, limit))
      return false;
  eviction.chain.push_back({facts.recipe, hoisted});
  return true;
}

/// The same, but a failure leaves the chain as it was.
bool Evictor::tryRecomputing(int value, int dying, double limit) {
  size_t links = eviction.chain.size(), marks = trail.size();
  double seconds = eviction.seconds, lost = eviction.lost;
  int64_t hostBytes = eviction.hostBytes;
  if (problem.values[value].recipe >= 0 && recompute(value, dying, limit))
    return true;
  eviction.chain.resize(links);
  eviction.seconds = seconds;
  eviction.lost = lost;
  eviction.hostBytes = hostBytes;
  for (; trail.size() > marks; trail.pop_back())
    provided[trail.back()] = 0;
  return false;
}

/// Appends the cheaper of recomputing `value` and fetching it. A failure appends nothing.
bool Evictor::remake(int value, int dying, double limit) {
  const ScheduleProblem::Value &facts = problem.values[value];
  Timeline::Place place = timeline.getPlace(eviction.before);
  size_t next = facts.fetch < 0 ? 0 : timeline.countTouches(value, place);
  if (next == 0)
    return tryRecomputing(value, dying, limit);
  const ScheduleProblem::Task &send = problem.tasks[facts.send];
  bool isSent = timeline.countTouches(send.outputs.front(), place) > 0;
  double seconds = problem.tasks[facts.fetch].seconds + (isSent ? 0 : send.seconds);
  int64_t hostBytes = eviction.hostBytes + (isSent ? 0 : send.hostBytes);
  if (getCost() + seconds > limit || timeline.getHostBytes() + hostBytes > problem.hostBudget)
    return tryRecomputing(value, dying, limit);
  if (tryRecomputing(value, dying, getCost() + seconds))
    return true;
  eviction.seconds += seconds;
  eviction.hostBytes = hostBytes;
  eviction.chain.push_back(
      {facts.fetch, /*hoisted=*/false, isSent ? -1 : timeline.getTouches(value)[next - 1].step});
  provided[value] = visit;
  trail.push_back(value);
  return true;
}

/// Makes `value` available to the chain, by the cheaper of keeping and recomputing
/// it. `dying` is a step that read it and will have no use, or -1.
bool Evictor::provide(int value, int dying, double limit) {
  const ScheduleProblem::Value &facts = problem.values[value];
  size_t next = timeline.countTouches(value, timeline.getPlace(eviction.before));
  if (timeline.isRead(value, next))
    return true;
  const std::vector<Timeline::Touch> &touches = timeline.getTouches(value);
  double held = next == 0 ? 0 : getHoldingCost(value, touches[next - 1].step);
  if (canEvict(facts) && (next == 0 || held > 0) && overpriced[value] != visit) {
    bool dies = next >= 2 && touches[next - 1].step == dying && touches[next - 2].makes &&
                timeline.isPure(touches[next - 2].step) &&
                timeline.countReadOutputs(touches[next - 2].step) == 1;
    if (remake(value, dies ? touches[next - 2].step : -1,
               next == 0 ? limit : std::min(limit, getCost() + price * held)))
      return true;
    overpriced[value] = visit;
  }
  provided[value] = visit;
  trail.push_back(value);
  eviction.lost += held;
  return next > 0 && getCost() <= limit;
}

/// Plans `eviction` at `price`. Fails if the gap is gone, or if the cost would
/// pass `allowance` times what the gain is worth.
bool Evictor::plan(Gap gap, int before, double allowance) {
  if (!timeline.exists(gap.reader))
    return false;
  const std::vector<Timeline::Touch> &touches = timeline.getTouches(gap.value);
  size_t read = timeline.countTouches(gap.value, timeline.getPlace(gap.reader));
  if (!timeline.isRead(gap.value, read) || touches[read].step != gap.reader)
    return false;
  eviction.gap = gap;
  eviction.start = touches[read - 1].step;
  eviction.before = before;
  eviction.chain.clear();
  eviction.seconds = eviction.lost = 0;
  eviction.hostBytes = 0;
  eviction.gained = getGain(gap.value, read, before);
  if (eviction.gained <= 0)
    return false;
  ++visit;
  trail.clear();
  recipesLeft = focus < 0 ? maxRecipes : kMaxRecipes;
  bool postpones = touches[read - 1].makes && timeline.isPure(eviction.start) &&
                   timeline.countReadOutputs(eviction.start) == 1;
  return remake(gap.value, postpones ? eviction.start : -1, allowance * price * eviction.gained);
}

//===----------------------------------------------------------------------===//
// Applying it
//===----------------------------------------------------------------------===//

int Evictor::insert(int task, int before) {
  int step = timeline.insert(task, before);
  if (focus < 0) {
    pressures.resize(timeline.getStepLimit());
    pressures[step] = {pressures[before].before, pressures[before].before};
  }
  return step;
}

/// Edits the timeline. Returns the most that the new steps hold, or nothing if
/// the result is no schedule.
std::optional<int64_t> Evictor::apply(int64_t ceiling) {
  Profile &profile = timeline.profile;
  int first = -1;
  for (const Eviction::Link &link : eviction.chain) {
    if (link.sentAfter >= 0)
      insert(problem.values[problem.tasks[link.task].outputs.front()].send,
             profile.getNext(link.sentAfter));
    int step = insert(link.task, eviction.before);
    first = first < 0 ? step : first;
  }
  if (!timeline.settle() || isFull())
    return std::nullopt;
  // Readers first, since each takes with it the steps that only it needs.
  for (auto link = eviction.chain.rbegin(); link != eviction.chain.rend(); ++link) {
    if (!link->hoisted)
      continue;
    int value = problem.tasks[link->task].outputs.front();
    const std::vector<Timeline::Touch> &touches = timeline.getTouches(value);
    size_t next = timeline.countTouches(value, timeline.getPlace(eviction.before));
    if (next == touches.size() || timeline.getTaskId(touches[next].step) != link->task)
      continue;
    int later = touches[next].step;
    Timeline::Mark mark = timeline.mark();
    int after = profile.getNext(later);
    timeline.remove(later);
    if (!timeline.settle() ||
        profile.getPeak(timeline.getPlace(eviction.before), timeline.getPlace(after)) > ceiling)
      timeline.rollBack(mark);
  }
  return profile.getPeak(timeline.getPlace(first), timeline.getPlace(eviction.before));
}

/// The step shortly ahead of the gap's end before which the least is held.
int Evictor::findEmptiestStep() const {
  constexpr int kReach = 24;
  const Profile &profile = timeline.profile;
  int step = eviction.gap.reader, best = step;
  int64_t held = 0, least = 0;
  for (int distance = 0; distance < kReach; ++distance) {
    step = profile.getPrevious(step);
    if (step == eviction.start || timeline.getTask(step).immediate)
      break;
    held -= profile.getChange(step);
    if (held < least) {
      least = held;
      best = step;
    }
  }
  return best;
}

/// Applies the planned eviction if that lowers a step above `ceiling`, and
/// makes none as high. It may place the chain earlier to find room.
bool Evictor::tryEviction(int64_t ceiling) {
  Profile &profile = timeline.profile;
  int64_t peak = profile.getPeak().bytes;
  for (bool retried = false;; retried = true) {
    int64_t crowded =
        profile.getPeak(timeline.getPlace(eviction.start), timeline.getPlace(eviction.before));
    if (crowded <= ceiling)
      return false;
    Timeline::Mark mark = timeline.mark();
    std::optional<int64_t> recomputing = apply(ceiling);
    if (recomputing && *recomputing < crowded && profile.getPeak().bytes <= peak) {
      eviction.seconds = timeline.getSeconds() - mark.seconds;
      return true;
    }
    timeline.rollBack(mark);
    int emptiest = retried ? eviction.before : findEmptiestStep();
    if (emptiest == eviction.before || !plan(eviction.gap, emptiest, 1))
      return false;
  }
}

//===----------------------------------------------------------------------===//
// Choosing among evictions
//===----------------------------------------------------------------------===//

/// Takes the evictions that pay at `price`, best first. Returns whether any did.
bool Evictor::runRound(int64_t ceiling, int64_t workLimit, const Observer &observe) {
  std::priority_queue<std::tuple<double, int, int>> queue;
  for (int value : evictable) {
    if (timeline.profile.work > workLimit)
      return false;
    const std::vector<Timeline::Touch> &touches = timeline.getTouches(value);
    timeline.profile.work += 2 * std::ssize(touches);
    for (size_t read = 1; read < touches.size(); ++read) {
      int reader = touches[read].step;
      if (!touches[read].makes &&
          pressures[reader].before > pressures[touches[read - 1].step].before &&
          plan({value, reader}, reader, 1) && eviction.gained > eviction.lost)
        queue.emplace(eviction.getMerit(), -value, reader);
    }
  }
  bool evicted = false;
  while (!queue.empty() && timeline.profile.work < workLimit &&
         timeline.profile.getPeak().bytes > ceiling) {
    auto [merit, negated, reader] = queue.top();
    queue.pop();
    // Earlier evictions may have made this one dearer than it looked.
    if (!plan({-negated, reader}, reader, 1) || eviction.gained <= eviction.lost)
      continue;
    if (eviction.getMerit() < 0.9 * merit) {
      queue.emplace(eviction.getMerit(), negated, reader);
      continue;
    }
    Timeline::Mark mark = timeline.mark();
    if (!tryEviction(ceiling))
      continue;
    // It may have hoisted less than was planned.
    if (getCost() > 1.25 * price * eviction.gained) {
      timeline.rollBack(mark);
      continue;
    }
    timeline.commit();
    observe();
    evicted = true;
  }
  return evicted;
}

void Evictor::relieve(int64_t ceiling, double foresight, int64_t workLimit,
                      const Observer &observe) {
  Profile &profile = timeline.profile;
  int64_t excess = profile.getPeak().bytes - ceiling;
  if (evictable.empty() || excess <= 0)
    return;
  // The price rises until the ceiling is met, or until the excess is worth the
  // whole step several times over and even that does not lower the peak.
  double maxPrice = 4 * std::max(timeline.getSeconds(), 1e-9) / static_cast<double>(excess);
  price = std::clamp(marginalPrice / 2, minPrice, std::max(minPrice, maxPrice));
  for (int idle = 0; profile.work < workLimit && !isFull();) {
    Peak before = profile.getPeak();
    measurePressure(ceiling -
                    std::llround(foresight * static_cast<double>(before.bytes - ceiling)));
    bool evicted = runRound(ceiling, workLimit, observe);
    if (profile.getPeak() < before)
      marginalPrice = price;
    else if (price > maxPrice)
      return;
    if (profile.getPeak().bytes <= ceiling)
      return;
    idle = evicted ? 0 : idle + 1;
    if (idle > 1)
      maxRecipes = std::min(2 * maxRecipes, kMaxRecipes);
    price *= idle == 0 ? 1.3 : idle < 3 ? 1.6 : 4;
  }
}

/// Up to `count` of the gaps that span `step`, or start there.
std::vector<Evictor::Gap> Evictor::sampleGaps(int step, size_t count, Random &random) {
  constexpr size_t kMaxLooks = 2048;
  std::vector<Gap> gaps;
  size_t index = random.below(evictable.size()), looks = 0;
  for (; looks < std::min(evictable.size(), kMaxLooks) && gaps.size() < count; ++looks) {
    int value = evictable[index];
    index = index + 1 == evictable.size() ? 0 : index + 1;
    size_t next = timeline.countTouches(value, timeline.getPlace(step) + 1);
    if (timeline.isRead(value, next))
      gaps.push_back({value, timeline.getTouches(value)[next].step});
  }
  timeline.profile.work += 2 * static_cast<int64_t>(looks);
  return gaps;
}

bool Evictor::evictAtPeak(int64_t ceiling, double seconds, Random &random) {
  focus = timeline.profile.findPeakStep();
  auto excess = static_cast<double>(timeline.profile.getPeak().bytes - ceiling);
  price = std::isfinite(seconds) ? std::ldexp(seconds / excess, random.below(3))
                                 : std::ldexp(marginalPrice, random.below(10));
  price = std::max(price, minPrice);
  std::vector<std::tuple<double, int, int>> choices;
  for (Gap gap : sampleGaps(focus, kSampledGaps, random)) {
    if (!plan(gap, gap.reader, 1) || eviction.gained <= eviction.lost || eviction.seconds > seconds)
      continue;
    // Bytes beyond the excess are of no use here.
    eviction.gained = std::min(eviction.gained, eviction.lost + excess);
    choices.emplace_back(eviction.getMerit() * (1 + random.fraction()), gap.value, gap.reader);
  }
  std::ranges::sort(choices, std::greater());
  choices.resize(std::min<size_t>(choices.size(), kTriedGaps));
  return std::ranges::any_of(choices, [&](const auto &choice) {
    auto [merit, value, reader] = choice;
    return plan({value, reader}, reader, 1) && tryEviction(ceiling);
  });
}

bool Evictor::evictAny(int step, int64_t ceiling, Random &random) {
  std::vector<Gap> gaps = sampleGaps(step, 1, random);
  if (gaps.empty())
    return false;
  focus = step;
  int before = gaps[0].reader;
  while (random.oneIn(2) && timeline.profile.getPrevious(before) != step)
    before = timeline.profile.getPrevious(before);
  price = std::ldexp(std::max(marginalPrice, minPrice), random.below(12) - 5);
  return plan(gaps[0], before, kInfinity) && apply(ceiling).has_value();
}
