//===- ExactSearch.cpp - Decide whether an instance fits a capacity -------===//
//
// Any packing can be pushed down until each item rests on another, so it is
// enough to build from the bottom up (Moffitt, "MiniMalloc", ASPLOS 2023). The
// state is a skyline, and each move is made in one of its valleys:
//
//     ###            ####     Place an item that lies within the valley, or
//     ###  [ item ]  ####     if that fails, bar the item. When none is left
//     ###################     to place, raise the floor to the lower rim.
//
// A bar lasts until something that sticks out of the item's lifetime is placed
// under it. Until then, a packing that had the item on the skyline could swap
// it with all that was placed beneath it since, and that packing has failed
// already. So no two orders of the same stack are tried.
//
// Any section of any valley may come next. The search takes the one with the
// fewest options for how often it has been to blame for a failure. A failure
// has a range of sections for its reason, and the search jumps back over every
// move outside it. It restarts ever more rarely, with other priorities.
//
//===----------------------------------------------------------------------===//

#include "ExactSearch.h"

#include <bit>
#include <cmath>
#include <numeric>

using namespace lowtide::planning::packing;

/// Rises with `value` as its binary logarithm does, and is within 0.09 of that.
/// Unlike `std::log2`, it rounds the same way in every library.
static double magnitude(int64_t value) {
  int exponent = 0;
  double mantissa = std::frexp(static_cast<double>(value), &exponent);
  return exponent + 2 * (mantissa - 1);
}

/// The floor beyond an edge that no unplaced item crosses.
static constexpr int64_t kWall = std::numeric_limits<int64_t>::max();
static constexpr int64_t kFailuresPerRestart = 100;

/// 1, 1, 2, 1, 1, 2, 4, 1, ... from index 1 (Luby, Sinclair and Zuckerman).
static int64_t luby(uint64_t index) {
  while (!std::has_single_bit(index + 1))
    index -= std::bit_floor(index) - 1;
  return static_cast<int64_t>((index + 1) / 2);
}

Range ExactSearch::Valley::getReason() const {
  return {begin - (left != kWall), end + (right != kWall)};
}

ExactSearch::ExactSearch(const Instance &instance, Effort &effort)
    : instance(instance), items(instance.items), effort(effort), floors(instance.loads.size(), 0),
      unplacedBytes(instance.loads), blame(floors.size(), 1), unplacedAcross(floors.size() + 1, 0),
      itemsBefore(floors.size() + 1, 0), states(items.size(), State::Free),
      priorities(items.size()), peakLoads(instance.getPeakLoads()), offsets(items.size()),
      stale{0, instance.getNumSections()}, coverChanges(floors.size() + 1) {
  for (const Item &item : items) {
    ++unplacedAcross[item.begin + 1];
    --unplacedAcross[item.end];
    ++itemsBefore[item.begin + 1];
  }
  std::partial_sum(unplacedAcross.begin(), unplacedAcross.end(), unplacedAcross.begin());
  std::partial_sum(itemsBefore.begin(), itemsBefore.end(), itemsBefore.begin());
}

