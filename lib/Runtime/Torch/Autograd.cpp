//===- Autograd.cpp - A program as nodes of PyTorch's autograd graph ------===//
//
// Backward is a chain of nodes, one for each stage:
//
//   outputs -> stage 0 --token--> stage 1 --token--> stage 2
//                 |                  |                  |
//             gradients          gradients          gradients
//
// So hooks fire and gradients accumulate as backward goes, as they do in eager.
// The first node owns what forward saved. The token, an empty tensor, points to
// the backward in progress, which dies with the engine's task even if that fails.
// The token is on the step's device, because that is how the engine picks the
// thread and the CUDA stream of a node.
//
//===----------------------------------------------------------------------===//

#include "Autograd.h"
#include "Batches.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

using namespace lowtide;
using namespace lowtide::runtime;
namespace autograd = torch::autograd;
using TensorMap = std::map<uint32_t, at::Tensor>;

namespace {

/// PyTorch has held its nodes by two kinds of pointer over the years.
using NodePointer = decltype(autograd::Edge::function);

template <typename Node, typename Pointer = NodePointer, typename... Args>
Pointer makeNode(Args &&...args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>)
    return std::make_shared<Node>(std::forward<Args>(args)...);
  else
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
}

/// Notices changes to a block. Unlike autograd's own check, it also works under
/// saved-tensor hooks, and after backward has started.
struct Watch {
  Watch(uint32_t block, const at::Tensor &tensor)
      : block(block), counter(tensor.unsafeGetTensorImpl()->version_counter()),
        version(counter.enabled() ? counter.current_version() : 0) {}

  bool hasChanged() const { return counter.enabled() && counter.current_version() != version; }

  uint32_t block;
  c10::VariableVersion counter;
  uint32_t version;
};

[[noreturn]] void throwModified(const Watch &watch) {
  TORCH_CHECK(false,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: a tensor of a graph compiled by Lowtide is at version ",
              watch.counter.current_version(), "; expected version ", watch.version, " instead.");
}

/// One backward in progress.
struct Run {
  std::shared_ptr<const LoadedProgram> program;
  CallOptions options;
  std::optional<Frame> frame; ///< This is empty if `gradients` is already complete.
  std::vector<Watch> watches;
  TensorMap gradients;
};

/// The token does not own the run: after an error, the engine keeps its queued
/// tasks, and so the token, until the next backward.
at::Tensor makeToken(Run *run, at::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0,
                       c10::DataPtr(nullptr, run, [](void *) {}, device));
  return at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::computeDispatchKey(std::nullopt, at::kStrided, device),
      caffe2::TypeMeta::Make<float>());
}

void giveTangents(const LoadedProgram &loaded, Frame &frame, TensorMap tangents,
                  at::Device device) {
  const Program &program = frame.getProgram();
  for (const Parameter &parameter : program.tangents) {
    const Tensor &expected = program.tensors[parameter.tensor];
    at::Tensor given = std::move(tangents[parameter.index]);
    frame.getBlock(getBlockOf(program, parameter.tensor)) =
        hold(given.defined() ? loaded.accept(std::move(given), parameter.tensor, frame.getBinding(),
                                             device, "a tangent")
                             : allocateLike(expected, frame.getBinding(), device).zero_());
  }
}

TensorMap runAllStages(const LoadedProgram &program, Frame &frame, const CallOptions &options) {
  TensorMap gradients;
  for (size_t stage = 0; stage < program.stages.size(); ++stage)
    gradients.merge(resume(program, frame, options));
  return gradients;
}

/// The autograd node of one stage of backward.
class Stage : public autograd::Node {
public:
  /// The node's edges are to `inputs`, and then to the next stage if there is one.
  Stage(std::vector<uint32_t> inputs, autograd::edge_list edges)
      : Node(std::move(edges)), inputs(std::move(inputs)) {}

  std::string name() const override { return "LowtideBackward"; }

protected:
  autograd::variable_list apply(autograd::variable_list &&given) override {
    if (!given[0].defined())
      return autograd::variable_list(num_outputs());
    return advance(std::move(given[0]));
  }

  autograd::variable_list advance(at::Tensor token) {
    Run &run = *static_cast<Run *>(token.storage().data_ptr().get_context());
    if (run.frame) {
      for (const Watch &watch : run.watches)
        if (run.frame->getBlock(watch.block).owner && watch.hasChanged())
          throwModified(watch);
      run.gradients = resume(*run.program, *run.frame, run.options);
    }
    autograd::variable_list results;
    for (uint32_t input : inputs)
      results.push_back(std::move(run.gradients[input]));
    if (results.size() < num_outputs())
      results.push_back(std::move(token));
    return results;
  }

private:
  std::vector<uint32_t> inputs;
};

