//===- PausedCall.cpp - From a call's forward to its gradients ------------===//

#include "PausedCall.h"
#include "Batches.h"

#include <span>

using namespace lowtide;
using namespace lowtide::runtime;

Run::Run(std::shared_ptr<const LoadedProgram> program, CallOptions options, Frame paused)
    : program(std::move(program)), options(std::move(options)), frame(std::move(paused)) {
  const std::vector<Block> &blocks = frame->getProgram().blocks;
  for (uint32_t block = 0; block < blocks.size(); ++block)
    if (frame->getBlock(block).owner && blocks[block].kind != Block::Kind::Host)
      watches.emplace(block, getOwner(frame->getBlock(block)));
}

void Run::giveTangents(TensorMap tangents) {
  if (!frame)
    return;
  const Program &own = program->getProgram();
  const Binding &binding = frame->getBinding();
  for (const Parameter &parameter : own.tangents) {
    at::Tensor given = std::move(tangents[parameter.index]);
    frame->getBlock(getBlockOf(own, parameter.tensor)) =
        hold(given.defined()
                 ? program->accept(std::move(given), parameter.tensor, binding, options.device,
                                   "a tangent")
                 : allocateLike(own.tensors[parameter.tensor], binding, options.device).zero_());
  }
}

void Run::runStages(size_t end) {
  for (; frame && stage < end; ++stage) {
    for (const auto &[block, watch] : watches)
      if (frame->getBlock(block).owner)
        watch.check();
    gradients.merge(resume(*program, *frame, options));
  }
}

std::vector<at::Tensor> Run::takeGradients(const std::vector<uint32_t> &inputs) {
  if (frame) {
    const std::vector<std::vector<uint32_t>> &stages = program->stages;
    size_t end = stage;
    for (uint32_t input : inputs)
      if (auto found = program->stageOfGradient.find(input);
          found != program->stageOfGradient.end())
        end = std::max(end, found->second + 1);
    // Nobody will ask for a last stage that has only effects.
    auto rest = std::span(stages).subspan(end);
    runStages(std::ranges::all_of(rest, &std::vector<uint32_t>::empty) ? stages.size() : end);
  }
  std::vector<at::Tensor> taken;
  taken.reserve(inputs.size());
  for (uint32_t input : inputs)
    taken.push_back(std::move(gradients[input]));
  return taken;
}

TensorMap Run::finish() {
  if (frame)
    runStages(program->stages.size());
  return std::move(gradients);
}

PausedCall::PausedCall(std::shared_ptr<const LoadedProgram> loaded, Frame frame,
                       CallOptions options, Differentiation given,
                       const std::vector<at::Tensor> &outputs)
    : program(std::move(loaded)), paused(std::move(frame)), options(std::move(options)),
      differentiation(std::move(given)),
      unsaved(std::move(differentiation.unsaved), paused, outputs, differentiation.rerunInputs,
              this->options.device) {
  const std::vector<Block> &blocks = program->getProgram().blocks;
  for (uint32_t block = 0; block < blocks.size(); ++block)
    if (paused.getBlock(block).owner && blocks[block].kind == Block::Kind::Host)
      saved->pinned[block] = std::exchange(paused.getBlock(block), {});
  if (differentiation.isCheckpointed)
    saved->leaveToCheckpoint(program->signature);
  for (uint32_t block = 0; block < blocks.size(); ++block)
    if (Memory memory = std::exchange(paused.getBlock(block), {}); memory.owner)
      saved->blocks.try_emplace(block, getOwner(memory), /*showsToHooks=*/true);
  for (at::Tensor &input : std::exchange(differentiation.rerunInputs, {})) {
    bool isWeight = differentiation.weights.contains(saved->rerunInputs.size());
    saved->rerunInputs.emplace_back(std::move(input), /*showsToHooks=*/!isWeight);
  }
  saved->ofRerunInputs = unsaved.getOfOtherInputs();
  for (const at::Tensor &output : outputs)
    saved->outputs.push_back(output.storage().getWeakStorageImpl());
  if (differentiation.pause)
    differentiation.pause->state = saved;
}

SavedState::Taken PausedCall::take() const {
  if (differentiation.prepare)
    differentiation.prepare();
  return saved->take(differentiation.spendsState);
}

