//===- ExactSearch.h - Decide whether an instance fits a capacity ---------===//

#ifndef LOWTIDE_PLANNING_PACKING_EXACTSEARCH_H
#define LOWTIDE_PLANNING_PACKING_EXACTSEARCH_H

#include "../Random.h"
#include "Effort.h"
#include "Instance.h"

namespace lowtide::planning::packing {

enum class Verdict : uint8_t { Fits, DoesNotFit, Unknown };

/// A backtracking search for a packing within a capacity, which can be paused and continued.
class ExactSearch {
public:
  ExactSearch(const Instance &instance, Effort &effort);

  /// Searches for about `work` more. Another call with the same capacity goes
  /// on from there. The capacity must be at least the instance's largest load.
  Verdict run(int64_t capacity, int64_t work);
  /// The packing, once a run has said that it fits.
  const Offsets &getOffsets() const { return offsets; }

private:
  enum class State : uint8_t { Free, Barred, Placed };

  enum class Kind : uint8_t { Fail, Raise, Place, Bar };

  struct Move {
    Kind kind;
    Range touched;            ///< The sections that it changes.
    Range reason;             ///< The sections whose state left no other way.
    int64_t from = 0, to = 0; ///< The floor of the touched sections.
    int item = -1;
    size_t wokenBefore = 0;
  };

  /// A stretch of level floor that is lower than the floors on both sides.
  struct Valley : Range {
    int64_t floor = 0, left = 0, right = 0;
    /// What to do here, about which section. The least kind and score go first.
    Kind kind = Kind::Place;
    double score = std::numeric_limits<double>::infinity();
    int section = 0;

    int64_t getRim() const { return std::min(left, right); }
    /// Returns its own sections, and the one on each side.
    Range getReason() const;
  };

  void inspect(Valley &valley);
  void updateValleys();
  int pickItem(const Valley &valley) const;
  Move makeMove(const Valley &valley) const;
  void apply(Move &move);
  void undo(const Move &move);
  bool backjump(Range conflict);
  void restart();

  const Instance &instance;
  const std::vector<Item> &items;
  Effort &effort;
  int64_t capacity = -1;

  // These have an entry for each section. The last two have an entry more, and describe its left
  // edge.
  std::vector<int64_t> floors, unplacedBytes;
  std::vector<double> blame;
  std::vector<int> unplacedAcross, itemsBefore;
  // These have an entry for each item.
  std::vector<State> states;
  std::vector<double> priorities;
  std::vector<int64_t> peakLoads;
  Offsets offsets;

  std::vector<Move> trail;
  std::vector<int> barred, woken; ///< The items whose bars the trail has set, and lifted.
  std::vector<Valley> valleys;    ///< They are in order from left to right.
  Range stale;                    ///< What has changed since they were found.
  std::vector<int> coverChanges;
  Random random;
  double snugness = 0; ///< How much an item gains by lining up with its valley.
  uint64_t restarts = 0;
  int64_t failuresLeft = 0;
};

} // namespace lowtide::planning::packing

#endif // LOWTIDE_PLANNING_PACKING_EXACTSEARCH_H
