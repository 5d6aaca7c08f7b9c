//===- Pinned.h - PyTorch's tensors over a link ---------------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_PINNED_H
#define LOWTIDE_RUNTIME_TORCH_PINNED_H

#include "lowtide/Runtime/Link.h"

#include <ATen/core/Tensor.h>

namespace lowtide::runtime {

/// The current CUDA stream of `device`, or null for a CPU.
void *getCurrentStream(at::Device device);

/// Pinned bytes as a tensor on `device`, which keeps them alive.
at::Tensor wrapPinned(std::shared_ptr<char> memory, int64_t bytes, at::Device device);

/// The link of one device, for copies between steps of a program.
class TensorLink {
public:
  TensorLink(const std::string &emulator, at::Device device);

  /// Bytes that PyTorch takes to be on the device. A GPU can address pinned memory, so any operator
  /// works on such a tensor, at the speed of the link.
  at::Tensor pin(int64_t bytes) const;
  /// Both must be dense and laid out alike. The copy follows the current stream.
  std::shared_ptr<Link::Transfer> start(const at::Tensor &target, const at::Tensor &source,
                                        bool toHost) const;
  void wait(Link::Transfer &transfer) const;

private:
  at::Device device;
  Link *link = nullptr;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_PINNED_H
