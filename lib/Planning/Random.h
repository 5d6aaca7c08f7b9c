//===- Random.h - The same random numbers everywhere ----------------------===//

#ifndef LOWTIDE_PLANNING_RANDOM_H
#define LOWTIDE_PLANNING_RANDOM_H

#include <cstdint>

namespace lowtide::planning {

/// A linear congruential generator. The standard library's distributions differ
/// between its implementations, and a plan must not.
class Random {
public:
  /// A number in [0, `limit`).
  int below(uint64_t limit) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return static_cast<int>((state >> 32) * limit >> 32);
  }
  bool oneIn(uint64_t cases) { return below(cases) == 0; }
  /// A number in [0, 1).
  double fraction() { return below(1 << 24) / static_cast<double>(1 << 24); }

private:
  uint64_t state = 1;
};

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_RANDOM_H