/// The node that receives the tangents. It owns the paused call, and resumes or reruns it.
class FirstStage final : public Stage {
public:
  FirstStage(std::vector<uint32_t> inputs, autograd::edge_list edges,
             std::shared_ptr<const LoadedProgram> loaded, Frame frame, CallOptions options,
             Differentiation differentiation, const std::vector<at::Tensor> &outputs)
      : Stage(std::move(inputs), std::move(edges)), program(std::move(loaded)),
        paused(std::move(frame)), options(std::move(options)),
        differentiation(std::move(differentiation)),
        unsaved(std::move(this->differentiation.unsaved), paused, outputs,
                this->differentiation.rerunInputs, this->options.device) {
    for (uint32_t block = 0; block < program->getProgram().blocks.size(); ++block) {
      Memory memory = std::exchange(paused.getBlock(block), {});
      if (memory.owner && isOnHost(block)) {
        saved->pinned[block] = std::move(memory);
      } else if (memory.owner) {
        watches.emplace_back(block, getOwner(memory));
        saved->blocks.emplace_back(getOwner(memory), /*is_output=*/false);
      }
    }
    for (const at::Tensor &input : std::exchange(this->differentiation.rerunInputs, {}))
      saved->rerunInputs.emplace_back(input, /*is_output=*/false);
    saved->node = this;
    if (this->differentiation.pause)
      this->differentiation.pause->state = saved;
  }

  void release_variables() override { saved->release(); }

private:
  bool isInput(uint32_t block) const {
    return program->getProgram().blocks[block].kind == Block::Kind::Input;
  }

  bool isOnHost(uint32_t block) const {
    return program->getProgram().blocks[block].kind == Block::Kind::Host;
  }

  /// Whether the saved state can serve these tangents.
  bool canResume(const TensorMap &tangents) const {
    std::vector<uint32_t> present, expected;
    for (const auto &entry : tangents)
      present.push_back(entry.first);
    for (const Parameter &tangent : program->getProgram().tangents)
      expected.push_back(tangent.index);
    std::ranges::sort(expected);
    if (present != expected && differentiation.observe)
      differentiation.observe(present);
    bool intact = true;
    for (const Watch &watch : watches) {
      if (watch.hasChanged() && (isInput(watch.block) || !differentiation.rerun))
        throwModified(watch);
      intact &= !watch.hasChanged();
    }
    bool covered = std::ranges::includes(expected, present);
    TORCH_CHECK(covered || differentiation.rerun,
                "an output was differentiated that the program does not cover");
    return intact && covered;
  }

  /// Backward overwrites saved blocks. If the graph is retained, or the caller
  /// still holds an output, someone else has the block and backward gets a copy.
  Frame &restore(Run &run, SavedState::Taken taken) const {
    Frame &frame = run.frame.emplace(paused);
    for (auto &[block, memory] : taken.pinned) {
      if (program->overwritten[block] && memory.owner.use_count() > 1)
        frame.markShared(block);
      frame.getBlock(block) = std::move(memory);
    }
    for (size_t index = 0; index < taken.tensors.size(); ++index) {
      uint32_t block = watches[index].block;
      at::Tensor tensor = std::move(taken.tensors[index]);
      if (program->overwritten[block])
        tensor = claim(std::move(tensor));
      // A hook may have unpacked the same values in another layout.
      if (int32_t whole = program->wholeTensors[block]; whole >= 0)
        tensor = program->accept(std::move(tensor), whole, frame.getBinding(), options.device,
                                 "a saved tensor");
      else if (tensor.device() != options.device || !tensor.is_contiguous())
        throw Error("a saved-tensor hook returned a tensor on another device or with gaps");
      run.watches.emplace_back(block, tensor);
      frame.getBlock(block) = hold(std::move(tensor));
    }
    unsaved.check(frame);
    return frame;
  }

  /// All of backward at once. It leaves `taken` as it is, so it can run again.
  TensorMap differentiate(const SavedState::Taken &taken, TensorMap tangents) const {
    if (!taken.resumes) {
      unsaved.check(taken.tensors);
      return differentiation.rerun(taken.tensors, tangents);
    }
    Run run{.program = program, .options = options};
    Frame &frame = restore(run, taken);
    giveTangents(*program, frame, std::move(tangents), options.device);
    return runAllStages(*program, frame, options);
  }

