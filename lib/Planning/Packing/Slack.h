//===- Slack.h - The idle bytes that each step can still afford -----------===//

#ifndef LOWTIDE_PLANNING_PACKING_SLACK_H
#define LOWTIDE_PLANNING_PACKING_SLACK_H

#include "Instance.h"

#include <bit>

namespace lowtide::planning::packing {

/// A segment tree in which each node holds its least value less its parent's.
class Slack {
public:
  explicit Slack(std::span<const int64_t> steps)
      : leaves(static_cast<int>(std::bit_ceil(steps.size()))), nodes(2 * size_t(leaves), kAmple) {
    for (size_t step = 0; step < steps.size(); ++step)
      nodes[leaves + step] = std::min(steps[step], kAmple);
    for (int node = leaves - 1; node > 0; --node)
      nodes[node] = takeLeastOfChildren(node);
  }

  void add(Range range, int64_t bytes) { add(range, bytes, 1, {0, leaves}); }
  /// The range must not be empty.
  int64_t getLeast(Range range) const { return getLeast(range, 1, {0, leaves}); }

private:
  static constexpr int64_t kAmple = kMaxPackedBytes;

  int64_t takeLeastOfChildren(size_t node) {
    int64_t least = std::min(nodes[2 * node], nodes[2 * node + 1]);
    nodes[2 * node] -= least;
    nodes[2 * node + 1] -= least;
    return least;
  }

  void add(Range range, int64_t bytes, size_t node, Range extent) {
    if (range.contains(extent)) {
      nodes[node] += bytes;
      return;
    }
    int middle = extent.begin + extent.getLength() / 2;
    if (range.begin < middle)
      add(range, bytes, 2 * node, {extent.begin, middle});
    if (middle < range.end)
      add(range, bytes, 2 * node + 1, {middle, extent.end});
    nodes[node] += takeLeastOfChildren(node);
  }

  int64_t getLeast(Range range, size_t node, Range extent) const {
    if (range.contains(extent))
      return nodes[node];
    int middle = extent.begin + extent.getLength() / 2;
    int64_t least = std::numeric_limits<int64_t>::max();
    if (range.begin < middle)
      least = getLeast(range, 2 * node, {extent.begin, middle});
    if (middle < range.end)
      least = std::min(least, getLeast(range, 2 * node + 1, {middle, extent.end}));
    return nodes[node] + least;
  }

  int leaves;
  std::vector<int64_t> nodes;
};

} // namespace lowtide::planning::packing

#endif // LOWTIDE_PLANNING_PACKING_SLACK_H
