//===- Arena.cpp - Static offsets in a segmented arena --------------------===//
//
// Unless one segment will do, every buffer starts as a segment of its own, which
// wastes nothing. Each later move joins two segments if the slack pays for it,
// so the answer is valid whenever the work runs out.
//
//===----------------------------------------------------------------------===//

#include "Draft.h"

#include <array>

using namespace lowtide::planning;
using namespace lowtide::planning::packing;

int64_t Draft::getRoom(const Segment &a, const Segment &b) const {
  std::array cuts = {a.begin, a.end, b.begin, b.end};
  std::ranges::sort(cuts);
  int64_t room = std::numeric_limits<int64_t>::max();
  for (size_t cut = 1; cut < cuts.size(); ++cut) {
    if (Range range{cuts[cut - 1], cuts[cut]}; range.getLength() > 0) {
      int64_t held = (a.meets(range) ? a.bytes : 0) + (b.meets(range) ? b.bytes : 0);
      room = std::min(room, held + slack.getLeast(range));
    }
  }
  return room;
}

void Draft::join(Segment &a, Segment &b, int64_t bytes) {
  slack.add(a, a.bytes);
  slack.add(b, b.bytes);
  a = {a.hull(b), bytes, std::move(a.members)};
  slack.add(a, -bytes);
  a.members.insert(a.members.end(), b.members.begin(), b.members.end());
  b = {};
}

/// Joining pairs can miss a single segment that needs all its buffers to be full.
static std::optional<Arena> packOneSegment(const ArenaProblem &problem) {
  constexpr int64_t kBaseWork = 10'000'000, kWorkPerBuffer = 2000;
  PackingProblem whole;
  Slack room(problem.slack);
  Range held{problem.buffers.front().begin, problem.buffers.front().end};
  for (auto [begin, end, bytes] : problem.buffers) {
    whole.buffers.push_back({begin, end, bytes});
    room.add({begin, end}, bytes);
    held = held.hull({begin, end});
  }
  int64_t live = getLiveBytes(whole), limit = room.getLeast(held);
  if (live > limit)
    return std::nullopt;
  Packing packing = pack(whole, {.work = kBaseWork + kWorkPerBuffer * std::ssize(whole.buffers)});
  if (packing.bytes > limit)
    return std::nullopt;
  Arena arena{{packing.bytes}, {}};
  for (int64_t offset : packing.offsets)
    arena.slots.push_back({0, offset});
  return arena;
}

Arena lowtide::planning::packArena(const ArenaProblem &problem) {
  if (problem.buffers.empty())
    return {};
  if (std::optional<Arena> arena = packOneSegment(problem))
    return *arena;
  Draft draft(problem);
  fillGaps(draft);
  mergeSegments(draft);
  Arena arena{{}, std::vector<Arena::Slot>(problem.buffers.size())};
  for (const Segment &segment : draft.segments) {
    for (int buffer : segment.members)
      arena.slots[buffer] = {static_cast<int>(arena.segmentBytes.size()), draft.offsets[buffer]};
    arena.segmentBytes.push_back(segment.bytes);
  }
  return arena;
}
