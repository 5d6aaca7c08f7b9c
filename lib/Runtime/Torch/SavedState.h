//===- SavedState.h - What a call holds between forward and backward ------===//

#ifndef LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H
#define LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H

#include "Fingerprints.h"
#include "lowtide/Runtime/Executor.h"

#include <torch/csrc/autograd/saved_variable.h>

#include <atomic>
#include <mutex>
#include <set>

namespace lowtide::runtime {

/// Notices changes to a tensor. Unlike autograd's own check, it also works under saved-tensor
/// hooks, and after backward has started.
class Watch {
public:
  explicit Watch(const at::Tensor &tensor);

  bool hasChanged() const { return counter.enabled() && counter.current_version() != version; }
  /// Fails as autograd does.
  void check() const;

private:
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  uint32_t version = 0;

  friend class WeakTensors;
};

/// Finds tensors again for as long as someone else holds their memory.
class WeakTensors {
public:
  explicit WeakTensors(const std::vector<at::Tensor> &tensors);

  /// An alias with no history. It is undefined if the memory has been freed or changed.
  at::Tensor find(size_t index) const;
  /// A tensor of the same layout on a new storage of zeros, of the same size.
  at::Tensor imitate(size_t index) const;
  bool requiresGrad(size_t index) const { return getEntry(index).requiresGrad; }
  /// The position of one that had the storage and the values of `index` in `others`.
  std::optional<size_t> findSame(const WeakTensors &others, size_t index) const;

private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    size_t bytes;
    at::TensorOptions options;
    at::DimVector sizes, strides;
    int64_t offset;
    bool requiresGrad, isConjugate, isNegative;
    Watch watch;

    at::Tensor view(c10::Storage memory) const;
  };

  const Entry &getEntry(size_t index) const;

  std::vector<std::optional<Entry>> entries;
};

/// A tensor that waits for backward. With `showsToHooks`, any saved-tensor hooks keep it.
class SavedTensor {
public:
  SavedTensor(at::Tensor tensor, bool showsToHooks);

  at::Tensor unpack() const { return packed ? packed->unpack() : plain; }

  bool holds(const c10::Storage &storage) const {
    return plain.defined() && plain.storage().is_alias_of(storage);
  }

  Watch watch;

private:
  at::Tensor plain;
  std::optional<torch::autograd::SavedVariable> packed;
};

/// What one program's forward has left.
class SavedState {
public:
  using Pinned = std::map<uint32_t, Memory>;

  /// What one backward may start from.
  struct Taken {
    /// False if the blocks were evicted, or have changed.
    bool canResume = false;
    bool canRerun = false;
    std::map<uint32_t, at::Tensor> blocks;
    Pinned pinned;
    std::vector<at::Tensor> rerunInputs;
    /// Those of `blocks` and `rerunInputs` that have changed.
    std::map<uint32_t, Watch> changedBlocks;
    std::optional<Watch> changedInput;
  };

  /// Must come before any other tensor is saved. A checkpoint drops the state and makes it again,
  /// which holds only if the same program does that.
  void leaveToCheckpoint(size_t ofProgram);

  /// Unpacks everything, since a hook may free its copy only then. Releases the state too, unless
  /// the graph is retained. Even then, `spends` drops the blocks if a rerun can stand in for them.
  Taken take(bool spends);
  void release();

  std::map<uint32_t, SavedTensor> blocks;
  std::vector<SavedTensor> rerunInputs;
  Fingerprints ofRerunInputs;
  /// By block. No hook sees these, since it would read them while copies are still queued.
  Pinned pinned;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> outputs;

  void addGate(const torch::autograd::Node *gate);
  void removeGate(const torch::autograd::Node *gate);
  /// Whether `holds` for the autograd node of any of the call's outputs.
  bool hasGate(const std::function<bool(const torch::autograd::Node *)> &holds);

private:
  bool canRerun() const;
  void evict();

  /// Hooks run any Python code under `mutex`, so `gates` and `released` do without it.
  std::mutex mutex, gatesMutex;
  std::set<const torch::autograd::Node *> gates;
  std::atomic<bool> released = false;
  bool evicted = false;

  /// Under a checkpoint: an empty tensor that owns the pinned blocks, and names the program.
  std::optional<SavedTensor> receipt;
  size_t signature = 0;

  friend struct Pause;
};

/// Lets the caller follow a call's state, and take its memory back, without keeping it alive.
struct Pause {
  /// Whether backward may still run.
  bool isHeld() const;
  /// Whether the backward that this thread is in will reach the call.
  bool isAwaited() const;
  /// The positions of the outputs whose memory someone else holds.
  std::vector<uint32_t> listKeptOutputs() const;
  /// Drops the blocks, so that backward reruns the call. The inputs `changeable` are copied, since
  /// the caller may still change them. Fails, and drops nothing, if an input has changed already.
  bool evict(const std::vector<uint32_t> &changeable) const;
  /// An input as it was kept for a rerun. It is undefined if it was not, or has changed.
  at::Tensor findInput(size_t index) const;

  std::weak_ptr<SavedState> state;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_SAVEDSTATE_H
