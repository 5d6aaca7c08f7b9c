//===- Device.h - What work costs on a device -----------------------------===//

#ifndef LOWTIDE_PLANNING_DEVICE_H
#define LOWTIDE_PLANNING_DEVICE_H

#include <cstdint>
#include <span>
#include <string_view>

namespace lowtide::planning {

struct Work {
  double launches = 0;
  double bytes = 0;       ///< Read and written.
  double scalarOps = 0;   ///< In units of one addition.
  double matrixFlops = 0; ///< In library matrix products and convolutions.
  bool halfPrecision = false;
};

/// A roofline. Only the ratios between its rates steer a plan.
struct Device {
  std::string_view name;
  bool isGpu;
  double launchSeconds, bytesPerSecond, scalarOpsPerSecond, flopsPerSecond, halfFlopsPerSecond;
  /// What one random number costs eager PyTorch beyond Philox, in scalar operations.
  double eagerRandomOps;
  /// A reduction with fewer independent rows or columns than these is split.
  int64_t minRows, minColumns;
  /// Of a GPU: its compute capability times ten, and its memory.
  int architecture = 0;
  int64_t memoryBytes = 0;
  /// In full precision, where they differ from `flopsPerSecond`. Otherwise zero.
  double convolutionFlopsPerSecond = 0, attentionFlopsPerSecond = 0;
  double eagerFlopsPerSecond = 0, eagerAttentionFlopsPerSecond = 0;

  double seconds(const Work &work) const;
};

std::span<const Device> getDevices();
const Device *findDevice(std::string_view name);

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_DEVICE_H
