//===- Hooks.h - The hooks that a backward will call ----------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_HOOKS_H
#define LOWTIDE_RUNTIME_TORCH_HOOKS_H

#include <torch/csrc/utils/pybind.h>

namespace lowtide::runtime {

/// Those on every tensor and node behind `root`. None stands for one that is not Python's.
pybind11::list listHooks(const at::Tensor &root);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_HOOKS_H
