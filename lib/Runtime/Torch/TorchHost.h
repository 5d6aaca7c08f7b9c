//===- TorchHost.h - Run a program on PyTorch's allocator and threads -----===//

#ifndef LOWTIDE_RUNTIME_TORCH_TORCHHOST_H
#define LOWTIDE_RUNTIME_TORCH_TORCHHOST_H

#include "Tensors.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace lowtide::runtime {

/// A program with its library calls resolved. Any number of threads may run it.
struct LoadedProgram {
  explicit LoadedProgram(std::string_view bytes);

  const Program &getProgram() const { return executable->getProgram(); }
  std::shared_ptr<const Binding> bind(const std::vector<int64_t> &symbols) const;

  std::shared_ptr<const Executable> executable;
  std::vector<c10::OperatorHandle> operators; ///< By call.
  /// For each stage of backward, the inputs whose gradients it finishes.
  std::vector<std::vector<uint32_t>> stages;
  /// By block: whether forward returns it, and whether backward writes to it.
  std::vector<bool> returned, overwritten;
  /// By block: the layout of the tensor that brings it, or null if it is bytes.
  std::vector<const Tensor *> wholeTensors;

private:
  mutable std::shared_ptr<const Binding> latest;
  mutable std::mutex mutex;
};

/// Runs `frame` to its next pause, and returns what it delivers by position.
std::map<uint32_t, at::Tensor> resume(const LoadedProgram &program, Frame &frame);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_TORCHHOST_H