/// Allows no move that lets a section's floor and unplaced bytes exceed the capacity.
void ExactSearch::inspect(Valley &valley) {
  effort.spend(itemsBefore[valley.end] - itemsBefore[valley.begin] + valley.getLength());
  std::fill_n(coverChanges.begin() + valley.begin, valley.getLength() + 1, 0);
  int64_t smallestFree = kWall, smallestBarred = kWall;
  for (int index = itemsBefore[valley.begin]; index < itemsBefore[valley.end]; ++index) {
    const Item &item = items[index];
    if (states[index] == State::Placed || item.end > valley.end)
      continue;
    if (states[index] == State::Barred) {
      smallestBarred = std::min(smallestBarred, item.size);
      continue;
    }
    smallestFree = std::min(smallestFree, item.size);
    ++coverChanges[item.begin];
    --coverChanges[item.end];
  }

  int64_t depth = valley.getRim() - valley.floor;
  // What a section loses if nothing covers it at this level.
  int64_t leastWaste = std::min(depth, smallestFree);
  valley.section = valley.begin;
  for (int section = valley.begin, covers = 0; section < valley.end; ++section) {
    covers += coverChanges[section];
    int options = covers + (capacity - valley.floor - unplacedBytes[section] >= leastWaste);
    if (options == 0) {
      valley.kind = Kind::Fail;
      valley.section = section;
      return;
    }
    if (double score = options == 1 ? 0 : options / blame[section];
        covers > 0 && score < valley.score) {
      valley.score = score;
      valley.section = section;
    }
  }
  // Raising is of no use if a barred item could drop into the hole that it leaves.
  if (smallestFree == kWall)
    valley.kind = smallestBarred <= depth ? Kind::Fail : Kind::Raise;
}

void ExactSearch::updateValleys() {
  auto isLevelAt = [&](int edge) {
    return unplacedAcross[edge] > 0 && floors[edge - 1] == floors[edge];
  };
  // The stretches on both sides have a new rim.
  Range range{std::max(stale.begin - 1, 0), std::min(stale.end + 1, instance.getNumSections())};
  stale = {instance.getNumSections(), 0};
  while (isLevelAt(range.begin))
    --range.begin;
  while (isLevelAt(range.end))
    ++range.end;
  effort.spend(10 + (range.getLength() + std::ssize(valleys)) / 2);
  auto next = valleys.erase(std::ranges::lower_bound(valleys, range.begin, {}, &Valley::begin),
                            std::ranges::lower_bound(valleys, range.end, {}, &Valley::begin));
  for (int begin = range.begin, end = 0; begin < range.end; begin = end) {
    for (end = begin + 1; isLevelAt(end);)
      ++end;
    Valley valley{{begin, end},
                  floors[begin],
                  unplacedAcross[begin] > 0 ? floors[begin - 1] : kWall,
                  unplacedAcross[end] > 0 ? floors[end] : kWall};
    if (unplacedBytes[begin] > 0 && valley.floor < valley.getRim()) {
      inspect(valley);
      next = valleys.insert(next, valley) + 1;
    }
  }
}

int ExactSearch::pickItem(const Valley &valley) const {
  int section = valley.section;
  int best = -1;
  double bestPriority = 0;
  for (int index = itemsBefore[valley.begin]; index < itemsBefore[section + 1]; ++index) {
    const Item &item = items[index];
    if (states[index] != State::Free || item.end <= section || item.end > valley.end)
      continue;
    int64_t top = valley.floor + item.size;
    int flush = (item.begin == valley.begin ? 1 + (top == valley.left) : 0) +
                (item.end == valley.end ? 1 + (top == valley.right) : 0);
    if (double priority = priorities[index] + snugness * flush;
        best < 0 || priority > bestPriority) {
      best = index;
      bestPriority = priority;
    }
  }
  return best;
}

ExactSearch::Move ExactSearch::makeMove(const Valley &valley) const {
  if (valley.kind == Kind::Raise)
    return {Kind::Raise, valley, valley.getReason(), valley.floor, valley.getRim()};
  int item = pickItem(valley);
  int64_t top = valley.floor + items[item].size;
  return {Kind::Place, items[item], valley.getReason(), valley.floor, top, item};
}

void ExactSearch::apply(Move &move) {
  stale = stale.hull(move.touched);
  if (move.kind == Kind::Bar) {
    states[move.item] = State::Barred;
    barred.push_back(move.item);
    return;
  }
  Range range = move.touched;
  std::fill_n(floors.begin() + range.begin, range.getLength(), move.to);
  if (move.kind == Kind::Raise)
    return;
  effort.spend((std::ssize(barred) + range.getLength()) / 2);
  states[move.item] = State::Placed;
  offsets[move.item] = move.from;
  for (int section = range.begin; section < range.end; ++section) {
    unplacedBytes[section] -= move.to - move.from;
    unplacedAcross[section] -= section > range.begin;
  }
  move.wokenBefore = woken.size();
  for (int index : barred) {
    if (states[index] == State::Barred && items[index].meets(range) &&
        !items[index].contains(range)) {
      states[index] = State::Free;
      woken.push_back(index);
    }
  }
}