static std::vector<uint32_t> listOutputs(const TensorMap &tangents) {
  std::vector<uint32_t> outputs;
  for (const auto &entry : tangents)
    outputs.push_back(entry.first);
  return outputs;
}

std::shared_ptr<Run> PausedCall::start(SavedState::Taken taken, TensorMap tangents,
                                       bool isWhole) const {
  if (isWhole && differentiation.observe)
    differentiation.observe(listOutputs(tangents));
  if (!hasBatch(tangents))
    return startPlain(std::move(taken), std::move(tangents));
  return std::make_shared<Run>(mapOverBatch(
      tangents, [&](TensorMap slice) { return startPlain(taken, std::move(slice))->finish(); }));
}

std::shared_ptr<Run> PausedCall::replay(const TensorMap &tangents, const std::set<uint32_t> &inputs,
                                        Differentiation::Connect connect) const {
  TORCH_CHECK(differentiation.replay, "this call of a program does not support create_graph=True");
  return std::make_shared<Run>(differentiation.replay(tangents, inputs, std::move(connect)));
}

std::shared_ptr<Run> PausedCall::startPlain(SavedState::Taken taken, TensorMap tangents) const {
  std::vector<uint32_t> present = listOutputs(tangents), planned;
  for (const Parameter &tangent : program->getProgram().tangents)
    planned.push_back(tangent.index);
  std::ranges::sort(planned);
  for (const auto &[block, watch] : taken.changedBlocks)
    if (program->getProgram().blocks[block].kind == Block::Kind::Input || !taken.canRerun)
      watch.check();

  // Zeros in the place of a tangent are a last resort, since zero times infinity is NaN.
  bool takesZeros =
      present != planned && !taken.canRerun && std::ranges::includes(planned, present);
  std::shared_ptr<Run> run;
  if (taken.canResume && (present == planned || takesZeros)) {
    run = restore(std::move(taken));
  } else {
    if (taken.changedInput)
      taken.changedInput->check();
    TORCH_CHECK(taken.canRerun, "an output was differentiated that the program does not cover");
    unsaved.check(taken.rerunInputs);
    std::vector<at::Tensor> inputs = std::move(taken.rerunInputs);
    taken = {};
    run = differentiation.rerun(inputs, present);
  }
  run->giveTangents(std::move(tangents));
  // Nobody would ask for the other outputs' stages, and other ranks may wait for those.
  return takesZeros ? std::make_shared<Run>(run->finish()) : run;
}

/// If the block is taken as it is, whoever refers to it weakly must see that it changes.
static at::Tensor claimAndMark(at::Tensor tensor) {
  c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
  const c10::StorageImpl *before = tensor.storage().unsafeGetStorageImpl();
  tensor = claim(std::move(tensor));
  if (counter.enabled() && tensor.storage().unsafeGetStorageImpl() == before)
    counter.bump();
  return tensor;
}

/// Backward overwrites saved blocks. If the graph is retained, or the caller
/// still holds an output, someone else has the block and backward gets a copy.
std::shared_ptr<Run> PausedCall::restore(SavedState::Taken taken) const {
  taken.rerunInputs.clear();
  Frame frame(paused);
  for (auto &[block, memory] : taken.pinned) {
    if (program->overwritten[block] && memory.owner.use_count() > 1)
      frame.markShared(block);
    frame.getBlock(block) = std::move(memory);
  }
  for (auto &[block, unpacked] : taken.blocks) {
    at::Tensor tensor = std::move(unpacked);
    if (program->overwritten[block])
      tensor = claimAndMark(std::move(tensor));
    // A hook may have unpacked the same values in another layout.
    if (int32_t whole = program->wholeTensors[block]; whole >= 0)
      tensor = program->accept(std::move(tensor), whole, frame.getBinding(), options.device,
                               "a saved tensor");
    else if (tensor.device() != options.device || !tensor.is_contiguous())
      throw Error("a saved-tensor hook returned a tensor on another device or with gaps");
    frame.getBlock(block) = hold(std::move(tensor));
  }
  unsaved.check(frame);
  return std::make_shared<Run>(program, options, std::move(frame));
}
