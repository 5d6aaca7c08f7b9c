//===- Greedy.h - Packing without looking back ----------------------------===//

#ifndef LOWTIDE_PLANNING_PACKING_GREEDY_H
#define LOWTIDE_PLANNING_PACKING_GREEDY_H

#include "Effort.h"
#include "Instance.h"

namespace lowtide::planning::packing {

/// The items, most urgent first.
using Order = std::vector<int>;

/// Puts each item in turn into the lowest gap that holds it. That suits sizes
/// that differ widely. Returns nothing if the effort runs out.
std::optional<Offsets> packFirstFit(const Instance &instance, const Order &order, Effort &effort);

/// Builds from the bottom up, putting on the lowest stretch of the skyline the
/// most urgent item that lies within it. That suits lifetimes that nest, as
/// those of a training step do. It is quick, and always finishes.
Offsets packSkyline(const Instance &instance, const Order &order, Effort &effort);

} // namespace lowtide::planning::packing

#endif // LOWTIDE_PLANNING_PACKING_GREEDY_H
