//===- Fingerprints.h - Notice changes that no version counter shows ------===//
//
// A change through `.data` or NumPy leaves no trace but the values. So tensors
// are summed up once, and later summed up again to compare.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_FINGERPRINTS_H
#define LOWTIDE_RUNTIME_TORCH_FINGERPRINTS_H

#include <ATen/core/Tensor.h>

#include <map>

namespace lowtide::runtime {

/// A checksum of each of some tensors, by which a later change to one is noticed.
class Fingerprints {
public:
  using Tensors = std::map<uint32_t, at::Tensor>;

  Fingerprints() = default;
  /// Those of `tensors` on `device` are summed up there, so that the host never waits. `device` is
  /// the host only in the emulator.
  Fingerprints(const Tensors &tensors, std::optional<at::Device> device);

  /// Whether the tensors are still in the memory that was summed up. Here and in `check`, any
  /// further `tensors` are ignored.
  bool areInPlace(const Tensors &tensors) const;

  /// Whether `tensor`, which has `key`, is on the host and has other values now.
  bool hasChangedOnHost(uint32_t key, const at::Tensor &tensor) const;

  /// Fails if a tensor now has other values. On the host the message is `describe` of its key and
  /// then `advice`. On the device it is an assertion, which cannot tell the tensors apart.
  void check(const Tensors &tensors, const std::function<std::string(uint32_t)> &describe,
             std::string_view anyOfThem, std::string_view advice) const;

private:
  std::optional<at::Device> device;
  std::map<uint32_t, const void *> addresses;
  std::map<uint32_t, uint64_t> hashes;
  at::Tensor sums;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_FINGERPRINTS_H
