//===- Unsaved.cpp - What a plan reads in backward, and eager does not ----===//

#include "Unsaved.h"
#include "Tensors.h"

#include <ATen/SavedTensorHooks.h>

using namespace lowtide::runtime;

// An assertion on a device has room for 255 characters.
static constexpr std::string_view kAnyInput = "A weight or another input";
static constexpr std::string_view kInputAdvice =
    " changed between forward and backward, and Lowtide's plan computes from it again. Change it "
    "after backward, or make it a buffer.";

static Fingerprints::Tensors getOwners(Frame &frame, const std::vector<uint32_t> &blocks) {
  Fingerprints::Tensors owners;
  for (uint32_t block : blocks)
    owners[block] = getOwner(frame.getBlock(block));
  return owners;
}

UnsavedValues::UnsavedValues(Unsaved given, Frame &frame, const std::vector<at::Tensor> &outputs,
                             const std::vector<at::Tensor> &rerunInputs, at::Device device)
    : unsaved(std::move(given)), isPacked(at::SavedTensorDefaultHooks::get_hooks().has_value()) {
  std::ranges::sort(unsaved.inputs);
  const Program &program = frame.getProgram();
  auto summedOn = program.architecture != 0 ? std::optional(device) : std::nullopt;

  Fingerprints::Tensors saved = findInputs(frame), others = findInputs(rerunInputs);
  // A block that is not the caller's tensor is a copy in another layout, which cannot change.
  std::erase_if(saved, [&](const auto &entry) {
    auto other = others.find(entry.first);
    return other != others.end() && !other->second.is_alias_of(entry.second);
  });
  std::erase_if(others, [&](const auto &entry) { return saved.contains(entry.first); });
  ofSavedInputs = Fingerprints(saved, summedOn);
  ofOtherInputs = Fingerprints(others, summedOn);

  for (uint32_t block = 0; block < program.blocks.size(); ++block) {
    const Memory &memory = frame.getBlock(block);
    auto isInBlock = [&](uint32_t index) {
      return outputs.at(index).is_alias_of(getOwner(memory));
    };
    Block::Kind kind = program.blocks[block].kind;
    if (memory.owner && kind != Block::Kind::Input && kind != Block::Kind::Host &&
        std::ranges::any_of(unsaved.outputs, isInBlock))
      outputBlocks.push_back(block);
  }
  ofOutputs = Fingerprints(getOwners(frame, outputBlocks), summedOn);
}

Fingerprints::Tensors UnsavedValues::findInputs(Frame &frame) const {
  Fingerprints::Tensors found;
  for (const Parameter &input : frame.getProgram().inputs) {
    const Memory &memory = frame.getBlock(getBlockOf(frame.getProgram(), input.tensor));
    if (memory.owner && std::ranges::binary_search(unsaved.inputs, input.index))
      found[input.index] = getOwner(memory);
  }
  return found;
}

Fingerprints::Tensors UnsavedValues::findInputs(const std::vector<at::Tensor> &rerunInputs) const {
  Fingerprints::Tensors found;
  for (uint32_t input : unsaved.inputs)
    if (input < rerunInputs.size())
      found[input] = rerunInputs[input];
  return found;
}

void UnsavedValues::checkInputs(const Fingerprints &before,
                                const Fingerprints::Tensors &inputs) const {
  if (!isPacked || before.areInPlace(inputs))
    before.check(inputs, unsaved.describe, kAnyInput, kInputAdvice);
}

void UnsavedValues::check(Frame &frame) const {
  checkInputs(ofSavedInputs, findInputs(frame));
  Fingerprints::Tensors outputs = getOwners(frame, outputBlocks);
  if (!isPacked || ofOutputs.areInPlace(outputs))
    ofOutputs.check(
        outputs, [](uint32_t) { return std::string("An output"); }, "An output",
        " changed between forward and backward, and Lowtide's plan had saved it. Change it through "
        ".detach() rather than .data or NumPy, or change a copy.");
}

void UnsavedValues::check(const std::vector<at::Tensor> &rerunInputs) const {
  Fingerprints::Tensors inputs = findInputs(rerunInputs);
  checkInputs(ofSavedInputs, inputs);
  checkInputs(ofOtherInputs, inputs);
}

void FetchedValues::see(uint32_t input, const at::Tensor &copy) {
  if (!inputs.contains(input))
    return;
  std::scoped_lock lock(mutex);
  if (auto earlier = firstCopies.find(input); earlier != firstCopies.end())
    earlier->second.check({{input, copy}}, nullptr, kAnyInput, kInputAdvice);
  else
    firstCopies[input] = Fingerprints({{input, copy}}, copy.device());
}