void ExactSearch::undo(const Move &move) {
  stale = stale.hull(move.touched);
  if (move.kind != Kind::Raise)
    states[move.item] = State::Free;
  if (move.kind == Kind::Bar)
    return barred.pop_back();
  Range range = move.touched;
  std::fill_n(floors.begin() + range.begin, range.getLength(), move.from);
  if (move.kind == Kind::Raise)
    return;
  for (int section = range.begin; section < range.end; ++section) {
    unplacedBytes[section] += move.to - move.from;
    unplacedAcross[section] += section > range.begin;
  }
  for (; woken.size() > move.wokenBefore; woken.pop_back())
    states[woken.back()] = State::Barred;
}

/// Turns the last placement that bears on `conflict` into a bar. Returns false
/// if there is none, which proves that nothing fits.
bool ExactSearch::backjump(Range conflict) {
  for (; !trail.empty(); trail.pop_back()) {
    Move &move = trail.back();
    undo(move);
    if (!move.touched.meets(conflict))
      continue;
    conflict = conflict.hull(move.reason);
    // If no unplaced item sticks out of this one, its bar could never be lifted.
    if (move.kind == Kind::Place &&
        (unplacedAcross[move.touched.begin] > 0 || unplacedAcross[move.touched.end] > 0)) {
      move.kind = Kind::Bar;
      move.reason = conflict;
      apply(move);
      return true;
    }
  }
  return false;
}

void ExactSearch::restart() {
  for (; !trail.empty(); trail.pop_back())
    undo(trail.back());
  stale = {0, instance.getNumSections()};
  // Starting over costs a move for each item.
  failuresLeft = std::max(kFailuresPerRestart, std::ssize(items) / 16) * luby(++restarts);
  // No one order suits all problems, so each restart draws how to weigh items.
  struct Weights {
    double length, size, load;
  };
  constexpr Weights kWeights[] = {{1, 0.01, 0}, {1, 1, 0}, {0.01, 1, 0}, {1, 1, 40}};
  Weights weights = kWeights[random.below(std::size(kWeights))];
  double noise = random.below(2) ? 0.4 : 3;
  snugness = random.below(3);
  for (size_t index = 0; index < items.size(); ++index) {
    double load = static_cast<double>(peakLoads[index]) / static_cast<double>(instance.maxLoad);
    priorities[index] = weights.length * magnitude(items[index].getLength()) +
                        weights.size * magnitude(items[index].size) + weights.load * load +
                        noise * random.fraction();
  }
  effort.spend(4 * std::ssize(items));
}

Verdict ExactSearch::run(int64_t newCapacity, int64_t work) {
  if (newCapacity != capacity) {
    capacity = newCapacity;
    failuresLeft = 0;
  }
  for (int64_t start = effort.getSpent();
       effort.getSpent() - start < work && !effort.isExhausted();) {
    if (failuresLeft == 0)
      restart();
    updateValleys();
    if (valleys.empty())
      return Verdict::Fits;
    const Valley &valley = *std::ranges::min_element(
        valleys, {}, [](const Valley &valley) { return std::pair(valley.kind, valley.score); });
    if (valley.kind != Kind::Fail) {
      apply(trail.emplace_back(makeMove(valley)));
      continue;
    }
    ++blame[valley.section];
    --failuresLeft;
    if (!backjump(valley.getReason()))
      return Verdict::DoesNotFit;
  }
  return Verdict::Unknown;
}
