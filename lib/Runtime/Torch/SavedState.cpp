//===- SavedState.cpp - What a call holds between forward and backward ----===//

#include "SavedState.h"
#include "Tensors.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/graph_task.h>

using namespace lowtide::runtime;
namespace autograd = torch::autograd;

static std::vector<at::Tensor> unpack(const std::vector<autograd::SavedVariable> &variables) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(variables.size());
  for (const autograd::SavedVariable &variable : variables)
    tensors.push_back(variable.unpack());
  return tensors;
}

SavedState::Taken SavedState::take(bool canResume) {
  std::unique_lock lock(mutex);
  TORCH_CHECK(!released, autograd::ERR_BACKWARD_TWICE);
  bool resumes = canResume && !evicted;
  Taken taken{resumes, unpack(resumes ? blocks : rerunInputs), {}};
  if (resumes)
    taken.pinned = pinned;
  lock.unlock();
  if (!autograd::get_current_graph_task_keep_graph())
    release();
  return taken;
}

void SavedState::release() {
  std::scoped_lock lock(mutex);
  blocks.clear();
  pinned.clear();
  rerunInputs.clear();
  released = true;
}

bool Pause::isHeld() const {
  std::shared_ptr<SavedState> saved = state.lock();
  if (!saved)
    return false;
  std::scoped_lock lock(saved->mutex);
  return !saved->released;
}

bool Pause::isAwaited() const {
  std::shared_ptr<SavedState> saved = state.lock();
  const auto *nodes = autograd::get_current_graph_task_nodes_in_graph();
  return saved && nodes && nodes->contains(const_cast<autograd::Node *>(saved->node));
}

bool Pause::evict(const std::vector<uint32_t> &changeable) const {
  std::shared_ptr<SavedState> saved = state.lock();
  if (!saved)
    return true;
  std::scoped_lock lock(saved->mutex);
  if (saved->evicted || saved->released)
    return true;
  std::vector<at::Tensor> inputs;
  try {
    inputs = unpack(saved->rerunInputs);
  } catch (const std::exception &) {
    return false;
  }
  if (inputs.empty())
    return false;
  saved->blocks.clear();
  saved->pinned.clear();
  saved->evicted = true;
  at::NoGradGuard noGrad;
  for (uint32_t index : changeable) {
    at::Tensor copy = withoutRepeats(inputs.at(index)).clone().expand(inputs[index].sizes());
    saved->rerunInputs[index] = autograd::SavedVariable(copy, false);
  }
  return true;
}
