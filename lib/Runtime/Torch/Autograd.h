//===- Autograd.h - A program as nodes of PyTorch's autograd graph --------===//

#ifndef LOWTIDE_RUNTIME_TORCH_AUTOGRAD_H
#define LOWTIDE_RUNTIME_TORCH_AUTOGRAD_H

#include "PausedCall.h"

namespace lowtide::runtime {

/// Runs forward and connects its outputs to autograd.
std::vector<at::Tensor> runForward(const std::shared_ptr<const LoadedProgram> &program,
                                   std::vector<at::Tensor> inputs, const CallOptions &options,
                                   Differentiation differentiation);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_AUTOGRAD_H
