//===- OrderSearch.h - Look for an order that packs well greedily ---------===//

#ifndef LOWTIDE_PLANNING_PACKING_ORDERSEARCH_H
#define LOWTIDE_PLANNING_PACKING_ORDERSEARCH_H

#include "../Random.h"
#include "Greedy.h"

namespace lowtide::planning::packing {

/// Tries each greedy packer with each of a few orders. After that it improves
/// the orders: it moves forward all that is live in a section that came out too
/// high, and keeps the change unless it does worse.
class OrderSearch {
public:
  OrderSearch(const Instance &instance, Effort &effort);

  /// Packs once more, aiming at a `goal` that no packing so far has reached. The
  /// first call returns a packing even if the effort runs out.
  std::optional<Offsets> next(int64_t goal);
  bool hasTriedEveryOrder() const;

private:
  struct Candidate {
    bool firstFit = false;
    Order order;
    Offsets offsets;
    int64_t height = std::numeric_limits<int64_t>::max();
    int tries = 0; ///< Since it last did better.
  };

  Candidate &pickCandidate();
  Order promote(const Candidate &candidate, int64_t goal);

  const Instance &instance;
  Effort &effort;
  std::vector<Candidate> candidates;
  Random random;
};

} // namespace lowtide::planning::packing

#endif // LOWTIDE_PLANNING_PACKING_ORDERSEARCH_H
