//===- Sanitizer.cpp - Check each access of an emulated kernel ------------===//

#include "Sanitizer.h"

#include <algorithm>

using namespace lowtide::emulator;

Sanitizer::Sanitizer(std::span<const Buffer> parameters, std::span<const SharedArray> arrays) {
  for (const Buffer &buffer : parameters)
    global.push_back({buffer});
  for (const SharedArray &array : arrays)
    shared.push_back({{reinterpret_cast<intptr_t>(array.begin), array.bytes, true}});
  // A result that overwrites an operand starts where it does, and they share one history.
  for (std::vector<Region> *regions : {&global, &shared}) {
    for (const Region &region : *regions)
      if (region.buffer.isWritable)
        histories[region.buffer.begin];
    for (Region &region : *regions) {
      if (auto found = histories.find(region.buffer.begin); found != histories.end()) {
        found->second.resize(std::max<size_t>(found->second.size(), region.buffer.bytes));
        region.histories = &found->second;
      }
    }
  }
}

void Sanitizer::startBlock() {
  for (const Region &region : shared)
    std::ranges::fill(*region.histories, History{});
}

static bool isUnordered(Moment earlier, Moment now) {
  return earlier.epoch != 0 && (earlier.block != now.block ||
                                (earlier.epoch == now.epoch && earlier.thread != now.thread));
}

std::string Sanitizer::check(int64_t address, int64_t bytes, int64_t alignment, Space space,
                             Access access, int64_t origin, Moment now) {
  auto fault = [&](const std::string &what) {
    return what + " in a " + std::to_string(bytes) + "-byte " +
           (access == Access::Read ? "read of " : "write to ") +
           (space == Space::Shared ? "shared" : "global") + " memory";
  };
  if (space != Space::Global && space != Space::Shared)
    return "an access to local or generic memory";
  std::span<Region> regions = space == Space::Shared ? shared : global;
  if (origin >= 0)
    regions =
        regions.subspan(std::min<size_t>(origin, regions.size()), origin < std::ssize(regions));
  auto region = std::ranges::find_if(regions, [&](const Region &candidate) {
    const Buffer &buffer = candidate.buffer;
    return buffer.begin <= address && address + bytes <= buffer.begin + buffer.bytes &&
           (buffer.isWritable || access == Access::Read);
  });
  if (region == regions.end())
    return fault("out of bounds");
  if (address % alignment != 0)
    return fault("a misaligned address");
  if (!region->histories || access == Access::Atomic)
    return "";

  for (History &history :
       std::span(*region->histories).subspan(address - region->buffer.begin, bytes)) {
    if (isUnordered(history.write, now))
      return fault("a race with an earlier write");
    if (access == Access::Read) {
      if (space == Space::Shared && history.write.epoch == 0)
        return fault("a race or an uninitialized value");
      history.reads[isUnordered(history.reads[0], now) ? 1 : 0] = now;
    } else {
      if (isUnordered(history.reads[0], now) || isUnordered(history.reads[1], now))
        return fault("a race with an earlier read");
      history.write = now;
    }
  }
  return "";
}
