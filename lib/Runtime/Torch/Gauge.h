//===- Gauge.h - Measure what a whole step holds on the host --------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_GAUGE_H
#define LOWTIDE_RUNTIME_TORCH_GAUGE_H

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>

namespace lowtide::runtime {

/// While it lives, it follows the CPU tensors that its thread allocates. Unlike a `Meter` it is
/// bound to no scope, and works beside a profiler. A thread's newest gauge takes over from older.
class Gauge {
public:
  Gauge();
  ~Gauge();
  Gauge(const Gauge &) = delete;
  Gauge &operator=(const Gauge &) = delete;

  /// Follows a storage that was allocated earlier, as if that had happened just now.
  void adopt(const c10::Storage &storage);

  int64_t getHeld() const;
  int64_t getPeak() const;

  struct Count;

private:
  std::shared_ptr<Count> count;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_GAUGE_H
