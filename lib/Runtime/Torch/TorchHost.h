//===- TorchHost.h - Run a program on PyTorch's allocator and threads -----===//

#ifndef LOWTIDE_RUNTIME_TORCH_TORCHHOST_H
#define LOWTIDE_RUNTIME_TORCH_TORCHHOST_H

#include "Meter.h"
#include "Tensors.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace lowtide::runtime {

/// A program with its library calls resolved. Any number of threads may run it.
struct LoadedProgram {
  LoadedProgram(std::string_view bytes, const std::string &emulator);
  explicit LoadedProgram(std::shared_ptr<const Executable> loaded);

  const Program &getProgram() const { return executable->getProgram(); }
  std::shared_ptr<const Binding> bind(const std::vector<int64_t> &symbols) const;
  /// Makes `given`, which is tensor `index` and all of its block, fit for the program's use.
  at::Tensor accept(at::Tensor given, uint32_t index, const Binding &binding, at::Device device,
                    std::string_view what) const;

  std::shared_ptr<const Executable> executable;
  std::vector<c10::OperatorHandle> operators;               ///< Each call has one.
  std::vector<std::unique_ptr<const LoadedProgram>> bodies; ///< Each loop has one.
  /// For each stage of backward, the inputs whose gradients it finishes.
  std::vector<std::vector<uint32_t>> stages;
  std::map<uint32_t, size_t> stageOfGradient; ///< By input.
  size_t signature = 0;                       ///< A hash of the program file.
  /// By block: whether forward returns it, and whether backward writes to it.
  std::vector<bool> returned, overwritten;
  /// By block: the tensor that brings it, or -1 if it is bytes.
  std::vector<int32_t> wholeTensors;
  /// By block: whether a kernel touches it, and whether it only passes whole from one library
  /// call to others. Fake tensors are least faithful for those, such as attention's random state.
  std::vector<bool> launched, opaque;
  /// The blocks on the host that are handed over, and so need a tensor for their owner.
  std::set<uint32_t> pinnedGradients;
  /// By the buffer that receives it: the input that a fetch copies.
  std::map<uint32_t, uint32_t> fetchedInputs;

private:
  mutable std::shared_ptr<const Binding> latest;
  mutable std::mutex mutex;
};

/// What the calls of a program have found out about a device with too little memory.
struct Shortage {
  std::atomic<int64_t> bytes = 0;       ///< The most that one call had to keep on the host.
  std::atomic<bool> hasFailed = false;  ///< Whether even that was not enough.
  std::atomic<bool> canRestart = false; ///< Whether the failed call had changed only its inputs.
};

class FetchedValues;

/// All that one call of a program needs besides its inputs.
struct CallOptions {
  std::vector<int64_t> symbols;
  at::Device device = at::kCPU;
  std::optional<at::Tensor> seed; ///< One int64 on `device`.
  bool checking = false;
  Recorder recorder;
  std::shared_ptr<Shortage> shortage; ///< Without one, running out of memory ends the call.
  std::shared_ptr<Limit> limit;
  std::shared_ptr<FetchedValues> fetched;
  /// In the body of a loop: makes room in the frame around it, and what that frame holds.
  std::function<bool()> spillOutside;
  int64_t heldOutside = 0;
};

/// Runs `frame` to its next pause on the current CUDA stream, and returns what it delivers by
/// position.
std::map<uint32_t, at::Tensor> resume(const LoadedProgram &program, Frame &frame,
                                      const CallOptions &options);

/// Runs forward. Returns the paused frame and the outputs.
std::pair<Frame, std::map<uint32_t, at::Tensor>> runFirstStage(const LoadedProgram &loaded,
                                                               std::vector<at::Tensor> inputs,
                                                               const CallOptions &options);

/// Runs loop `index` of the program, on the tensors of `frame`.
void runLoop(const LoadedProgram &program, Frame &frame, uint32_t index,
             const CallOptions &options);

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_TORCH_TORCHHOST_H
