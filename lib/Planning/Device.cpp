//===- Device.cpp - What work costs on a device ---------------------------===//

#include "lowtide/Planning/Device.h"

#include <algorithm>

using namespace lowtide::planning;

// The host's rates are those of two AVX2 cores. The GPU's are about two thirds
// of its data sheet's, and have not been measured.
static constexpr Device kDevices[] = {
    {"host", false, 2e-6, 2.5e10, 6e10, 1.6e11, 1.6e11, 200, 16, 16384},
    {"a100-40gb", true, 4e-6, 1.2e12, 6e12, 1.5e13, 2e14, 0, 256, 65536},
};

double Device::seconds(const Work &work) const {
  double memory = work.bytes / bytesPerSecond;
  double compute = work.scalarOps / scalarOpsPerSecond +
                   work.matrixFlops / (work.halfPrecision ? halfFlopsPerSecond : flopsPerSecond);
  // A GPU hides the shorter of the two behind the longer; a CPU core barely does.
  return work.launches * launchSeconds + (isGpu ? std::max(memory, compute) : memory + compute);
}

std::span<const Device> lowtide::planning::getDevices() { return kDevices; }

const Device *lowtide::planning::findDevice(std::string_view name) {
  const Device *found = std::ranges::find(kDevices, name, &Device::name);
  return found == std::end(kDevices) ? nullptr : found;
}
