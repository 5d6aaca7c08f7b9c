//===- ArenaChecker.cpp - Check an arena without the packer ---------------===//

#include "lowtide/Planning/Arena.h"

#include <algorithm>

using namespace lowtide::planning;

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
    for (size_t other : members[segment]) {
      const ArenaProblem::Buffer &rival = problem.buffers[other];
      int64_t rivalOffset = arena.slots[other].offset;
      if (std::max(buffer.begin, rival.begin) < std::min(buffer.end, rival.end) &&
          std::max(offset, rivalOffset) <
              std::min(offset + buffer.bytes, rivalOffset + rival.bytes))
        return "buffers " + std::to_string(other) + " and " + std::to_string(index) + " overlap";
    }
    members[segment].push_back(index);
    idleChange[buffer.begin] -= buffer.bytes;
    idleChange[buffer.end] += buffer.bytes;
  }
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
