//===- PackingChecker.cpp - Check a packing without the packer ------------===//

#include "lowtide/Planning/Packing.h"

#include <algorithm>
#include <map>
#include <tuple>

using namespace lowtide::planning;

static std::string name(size_t buffer) { return "buffer " + std::to_string(buffer); }

std::optional<std::string> lowtide::planning::checkPackingProblem(const PackingProblem &problem) {
  int64_t room = kMaxPackedBytes;
  for (size_t index = 0; index < problem.buffers.size(); ++index) {
    const PackingProblem::Buffer &buffer = problem.buffers[index];
    if (buffer.end < buffer.begin)
      return name(index) + " ends before it begins";
    if (buffer.bytes < 0)
      return name(index) + " has a negative size";
    if (buffer.bytes > room)
      return "the sizes add up to more than 2^61 bytes";
    room -= buffer.bytes;
  }
  return std::nullopt;
}

std::optional<std::string> lowtide::planning::checkPacking(const PackingProblem &problem,
                                                           std::span<const int64_t> offsets,
                                                           int64_t bytes) {
  if (offsets.size() != problem.buffers.size())
    return "there is not one offset for each buffer";
  std::vector<std::tuple<int64_t, bool, size_t>> events; // At one time, ends come first.
  for (size_t index = 0; index < offsets.size(); ++index) {
    const PackingProblem::Buffer &buffer = problem.buffers[index];
    if (offsets[index] < 0 || offsets[index] > bytes || buffer.bytes > bytes - offsets[index])
      return name(index) + " lies outside the arena";
    if (buffer.bytes > 0 && buffer.begin < buffer.end) {
      events.emplace_back(buffer.begin, true, index);
      events.emplace_back(buffer.end, false, index);
    }
  }
  std::ranges::sort(events);
  std::map<int64_t, size_t> liveByTop;
  for (auto [time, begins, index] : events) {
    int64_t top = offsets[index] + problem.buffers[index].bytes;
    if (!begins) {
      liveByTop.erase(top);
      continue;
    }
    auto next = liveByTop.upper_bound(offsets[index]);
    if (next != liveByTop.end() && offsets[next->second] < top)
      return "buffers " + std::to_string(next->second) + " and " + std::to_string(index) +
             " overlap";
    liveByTop.emplace(top, index);
  }
  return std::nullopt;
}
