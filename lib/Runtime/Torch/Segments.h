//===- Segments.h - Expandable segments, only while a plan runs -----------===//
//
// Blocks of many sizes leave the ordinary segments of PyTorch's CUDA allocator
// split. Expandable ones merge, and give back every free page when the device
// is full. But sharing one between processes takes a system call that a stock
// container forbids. So the setting is on only while a plan allocates for
// itself. While it is off, the allocator passes over its expandable blocks (see
// `get_free_block` in CUDACachingAllocator.cpp), so other code never gets one.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_SEGMENTS_H
#define LOWTIDE_RUNTIME_TORCH_SEGMENTS_H

#include <c10/core/Device.h>

namespace lowtide::runtime {

/// Asks for a kind of segment for as long as it lives, and `Ordinary` wins. It does nothing for a
/// CPU, or if the user has given the allocator any setting.
class SegmentChoice {
public:
  enum Kind : uint8_t { Ordinary, Expandable };

  SegmentChoice(c10::Device device, Kind kind);
  ~SegmentChoice();
  SegmentChoice(const SegmentChoice &) = delete;
  SegmentChoice &operator=(const SegmentChoice &) = delete;

private:
  bool isOnGpu;
  Kind kind;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_SEGMENTS_H
