//===- Occupancy.cpp - Which bytes are taken, and when --------------------===//

#include "Occupancy.h"

#include <bit>

using namespace lowtide::planning::packing;

Occupancy::Occupancy(int sections, Effort &effort)
    : sections(sections), effort(effort), nodes(2 * std::bit_ceil<size_t>(sections)) {}

template <typename Visit>
void Occupancy::walk(Range range, int node, Range extent, const Visit &visit) {
  if (!range.meets(extent))
    return;
  bool whole = range.contains(extent);
  visit(nodes[node], whole);
  if (whole)
    return;
  int middle = extent.begin + extent.getLength() / 2;
  walk(range, 2 * node, {extent.begin, middle}, visit);
  walk(range, 2 * node + 1, {middle, extent.end}, visit);
}

int64_t Occupancy::findGap(Range range, int64_t size) {
  cursors.clear();
  walk(range, 1, {0, sections}, [&](const Node &node, bool whole) {
    if (const Runs &runs = whole ? node.somewhere : node.throughout; !runs.empty())
      cursors.emplace_back(runs);
  });
  // Goes round the sets, rising past each run in the way, until none objects.
  int64_t offset = 0, steps = 0;
  for (size_t agreed = 0, turn = 0; agreed < cursors.size(); ++agreed, ++steps) {
    std::span<const Run> &runs = cursors[turn];
    for (; !runs.empty() && runs.front().bottom < offset + size; runs = runs.subspan(1), ++steps) {
      if (runs.front().top > offset) {
        offset = runs.front().top;
        agreed = 0;
      }
    }
    turn = turn + 1 == cursors.size() ? 0 : turn + 1;
  }
  effort.spend(steps);
  return offset;
}

void Occupancy::add(Runs &runs, Run run) {
  effort.spend(12);
  auto first = std::ranges::lower_bound(runs, run.bottom, {}, &Run::top), last = first;
  for (; last != runs.end() && last->bottom <= run.top; ++last)
    run = {std::min(run.bottom, last->bottom), std::max(run.top, last->top)};
  if (first == last) {
    runs.insert(first, run);
    return;
  }
  *first = run;
  runs.erase(first + 1, last);
}

void Occupancy::take(Range range, int64_t offset, int64_t size) {
  walk(range, 1, {0, sections}, [&](Node &node, bool whole) {
    add(node.somewhere, {offset, offset + size});
    if (whole)
      add(node.throughout, {offset, offset + size});
  });
}
