//===- Schedule.cpp - Order and recomputation under a budget --------------===//
//
// The search looks at the step where memory peaks, and evicts a value that is
// only waiting there: it is made again just before its next read.
//
//        def      peak       read                def    peak    again read
//   v    |=========|==========|       ->    v    |=|     |        |====|
//
// The inputs of the recipe are then kept longer, or made again in turn. If one
// of them is already recomputed later, that recomputation moves up instead, so
// the values of one block come to share a single replay.
//
// Moves are tried in order of bytes freed per second, and one is taken only if
// it lowers (peak, steps at the peak). That pair cannot fall forever, so the
// search ends. Moves that later ones have made needless are then undone.
//
//===----------------------------------------------------------------------===//

#include "Timeline.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

using namespace lowtide::planning;

namespace {

/// A move replays at most this many tasks.
constexpr size_t kMaxChain = 96;
/// A schedule grows to at most this many times the given order.
constexpr size_t kMaxGrowth = 8;
/// Values under this share of the peak are not worth a move.
constexpr int64_t kNegligibleShare = 8192;
/// The search simulates at most this many steps in all.
constexpr int64_t kWorkLimit = 400'000'000;

/// How far back a move recomputes before it keeps a dead input instead.
constexpr int kDepths[] = {0, 1, 3, kMaxChain};

struct Move {
  int value = 0, depth = 0;
  int step = 0; ///< `chain` goes before this step.
  Sequence chain;
  std::vector<int> hoisted; ///< Steps whose tasks move up into `chain`.
  int64_t freed = 0;
  double seconds = 0;

  double merit() const { return static_cast<double>(freed) / std::max(seconds, 1e-9); }
};

class Search {
public:
  Search(const ScheduleProblem &problem, const Sequence &start, ScheduleGoal goal)
      : problem(problem), goal(goal), visited(problem.values.size(), 0) {
    now.simulate(problem, start);
  }

  Schedule run() {
    // Undoing needless moves wins back time, which may pay for further ones.
    int64_t before = 0;
    do {
      before = now.peak;
      while (now.peak > goal.bytes && work < kWorkLimit && improve()) {
      }
      undoNeedlessMoves();
    } while (std::isfinite(goal.seconds) && now.peak < before);
    return {now.sequence, now.peak, now.seconds};
  }

private:
  /// Appends to `move.chain` whatever makes `value` again at `move.step`.
  bool replay(int value, int depth, Move &move) {
    int recipe = problem.values[value].recipe;
    const ScheduleProblem::Task &task = problem.tasks[recipe];
    for (int output : task.outputs)
      visited[output] = visit;
    for (int input : task.inputs)
      if (visited[input] != visit && !provide(input, depth, move))
        return false;
    int later = now.instanceFrom(value, move.step);
    if (later >= 0 && now.sequence[now.instances[later].def] == recipe)
      move.hoisted.push_back(now.instances[later].def);
    else
      move.seconds += task.seconds;
    move.chain.push_back(recipe);
    return move.chain.size() <= kMaxChain;
  }

  /// Makes `value` available at `move.step`, by keeping or by replaying it.
  bool provide(int value, int depth, Move &move) {
    visited[value] = visit;
    const ScheduleProblem::Value &facts = problem.values[value];
    if (int earlier = now.instanceBefore(value, move.step); earlier >= 0) {
      if (now.instances[earlier].last >= now.peakStep)
        return true;
      bool slight = facts.bytes * 16 <= problem.values[move.value].bytes;
      bool free = now.instanceFrom(value, move.step) >= 0;
      if (facts.recipe < 0 || ((slight || depth >= move.depth) && !free)) {
        move.freed -= facts.bytes;
        return true;
      }
    }
    return facts.recipe >= 0 && depth < static_cast<int>(kMaxChain) &&
           replay(value, depth + 1, move);
  }

  /// For each value, the first step after the peak that reads it.
  std::vector<int> findNextReads() const {
    std::vector<int> next(problem.values.size(), -1);
    for (int step = static_cast<int>(now.sequence.size()) - 1; step >= now.peakStep; --step)
      for (int value : problem.tasks[now.sequence[step]].inputs)
        next[value] = step;
    return next;
  }

