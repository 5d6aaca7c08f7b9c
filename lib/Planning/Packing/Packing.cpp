//===- Packing.cpp - Static offsets in one arena --------------------------===//
//
// The problem falls into independent parts, and only the highest part matters.
// That one gets the next turn, which its solvers share. Turns grow longer while
// they settle nothing.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Planning/Packing.h"
#include "ExactSearch.h"
#include "OrderSearch.h"

#include <deque>
#include <queue>

using namespace lowtide::planning;
using namespace lowtide::planning::packing;

namespace {

/// Heights are measured from the base of the part.
class PartSolver {
public:
  PartSolver(const Instance &instance, Effort &effort)
      : instance(instance), effort(effort), orders(instance, effort), bound(instance.maxLoad),
        turnWork(kFirstTurnWorkPerItem * instance.getNumItems()) {
    keep(*orders.next(bound));
  }

  /// Works toward `goal`. If `settles`, any lower height is progress as well.
  void takeTurn(int64_t goal, bool settles) {
    goal -= goal % instance.grain;
    if (!orders.hasTriedEveryOrder())
      return tryOrder(goal);
    auto isOpen = [&] { return bound <= goal && goal < height && !effort.isExhausted(); };
    if (isOpen())
      search(atGoal, goal, turnWork);
    if (settles)
      descend(goal);
    for (int64_t start = effort.getSpent(); isOpen() && effort.getSpent() - start < turnWork / 2;)
      tryOrder(goal);
    if (isOpen())
      turnWork = std::min(turnWork + turnWork / 4, kMaxTurnWork);
  }

  int64_t getHeight() const { return height; }
  int64_t getBound() const { return bound; }
  const Offsets &getOffsets() const { return best; }

private:
  static constexpr int64_t kFirstTurnWorkPerItem = 1000, kMaxTurnWork = int64_t{1} << 40;

  void keep(const Offsets &offsets) {
    if (int64_t reached = instance.getHeight(offsets); reached < height) {
      height = reached;
      best = offsets;
    }
  }

  void tryOrder(int64_t goal) {
    if (std::optional<Offsets> offsets = orders.next(goal))
      keep(*offsets);
  }

  Verdict search(std::optional<ExactSearch> &exact, int64_t capacity, int64_t work) {
    if (!exact)
      exact.emplace(instance, effort);
    Verdict verdict = exact->run(capacity, work);
    if (verdict == Verdict::Fits)
      keep(exact->getOffsets());
    if (verdict == Verdict::DoesNotFit)
      bound = capacity + instance.grain;
    return verdict;
  }

  /// Aims part of the way down to `goal`, and next time less far if that fails.
  void descend(int64_t goal) {
    for (int64_t start = effort.getSpent(); bound < height && goal + instance.grain < height;) {
      int64_t way = (height - std::max(goal, bound)) / instance.grain;
      int64_t capacity = height - std::max<int64_t>(way >> caution, 1) * instance.grain;
      if (search(aboveGoal, capacity, turnWork - (effort.getSpent() - start)) == Verdict::Unknown) {
        caution = caution % 4 + 1;
        return;
      }
    }
  }

  const Instance &instance;
  Effort &effort;
  OrderSearch orders;
  std::optional<ExactSearch> atGoal, aboveGoal;
  Offsets best;
  int64_t height = std::numeric_limits<int64_t>::max(), bound;
  int64_t turnWork;
  int caution = 1; ///< How often the way down is halved.
};

} // namespace

int64_t lowtide::planning::getLiveBytes(const PackingProblem &problem) {
  return Instance(problem).maxLoad;
}

Packing lowtide::planning::pack(const PackingProblem &problem, const PackingOptions &options) {
  Effort effort(options);
  effort.spend(60 * std::ssize(problem.buffers));
  Instance whole(problem);
  Packing packing{std::vector<int64_t>(problem.buffers.size(), 0), 0, whole.maxLoad};
  // A buffer that is never live meets no other, but still lies within the arena.
  for (const PackingProblem::Buffer &buffer : problem.buffers)
    packing.lowerBound = std::max(packing.lowerBound, buffer.bytes);

  std::vector<Part> parts = decompose(whole, packing.offsets);
  std::deque<PartSolver> solvers;
  std::priority_queue<std::pair<int64_t, size_t>> tops;
  for (const Part &part : parts) {
    solvers.emplace_back(part.instance, effort);
    tops.emplace(part.base + solvers.back().getHeight(), solvers.size() - 1);
  }
  while (!tops.empty() && !effort.isExhausted()) {
    auto [top, index] = tops.top();
    int64_t goal = options.capacity.value_or(packing.lowerBound), base = parts[index].base;
    if (top <= goal || goal < packing.lowerBound)
      break;
    solvers[index].takeTurn(goal - base, /*settles=*/!options.capacity);
    packing.lowerBound = std::max(packing.lowerBound, base + solvers[index].getBound());
    tops.pop();
    tops.emplace(base + solvers[index].getHeight(), index);
  }

  for (size_t index = 0; index < parts.size(); ++index) {
    const auto &[instance, base] = parts[index];
    for (int item = 0; item < instance.getNumItems(); ++item)
      packing.offsets[instance.items[item].buffer] = base + solvers[index].getOffsets()[item];
  }
  for (size_t buffer = 0; buffer < problem.buffers.size(); ++buffer)
    packing.bytes =
        std::max(packing.bytes, packing.offsets[buffer] + problem.buffers[buffer].bytes);
  packing.work = effort.getSpent();
  return packing;
}
