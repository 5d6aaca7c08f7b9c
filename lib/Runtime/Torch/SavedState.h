//===- SavedState.h - What a call holds between forward and backward ------===//

#ifndef LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H
#define LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H

#include "lowtide/Runtime/Executor.h"

#include <torch/csrc/autograd/saved_variable.h>

#include <mutex>

namespace lowtide::runtime {

/// It belongs to the first autograd node of the call.
struct SavedState {
  /// What backward starts from: the blocks, or else the inputs of a rerun.
  struct Taken {
    bool resumes = false;
    std::vector<at::Tensor> tensors;
    std::map<uint32_t, Memory> pinned;
  };

  /// Releases the state too, unless the graph is retained.
  Taken take(bool canResume);
  void release();

  std::mutex mutex;
  std::vector<torch::autograd::SavedVariable> blocks, rerunInputs;
  /// By block. No hook sees these, since it would read them while copies are still queued.
  std::map<uint32_t, Memory> pinned;
  const torch::autograd::Node *node = nullptr;
  bool released = false, evicted = false;
};

/// Lets the caller follow a call's state, and take its memory back, without keeping it alive.
struct Pause {
  /// Whether backward may still run.
  bool isHeld() const;
  /// Whether the backward that this thread is in will reach the call.
  bool isAwaited() const;
  /// Drops the blocks, so that backward reruns the call. The inputs `changeable` are copied, since
  /// the caller may still change them. Fails, and drops nothing, if an input has changed already.
  bool evict(const std::vector<uint32_t> &changeable) const;

  std::weak_ptr<SavedState> state;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H
