//===- Device.cpp - What work costs on a device ---------------------------===//

#include "lowtide/Planning/Device.h"

#include <algorithm>

using namespace lowtide::planning;

static constexpr int64_t kGiB = int64_t{1} << 30;

// The host's rates are those of two AVX2 cores. The GPUs' are about two thirds
// of their data sheets', and have not been measured.
static constexpr Device kDevices[] = {
    {"host", false, 2e-6, 2.5e10, 6e10, 1.6e11, 1.6e11, 200, 16, 16384},
    {"t4", true, 4e-6, 2.4e11, 2.7e12, 5.4e12, 4e13, 0, 256, 32768, 75, 15 * kGiB},
    {"a100-40gb", true, 4e-6, 1.2e12, 6e12, 1.5e13, 2e14, 0, 256, 65536, 80, 40 * kGiB},
    {"a100-80gb", true, 4e-6, 1.5e12, 6e12, 1.5e13, 2e14, 0, 256, 65536, 80, 80 * kGiB},
    {"rtx-3090", true, 4e-6, 7e11, 1.2e13, 2.4e13, 5e13, 0, 256, 65536, 86, 24 * kGiB},
    {"rtx-4090", true, 4e-6, 7.5e11, 2.7e13, 5.5e13, 1.1e14, 0, 256, 65536, 89, 24 * kGiB},
    {"h100", true, 4e-6, 2.5e12, 2.2e13, 4.5e13, 6.6e14, 0, 256, 65536, 90, 80 * kGiB},
    {"h200", true, 4e-6, 3.6e12, 2.2e13, 4.5e13, 6.6e14, 0, 256, 65536, 90, 140 * kGiB},
    {"b200", true, 4e-6, 5.8e12, 2.5e13, 5e13, 1.5e15, 0, 256, 65536, 100, 179 * kGiB},
    {"rtx-5090", true, 4e-6, 1.3e12, 3.5e13, 7e13, 1.4e14, 0, 256, 65536, 120, 32 * kGiB},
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