  autograd::variable_list apply(autograd::variable_list &&given) override {
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "Lowtide does not support create_graph=True (double backward). Run the part of the "
                "model that is differentiated twice outside torch.compile.");
    TensorMap tangents;
    for (size_t index = 0; index < given.size(); ++index)
      if (given[index].defined())
        tangents[differentiation.outputs[index]] = std::move(given[index]);
    if (tangents.empty())
      return autograd::variable_list(num_outputs());

    if (differentiation.prepare)
      differentiation.prepare();
    SavedState::Taken taken = saved->take(canResume(tangents));

    auto run = std::make_shared<Run>(Run{.program = program, .options = options});
    // So the run lasts as long as this backward, whether that ends or fails.
    autograd::Engine::get_default_engine().queue_callback([run] {});
    if (taken.resumes && !hasBatch(tangents)) {
      Frame &frame = restore(*run, std::move(taken));
      giveTangents(*program, frame, std::move(tangents), options.device);
    } else {
      run->gradients = mapOverBatch(
          tangents, [&](TensorMap slice) { return differentiate(taken, std::move(slice)); });
    }
    return advance(makeToken(run.get(), options.device));
  }

  std::shared_ptr<const LoadedProgram> program;
  Frame paused; // Holds no memory: `saved` does, where hooks can see it.
  CallOptions options;
  Differentiation differentiation;
  UnsavedValues unsaved;
  std::vector<Watch> watches; // One for each saved block.
  std::shared_ptr<SavedState> saved = std::make_shared<SavedState>();
};

/// Builds the chain from its end. Inputs that the program gives no gradient
/// hang on the last stage, for the sake of a rerun.
NodePointer connect(const std::shared_ptr<const LoadedProgram> &program, Frame frame,
                    std::map<uint32_t, autograd::Edge> edges, const CallOptions &options,
                    Differentiation differentiation, const std::vector<at::Tensor> &outputs) {
  std::vector<std::vector<uint32_t>> stages = program->stages;
  stages.resize(std::max<size_t>(stages.size(), 1));
  std::vector<autograd::edge_list> lists(stages.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (uint32_t input : stages[stage]) {
      lists[stage].push_back(std::move(edges[input]));
      edges.erase(input);
    }
  }
  for (auto &[input, edge] : edges) {
    stages.back().push_back(input);
    lists.back().push_back(std::move(edge));
  }
  for (size_t stage = stages.size() - 1; stage > 0; --stage) {
    NodePointer node = makeNode<Stage>(std::move(stages[stage]), std::move(lists[stage]));
    node->add_input_metadata(makeToken(nullptr, options.device));
    lists[stage - 1].emplace_back(std::move(node), 0);
  }
  return makeNode<FirstStage>(std::move(stages[0]), std::move(lists[0]), program, std::move(frame),
                              options, std::move(differentiation), outputs);
}

} // namespace

std::vector<at::Tensor> runtime::runForward(const std::shared_ptr<const LoadedProgram> &program,
                                            std::vector<at::Tensor> inputs,
                                            const CallOptions &options,
                                            Differentiation differentiation) {
  std::map<uint32_t, autograd::Edge> edges;
  for (uint32_t input : differentiation.inputs)
    edges[input] = autograd::impl::gradient_edge(inputs.at(input));
  // An alias keeps the old values if the caller assigns to `.data`, as an averaged teacher's does.
  for (uint32_t input : differentiation.unsaved.inputs)
    for (std::vector<at::Tensor> *list : {&inputs, &differentiation.rerunInputs})
      if (input < list->size() && !edges.contains(input))
        (*list)[input] = (*list)[input].tensor_data();
  auto [frame, delivered] = runFirstStage(*program, std::move(inputs), options);
  std::vector<at::Tensor> outputs;
  for (auto &entry : delivered)
    outputs.push_back(std::move(entry.second));
  if (std::vector<uint32_t> differentiable = differentiation.outputs; !differentiable.empty()) {
    NodePointer node = connect(program, std::move(frame), std::move(edges), options,
                               std::move(differentiation), outputs);
    for (uint32_t output : differentiable)
      autograd::set_history(outputs.at(output), node);
  }
  return outputs;
}

TensorMap runtime::runWhole(const LoadedProgram &program, std::vector<at::Tensor> inputs,
                            const CallOptions &options, TensorMap tangents) {
  Frame frame = runFirstStage(program, std::move(inputs), options).first;
  giveTangents(program, frame, std::move(tangents), options.device);
  return runAllStages(program, frame, options);
}
