//===- Device.h - What work costs on a device -----------------------------===//

#ifndef LOWTIDE_PLANNING_DEVICE_H
#define LOWTIDE_PLANNING_DEVICE_H

#include <cstdint>
#include <span>
#include <string_view>

namespace lowtide::planning {

enum class Precision : uint8_t { Full, TensorFloat, Half };

/// The kernels of a GPU's libraries that work through their result tile by tile. A convolution is
/// a product. The three of attention are cuDNN's, FlashAttention 2 and the memory-efficient one.
enum class Algorithm : uint8_t {
  Other,
  Product,
  CudnnAttention,
  FlashAttention,
  EfficientAttention
};

/// What one op asks of a device, in the amounts that the cost model has rates for.
struct Work {
  double launches = 0;
  double bytes = 0;       ///< This counts both reads and writes.
  double scalarOps = 0;   ///< An addition counts as one.
  double matrixFlops = 0; ///< This is the work of products, convolutions and attention.
  Precision precision = Precision::Full;
  Algorithm algorithm = Algorithm::Other;
  /// The shape of an algorithm's result. Attention has a matrix for each head.
  double matrices = 0, rows = 0, columns = 0;
};

/// A roofline, which on a GPU also knows how the libraries cut their work into tiles. Only the
/// ratios between its rates steer a plan.
struct Device {
  std::string_view name;
  bool isGpu = false;
  double launchSeconds = 0, bytesPerSecond = 0, scalarOpsPerSecond = 0;
  double flopsPerSecond = 0, tf32FlopsPerSecond = 0, halfFlopsPerSecond = 0;
  /// What one random number costs eager PyTorch beyond Philox, in scalar operations.
  double eagerRandomOps = 0;
  /// A reduction with fewer independent rows or columns than these is split.
  int64_t minRows = 0, minColumns = 0;
  /// Only a GPU has these. The architecture is its compute capability times ten, and the cache L2.
  int architecture = 0, multiprocessors = 0;
  int64_t memoryBytes = 0, cacheBytes = 0;
  /// The time of the smallest matrix product on a GPU.
  double productSeconds = 0;
  /// These rates are for full precision. Each is zero unless it differs from `flopsPerSecond`.
  double convolutionFlopsPerSecond = 0, attentionFlopsPerSecond = 0;
  double eagerFlopsPerSecond = 0, eagerAttentionFlopsPerSecond = 0;

  /// What a copy between a GPU and pinned memory sustains, in each direction at once.
  double linkBytesPerSecond = 0;

  double seconds(const Work &work) const;
};

std::span<const Device> getDevices();
const Device *findDevice(std::string_view name);

} // namespace lowtide::planning

#endif // LOWTIDE_PLANNING_DEVICE_H
