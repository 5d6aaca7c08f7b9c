//===- Arena.cpp - Static offsets in a segmented arena --------------------===//
//
// Every buffer starts as a segment of its own, which wastes nothing. Largest
// first, each then moves into a gap of an earlier segment if the slack pays for
// holding that segment longer. Last, segments with like lifetimes are stacked.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Planning/Arena.h"

#include <algorithm>
#include <numeric>
#include <tuple>

using namespace lowtide::planning;

namespace {

using Span = ArenaProblem::Buffer;

struct Segment {
  Span span;
  std::vector<int> members; ///< In order of offset.
};

Span hull(const Span &a, const Span &b, int64_t bytes) {
  return {std::min(a.begin, b.begin), std::max(a.end, b.end), bytes};
}

int64_t bytesAt(const Span &span, int step) {
  return span.begin <= step && step < span.end ? span.bytes : 0;
}

double area(const Span &span) { return static_cast<double>(span.bytes) * (span.end - span.begin); }

class Packer {
public:
  explicit Packer(const ArenaProblem &problem)
      : buffers(problem.buffers), slack(problem.slack), offsets(buffers.size(), 0) {}

  Arena run() {
    std::vector<int> order(buffers.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int buffer) {
      return std::pair(buffers[buffer].bytes, buffers[buffer].end - buffers[buffer].begin);
    });
    for (int buffer : order)
      place(buffer);
    stackSegments();
    Arena arena{{}, std::vector<Arena::Slot>(buffers.size())};
    for (const Segment &segment : segments) {
      for (int buffer : segment.members)
        arena.slots[buffer] = {static_cast<int>(arena.segmentBytes.size()), offsets[buffer]};
      arena.segmentBytes.push_back(segment.span.bytes);
    }
    return arena;
  }

private:
  /// Whether the slack allows holding `joined` in place of `a` and `b`.
  bool affords(const Span &a, const Span &b, const Span &joined) const {
    for (int step = joined.begin; step < joined.end; ++step) {
      if (joined.bytes == a.bytes && step >= a.begin && step < a.end)
        step = a.end - 1; // Nothing more is held while `a` is.
      else if (joined.bytes - bytesAt(a, step) - bytesAt(b, step) > slack[step])
        return false;
    }
    return true;
  }

  void join(Span &a, const Span &b, const Span &joined) {
    for (int step = joined.begin; step < joined.end; ++step)
      slack[step] -= joined.bytes - bytesAt(a, step) - bytesAt(b, step);
    a = joined;
  }

  std::optional<int64_t> findGap(const Segment &segment, const Span &buffer) const {
    int64_t offset = 0;
    for (int member : segment.members) {
      if (buffers[member].end <= buffer.begin || buffer.end <= buffers[member].begin)
        continue;
      if (offset + buffer.bytes <= offsets[member])
        break;
      offset = std::max(offset, offsets[member] + buffers[member].bytes);
    }
    if (offset + buffer.bytes > segment.span.bytes)
      return std::nullopt;
    return offset;
  }

  void place(int index) {
    const Span &buffer = buffers[index];
    Segment *best = nullptr;
    double leastGrowth = 0;
    for (Segment &segment : segments) {
      Span joined = hull(segment.span, buffer, segment.span.bytes);
      double growth = area(joined) - area(segment.span);
      if (best && growth >= leastGrowth)
        continue;
      std::optional<int64_t> offset = findGap(segment, buffer);
      if (offset && affords(segment.span, buffer, joined)) {
        best = &segment;
        leastGrowth = growth;
        offsets[index] = *offset;
      }
    }
    if (!best) {
      segments.push_back({buffer, {index}});
      return;
    }
    join(best->span, buffer, hull(best->span, buffer, best->span.bytes));
    auto above = std::ranges::upper_bound(best->members, offsets[index], {},
                                          [&](int member) { return offsets[member]; });
    best->members.insert(above, index);
  }

  void stackSegments() {
    std::ranges::stable_sort(segments, std::greater(), [](const Segment &segment) {
      return std::pair(segment.span.end, -segment.span.begin);
    });
    std::vector<Segment> stacks;
    for (Segment &segment : segments) {
      auto stacked = [&](const Segment &below) {
        return hull(below.span, segment.span, below.span.bytes + segment.span.bytes);
      };
      Segment *best = nullptr;
      double leastGrowth = 0;
      for (Segment &below : stacks) {
        double growth = area(stacked(below)) - area(below.span);
        if ((!best || growth < leastGrowth) && affords(below.span, segment.span, stacked(below))) {
          best = &below;
          leastGrowth = growth;
        }
      }
      if (!best) {
        stacks.push_back(std::move(segment));
        continue;
      }
      for (int member : segment.members) {
        offsets[member] += best->span.bytes;
        best->members.push_back(member);
      }
      join(best->span, segment.span, stacked(*best));
    }
    segments = std::move(stacks);
  }

  const std::vector<Span> &buffers;
  std::vector<int64_t> slack, offsets;
  std::vector<Segment> segments;
};

} // namespace

Arena lowtide::planning::packArena(const ArenaProblem &problem) { return Packer(problem).run(); }
