//===- ArenaChecker.cpp - Check an arena without the packer ---------------===//

#include "lowtide/Planning/Arena.h"

#include <algorithm>
#include <map>
#include <tuple>

using namespace lowtide::planning;

static std::optional<std::string> findOverlap(const ArenaProblem &problem, const Arena &arena) {
  std::vector<std::tuple<int, bool, size_t>> events; // At one step, ends come first.
  for (size_t index = 0; index < problem.buffers.size(); ++index) {
    if (auto [begin, end, bytes] = problem.buffers[index]; bytes > 0 && begin < end) {
      events.emplace_back(begin, true, index);
      events.emplace_back(end, false, index);
    }
  }
  std::ranges::sort(events);
  std::vector<std::map<int64_t, size_t>> liveByTop(arena.segmentBytes.size());
  for (auto [step, begins, index] : events) {
    auto [segment, offset] = arena.slots[index];
    std::map<int64_t, size_t> &live = liveByTop[segment];
    int64_t top = offset + problem.buffers[index].bytes;
    if (!begins) {
      live.erase(top);
      continue;
    }
    auto next = live.upper_bound(offset);
    if (next != live.end() && arena.slots[next->second].offset < top)
      return "buffers " + std::to_string(next->second) + " and " + std::to_string(index) +
             " overlap";
    live.emplace(top, index);
  }
  return std::nullopt;
}

std::optional<std::string> lowtide::planning::checkArena(const ArenaProblem &problem,
                                                         const Arena &arena) {
  if (arena.slots.size() != problem.buffers.size())
    return "there is not one slot for each buffer";
  std::vector<std::vector<size_t>> members(arena.segmentBytes.size());
  std::vector<int64_t> idleChange(problem.slack.size() + 1, 0);
  for (size_t index = 0; index < arena.slots.size(); ++index) {
    auto [segment, offset] = arena.slots[index];
    const ArenaProblem::Buffer &buffer = problem.buffers[index];
    if (segment < 0 || segment >= std::ssize(members) || offset < 0 ||
        offset + buffer.bytes > arena.segmentBytes[segment])
      return "buffer " + std::to_string(index) + " lies outside its segment";
    members[segment].push_back(index);
    idleChange[buffer.begin] -= buffer.bytes;
    idleChange[buffer.end] += buffer.bytes;
  }
  if (std::optional<std::string> overlap = findOverlap(problem, arena))
    return overlap;
  for (size_t segment = 0; segment < members.size(); ++segment) {
    if (members[segment].empty())
      return "segment " + std::to_string(segment) + " is empty";
    int begin = static_cast<int>(problem.slack.size()), end = 0;
    for (size_t index : members[segment]) {
      begin = std::min(begin, problem.buffers[index].begin);
      end = std::max(end, problem.buffers[index].end);
    }
    idleChange[begin] += arena.segmentBytes[segment];
    idleChange[end] -= arena.segmentBytes[segment];
  }
  int64_t idle = 0;
  for (size_t step = 0; step < problem.slack.size(); ++step) {
    idle += idleChange[step];
    if (idle > problem.slack[step])
      return "step " + std::to_string(step) + " holds more idle bytes than its slack";
  }
  return std::nullopt;
}
