//===- Segments.cpp - Expandable segments, only while a plan runs ---------===//

#include "Segments.h"

#include <c10/core/AllocatorConfig.h>

#include <array>
#include <mutex>

using namespace lowtide::runtime;
using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;

/// The setting is the process's, so the choices of all threads are counted together.
static void count(SegmentChoice::Kind kind, int change) {
  static constexpr const char *kOn = "expandable_segments:True";
  static std::mutex mutex;
  static std::array<int, 2> choices{};
  static bool isTurnedOn = false;

  std::scoped_lock lock(mutex);
  choices[kind] += change;
  bool isWanted = choices[SegmentChoice::Expandable] > 0 && choices[SegmentChoice::Ordinary] == 0;
  if (isWanted == isTurnedOn)
    return;
  if (isWanted) {
    isTurnedOn = Config::last_allocator_settings().empty() && !Config::use_expandable_segments();
    if (isTurnedOn)
      Config::instance().parseArgs(kOn);
    return;
  }
  isTurnedOn = false;
  if (Config::last_allocator_settings() == kOn) {
    Config::instance().parseArgs("expandable_segments:False");
    Config::instance().parseArgs(""); // So that any later setting is known to be the user's.
  }
}

SegmentChoice::SegmentChoice(c10::Device device, Kind kind)
    : isOnGpu(device.is_cuda()), kind(kind) {
  if (isOnGpu)
    count(kind, 1);
}

SegmentChoice::~SegmentChoice() {
  if (isOnGpu)
    count(kind, -1);
}
