//===- PausedCall.h - From a call's forward to its gradients --------------===//

#ifndef LOWTIDE_RUNTIME_TORCH_PAUSEDCALL_H
#define LOWTIDE_RUNTIME_TORCH_PAUSEDCALL_H

#include "SavedState.h"
#include "TorchHost.h"
#include "Unsaved.h"

namespace lowtide::runtime {

using TensorMap = std::map<uint32_t, at::Tensor>;

/// A program's backward, which runs only as far as the gradients that are asked for.
class Run {
public:
  /// `frame` is paused after forward.
  Run(std::shared_ptr<const LoadedProgram> program, CallOptions options, Frame frame);
  /// A backward that has ended.
  explicit Run(TensorMap gradients) : gradients(std::move(gradients)) {}

  /// The program gets zeros for any that it takes and is not given.
  void giveTangents(TensorMap tangents);
  /// An input that has no gradient gets an undefined one.
  std::vector<at::Tensor> takeGradients(const std::vector<uint32_t> &inputs);
  TensorMap finish();

private:
  void runStages(size_t end);

  std::shared_ptr<const LoadedProgram> program;
  CallOptions options;
  std::optional<Frame> frame;
  std::map<uint32_t, Watch> watches; // By block.
  size_t stage = 0;
  TensorMap gradients;
};

/// How the outputs of one call are differentiated.
struct Differentiation {
  /// The outputs that require a gradient. They may be more than the program was specialized for.
  std::vector<uint32_t> outputs;
  /// The inputs that can receive a gradient, by the outputs that it can come from.
  std::vector<std::pair<std::vector<uint32_t>, std::vector<uint32_t>>> reached;

  /// Backward fails if it would read one of these that has changed.
  Unsaved unsaved;

  /// Told which outputs received tangents.
  std::function<void(const std::vector<uint32_t> &)> observe;
  /// Called as backward reaches the call, and before it takes any memory.
  std::function<void()> prepare;
  /// If given, it is pointed at the call's saved state.
  std::shared_ptr<Pause> pause;

  /// Runs forward again on `rerunInputs`, in a program for the outputs that it is given. It is used
  /// if those are others than planned, if an output that backward reads has changed, or after an
  /// eviction.
  std::function<std::shared_ptr<Run>(const std::vector<at::Tensor> &,
                                     const std::vector<uint32_t> &)>
      rerun;
  std::vector<at::Tensor> rerunInputs;
  /// Those of `rerunInputs` that outlast the step anyway, and are no business of a hook's.
  std::set<uint32_t> weights;

  /// Gives a tensor that has an input's values that input's history too, if it gets a gradient.
  using Connect = std::function<at::Tensor(uint32_t input, const at::Tensor &values)>;
  /// Serves `create_graph=True`: it returns the gradients of `inputs`, with their history.
  std::function<TensorMap(const TensorMap &tangents, const std::set<uint32_t> &inputs, Connect)>
      replay;

  /// Whether a checkpoint is around the call.
  bool isCheckpointed = false;
  /// Whether a backward that retains the graph should use the state up, and leave the next to
  /// rerun.
  bool spendsState = false;
};

/// A call whose forward has ended. Any number of backwards may start from it.
class PausedCall {
public:
  PausedCall(std::shared_ptr<const LoadedProgram> loaded, Frame frame, CallOptions options,
             Differentiation given, const std::vector<at::Tensor> &outputs);

  /// Once for each backward.
  SavedState::Taken take() const;
  /// Resumes the call, or reruns it. `isWhole` says that no further tangent will come.
  std::shared_ptr<Run> start(SavedState::Taken taken, TensorMap tangents, bool isWhole) const;

  /// A backward that can itself be differentiated. It leaves the saved state as it is.
  std::shared_ptr<Run> replay(const TensorMap &tangents, const std::set<uint32_t> &inputs,
                              Differentiation::Connect connect) const;

  SavedState &getSaved() const { return *saved; }

private:
  std::shared_ptr<Run> startPlain(SavedState::Taken taken, TensorMap tangents) const;
  std::shared_ptr<Run> restore(SavedState::Taken taken) const;

  std::shared_ptr<const LoadedProgram> program;
  Frame paused; // Holds no memory: `saved` does, where hooks can see it.
  CallOptions options;
  Differentiation differentiation;
  UnsavedValues unsaved;
  std::shared_ptr<SavedState> saved = std::make_shared<SavedState>();
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_PAUSEDCALL_H