  std::vector<Move> findMoves() {
    std::vector<int> nextReads = findNextReads();
    std::vector<Move> moves;
    for (const Timeline::Instance &instance : now.instances) {
      const ScheduleProblem::Value &facts = problem.values[instance.value];
      if (instance.def >= now.peakStep || instance.last < now.peakStep || facts.recipe < 0 ||
          facts.bytes * kNegligibleShare < now.peak)
        continue;
      int step = nextReads[instance.value];
      if (step == now.peakStep)
        continue;
      Sequence shallower;
      for (int depth : kDepths) {
        Move move{instance.value, depth, step, {}, {}, facts.bytes, 0};
        ++visit;
        if (!replay(instance.value, 0, move) || move.chain == shallower)
          break;
        shallower = move.chain;
        work += std::ssize(move.chain);
        // A task that nothing has read yet is only postponed.
        const ScheduleProblem::Task &maker = problem.tasks[now.sequence[instance.def]];
        if (instance.firstRead == step && maker.outputs.size() == 1)
          move.seconds -= maker.seconds;
        if (move.freed > 0 && now.seconds + move.seconds <= goal.seconds)
          moves.push_back(std::move(move));
      }
    }
    // Of equal moves, the one that frees its bytes for longest goes first.
    std::ranges::stable_sort(moves, [](const Move &a, const Move &b) {
      return std::pair(a.merit(), a.step) > std::pair(b.merit(), b.step);
    });
    return moves;
  }

  bool simulateTrial(const Sequence &sequence) {
    work += std::ssize(sequence);
    return trial.simulate(problem, sequence);
  }

  bool tryMove(const Move &move) {
    Sequence sequence = now.sequence;
    for (int step : move.hoisted)
      sequence[step] = -1;
    sequence.insert(sequence.begin() + move.step, move.chain.begin(), move.chain.end());
    std::erase(sequence, -1);
    if (!simulateTrial(sequence) || trial.seconds > goal.seconds ||
        trial.sequence.size() > kMaxGrowth * problem.order.size() ||
        std::tie(trial.peak, trial.stepsAtPeak) >= std::tie(now.peak, now.stepsAtPeak))
      return false;
    std::swap(now, trial);
    return true;
  }

  bool improve() {
    std::vector<Move> moves = findMoves();
    auto key = [](const Move &move) { return std::pair(move.value, move.depth); };
    // A move that failed before will likely fail again, so it waits its turn.
    std::ranges::stable_partition(moves,
                                  [&](const Move &move) { return !failed.contains(key(move)); });
    for (const Move &move : moves) {
      if (tryMove(move)) {
        if (failed.contains(key(move)) || ++taken % 16 == 0)
          failed.clear();
        return true;
      }
      failed.insert(key(move));
    }
    return false;
  }

  /// Removes, dearest first, each recomputation that the peak does not need.
  void undoNeedlessMoves() {
    std::set<int> repeated;
    for (const Timeline::Instance &instance : now.instances)
      if (instance.previous >= 0)
        repeated.insert(now.sequence[instance.def]);
    std::vector<int> tasks(repeated.begin(), repeated.end());
    std::ranges::stable_sort(tasks, std::greater(),
                             [&](int task) { return problem.tasks[task].seconds; });
    for (int task : tasks) {
      for (int step = static_cast<int>(now.sequence.size()) - 1; step >= 0; --step) {
        if (step >= std::ssize(now.sequence) || now.sequence[step] != task)
          continue;
        Sequence sequence = now.sequence;
        sequence.erase(sequence.begin() + step);
        // The peak stays as it is, which keeps it monotonic in the goal.
        if (work < 2 * kWorkLimit && simulateTrial(sequence) && trial.peak == now.peak)
          std::swap(now, trial);
      }
    }
  }

  const ScheduleProblem &problem;
  ScheduleGoal goal;
  Timeline now, trial;
  std::set<std::pair<int, int>> failed;
  std::vector<int64_t> visited; // By value: the `visit` that last reached it.
  int64_t visit = 0, taken = 0, work = 0;
};

} // namespace

Schedule lowtide::planning::solveSchedule(const ScheduleProblem &problem, const Sequence &start,
                                          ScheduleGoal goal) {
  return Search(problem, start, goal).run();
}
