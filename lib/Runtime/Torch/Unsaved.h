//===- Unsaved.h - What a plan reads in backward, and eager does not ------===//
//
// A plan may recompute from a weight, or keep an output, that eager would not
// have saved. The caller is then within their rights to change it before
// backward. Version counters show most changes, and this finds the others.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_UNSAVED_H
#define LOWTIDE_RUNTIME_TORCH_UNSAVED_H

#include "Fingerprints.h"
#include "TorchHost.h"

namespace lowtide::runtime {

/// The inputs and outputs of a call that eager would not save.
struct Unsaved {
  std::vector<uint32_t> inputs, outputs;
  /// Names an input in the user's terms.
  std::function<std::string(uint32_t)> describe;
};

/// The values that `Unsaved` tensors had when forward ended.
class UnsavedValues {
public:
  /// `frame` is paused after forward, which gave `outputs`.
  UnsavedValues(Unsaved unsaved, Frame &frame, const std::vector<at::Tensor> &outputs,
                const std::vector<at::Tensor> &rerunInputs, at::Device device);

  /// Fails if backward would read a changed value from `frame`.
  void check(Frame &frame) const;
  /// Fails if a rerun would.
  void check(const std::vector<at::Tensor> &rerunInputs) const;
  /// Those of the inputs that only a rerun would read.
  const Fingerprints &getOfOtherInputs() const { return ofOtherInputs; }

private:
  Fingerprints::Tensors findInputs(Frame &frame) const;
  Fingerprints::Tensors findInputs(const std::vector<at::Tensor> &rerunInputs) const;
  void checkInputs(const Fingerprints &before, const Fingerprints::Tensors &inputs) const;

  Unsaved unsaved;
  /// A saved-tensor hook that made copies has kept the old values, and is free to round them.
  bool isPacked;
  std::vector<uint32_t> outputBlocks;
  Fingerprints ofSavedInputs, ofOtherInputs, ofOutputs;
};

/// The same for a call's inputs in pinned memory. Reading those in place would cross the link, so
/// each copy that a plan fetches is compared with the first one.
class FetchedValues {
public:
  explicit FetchedValues(std::set<uint32_t> inputs) : inputs(std::move(inputs)) {}

  /// Fails if `input` is one of `inputs`, and an earlier copy of it had other bytes.
  void see(uint32_t input, const at::Tensor &copy);

private:
  std::set<uint32_t> inputs;
  std::mutex mutex;
  std::map<uint32_t, Fingerprints> firstCopies;
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_UNSAVED_H
