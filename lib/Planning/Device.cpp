//===- Device.cpp - What work costs on a device ---------------------------===//
//
// A GPU's library cuts a result into tiles and deals them out to the multiprocessors in waves. A
// call therefore takes longer than its FLOPs say in three ways: the tiles at the edges are padded,
// each tile starts and ends with idle tensor cores, and the last wave leaves multiprocessors idle.
// All three matter for small calls, such as those of a streamed loop, and vanish for large ones.
//
// The constants of that model are the same for every card. They were fitted to the measurements
// that docs/planner.md credits, and tools/bench/cost_model.py checks them.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Planning/Device.h"

#include <algorithm>
#include <cmath>

using namespace lowtide::planning;

namespace {

/// A GPU, in the units of a data sheet.
struct Card {
  std::string_view name;
  int architecture, multiprocessors;
  /// The total that CUDA reports under Linux, which is less than the size the card is sold with.
  int64_t memoryMib;
  int64_t cacheMib;
  double gigabytesPerSecond;
  /// What a very large product sustains, in fp32 and in halves.
  double teraflops, halfTeraflops;
  double productMicroseconds;
};

/// The share of a data sheet's bandwidth that a usual kernel reaches, eager's or a generated one,
/// and the share that a product or attention does.
constexpr double kKernelBandwidth = 0.8, kTiledBandwidth = 0.9;
/// Half of the L2 cache is near any one multiprocessor. What fits there moves this much faster.
constexpr double kCacheSpeedup = 2;

/// The side of a usual tile, and of the smallest that a narrow result gets.
constexpr double kTile = 128, kNarrowTile = 64;
/// Starting a tile and storing it take as long as this much more depth would take in halves.
constexpr double kProductStartDepth = 110, kAttentionStartDepth = 1024;
/// The last wave costs this share of a tile's time. A product loses less than attention, because
/// cuBLAS picks the size of its tiles to fill the waves.
constexpr double kProductTail = 1.0 / 6, kAttentionTail = 0.5;
/// A product that is deeper than this is cut along its depth too, so its tail grows no further.
constexpr double kSplitDepth = 3700;

/// PyTorch's own attention kernels use the instructions of sm_80, which reach no more than this on
/// the cards that have faster ones. Neither this nor the next figure is fitted.
constexpr double kOlderInstructionFlopsPerSecond = 5.2e14;
/// The speed of the memory-efficient kernel in halves, relative to FlashAttention 2.
constexpr double kEfficientAttentionShare = 0.5;

/// Three quarters of what sixteen lanes of the card's generation of PCIe carry. It is not fitted.
constexpr double getLinkBytesPerSecond(int architecture) {
  return architecture < 80 ? 12e9 : architecture < 90 ? 24e9 : 48e9;
}

constexpr Device describe(const Card &card) {
  constexpr int64_t kMiB = int64_t{1} << 20;
  bool hasTf32 = card.architecture >= 80;
  return {.name = card.name,
          .isGpu = true,
          .launchSeconds = 4e-6,
          .bytesPerSecond = kKernelBandwidth * card.gigabytesPerSecond * 1e9,
          .scalarOpsPerSecond = card.teraflops * 1e12 / 2,
          .flopsPerSecond = card.teraflops * 1e12,
          .tf32FlopsPerSecond = (hasTf32 ? card.halfTeraflops / 2 : card.teraflops) * 1e12,
          .halfFlopsPerSecond = card.halfTeraflops * 1e12,
          .minRows = 256,
          .minColumns = card.architecture >= 80 ? 65536 : 32768,
          .architecture = card.architecture,
          .multiprocessors = card.multiprocessors,
          .memoryBytes = card.memoryMib * kMiB,
          .cacheBytes = card.cacheMib * kMiB,
          .productSeconds = card.productMicroseconds * 1e-6,
          .linkBytesPerSecond = getLinkBytesPerSecond(card.architecture)};
}

// docs/planner.md says which rates are fitted. The others are the data sheet's, times the share
// that a fitted card of the same kind sustains.
constexpr Device kDevices[] = {
    // The rates of two AVX2 cores.
    {.name = "host",
     .launchSeconds = 2e-6,
     .bytesPerSecond = 2.5e10,
     .scalarOpsPerSecond = 6e10,
     .flopsPerSecond = 1.6e11,
     .halfFlopsPerSecond = 1.6e11,
     .eagerRandomOps = 200,
     .minRows = 16,
     .minColumns = 16384},
    describe({"t4", 75, 40, 14912, 4, 320, 4.5, 36, 4.1}),
    describe({"a100-40gb", 80, 108, 40441, 40, 1555, 17, 275, 4.1}),
    describe({"a100-80gb", 80, 108, 81050, 40, 2039, 17, 275, 4.1}),
    describe({"rtx-3090", 86, 82, 24252, 6, 936, 25, 63, 4.1}),
    describe({"a10g", 86, 80, 22587, 6, 600, 22, 62, 4.1}),
    describe({"rtx-a6000", 86, 84, 48569, 6, 768, 24, 115, 4.1}),
    describe({"rtx-4090", 89, 128, 24074, 72, 1008, 58, 145, 1.9}),
    describe({"l4", 89, 58, 22563, 48, 300, 12, 60, 1.9}),
    describe({"l40s", 89, 142, 45457, 96, 864, 50, 268, 1.9}),
    describe({"rtx-6000-ada", 89, 142, 48537, 96, 960, 45, 240, 1.9}),
    describe({"h100", 90, 132, 81079, 50, 3350, 48, 865, 2.8}),
    describe({"h200", 90, 132, 143052, 50, 4800, 48, 865, 2.8}),
    describe({"b200", 100, 148, 182624, 126, 8000, 54, 1665, 2.5}),
    describe({"rtx-5090", 120, 170, 32094, 96, 1792, 73, 185, 1.9}),
    describe({"rtx-pro-6000", 120, 188, 97250, 128, 1597, 75, 370, 1.9}),
};

double getFlopsPerSecond(const Device &device, Precision precision) {
  if (precision == Precision::Half)
    return device.halfFlopsPerSecond;
  bool usesTf32 = precision == Precision::TensorFloat && device.tf32FlopsPerSecond > 0;
  return usesTf32 ? device.tf32FlopsPerSecond : device.flopsPerSecond;
}

double pad(double size) { return std::ceil(size / kNarrowTile) * kNarrowTile; }

/// The time that the arithmetic units spend on a product, busy or not.
double getProductSeconds(const Device &device, const Work &work) {
  double rate = getFlopsPerSecond(device, work.precision);
  double depth = work.matrixFlops / (2 * work.matrices * work.rows * work.columns);
  double elements = work.matrices * pad(work.rows) * pad(work.columns);
  double each = 2 * (depth / rate + kProductStartDepth / device.halfFlopsPerSecond);
  double wave = device.multiprocessors * kTile * kTile * 2 * std::min(depth, kSplitDepth) / rate;
  return elements * each + kProductTail * wave;
}

/// The same for attention. A tile is some queries of one head, and its depth is their FLOPs for
/// each element of the result. Those leave out the keys that a causal kernel skips.
double getAttentionSeconds(const Device &device, const Work &work) {
  double rate = getFlopsPerSecond(device, work.precision);
  if (work.algorithm != Algorithm::CudnnAttention)
    rate = std::min(rate, kOlderInstructionFlopsPerSecond);
  if (work.algorithm == Algorithm::EfficientAttention && work.precision == Precision::Half)
    rate *= kEfficientAttentionShare;
  double depth = work.matrixFlops / (work.matrices * work.rows * work.columns);
  double queries = work.matrices * pad(work.rows) + kAttentionTail * device.multiprocessors * kTile;
  return queries * work.columns * (depth / rate + kAttentionStartDepth / device.halfFlopsPerSecond);
}

double getTiledSeconds(const Device &device, const Work &work) {
  bool isProduct = work.algorithm == Algorithm::Product;
  double compute = isProduct ? getProductSeconds(device, work) : getAttentionSeconds(device, work);
  bool isCached = 2 * work.bytes <= static_cast<double>(device.cacheBytes);
  double bandwidth = device.bytesPerSecond * kTiledBandwidth / kKernelBandwidth;
  double memory = work.bytes / bandwidth / (isCached ? kCacheSpeedup : 1);
  // Loads and arithmetic overlap least well where they take equally long.
  return (isProduct ? 1 : 2) * device.productSeconds +
         std::sqrt(compute * compute + memory * memory);
}

} // namespace

double Device::seconds(const Work &work) const {
  if (isGpu && work.algorithm != Algorithm::Other && work.matrices * work.rows * work.columns > 0)
    return getTiledSeconds(*this, work);
  double memory = work.bytes / bytesPerSecond;
  double compute = work.scalarOps / scalarOpsPerSecond +
                   work.matrixFlops / getFlopsPerSecond(*this, work.precision);
  // A GPU hides the shorter of the two behind the longer; a CPU core barely does.
  return work.launches * launchSeconds + (isGpu ? std::max(memory, compute) : memory + compute);
}

std::span<const Device> lowtide::planning::getDevices() { return kDevices; }

const Device *lowtide::planning::findDevice(std::string_view name) {
  const Device *found = std::ranges::find(kDevices, name, &Device::name);
  return found == std::end(kDevices) ? nullptr : found;
}
