//===- SavedState.cpp - What a call holds between forward and backward ----===//

#include "SavedState.h"
#include "Tensors.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

using namespace lowtide::runtime;
namespace autograd = torch::autograd;

Watch::Watch(const at::Tensor &tensor) {
  if (tensor.defined())
    counter = tensor.unsafeGetTensorImpl()->version_counter();
  if (counter.enabled())
    version = counter.current_version();
}

void Watch::check() const {
  TORCH_CHECK(!hasChanged(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: a tensor of a graph compiled by Lowtide is at version ",
              counter.current_version(), "; expected version ", version, " instead.");
}

WeakTensors::WeakTensors(const std::vector<at::Tensor> &tensors) : entries(tensors.size()) {
  for (size_t index = 0; index < tensors.size(); ++index)
    if (const at::Tensor &tensor = tensors[index]; tensor.defined() && tensor.has_storage())
      entries[index] = Entry{.storage = tensor.storage().getWeakStorageImpl(),
                             .bytes = tensor.storage().nbytes(),
                             .options = tensor.options(),
                             .sizes = at::DimVector(tensor.sizes()),
                             .strides = at::DimVector(tensor.strides()),
                             .offset = tensor.storage_offset(),
                             .requiresGrad = tensor.requires_grad(),
                             .isConjugate = tensor.is_conj(),
                             .isNegative = tensor.is_neg(),
                             .watch = Watch(tensor)};
}

const WeakTensors::Entry &WeakTensors::getEntry(size_t index) const {
  const std::optional<Entry> &entry = entries.at(index);
  if (!entry)
    throw Error("an argument that is no tensor was looked for");
  return *entry;
}

at::Tensor WeakTensors::Entry::view(c10::Storage memory) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  tensor._set_conj(isConjugate);
  tensor._set_neg(isNegative);
  return tensor;
}

at::Tensor WeakTensors::find(size_t index) const {
  const Entry &entry = getEntry(index);
  c10::Storage memory(entry.storage.lock());
  if (!memory || memory.nbytes() < entry.bytes || entry.watch.hasChanged())
    return {};
  at::Tensor tensor = entry.view(std::move(memory));
  if (entry.watch.counter.enabled())
    tensor.unsafeGetTensorImpl()->set_version_counter(entry.watch.counter);
  return tensor;
}

at::Tensor WeakTensors::imitate(size_t index) const {
  const Entry &entry = getEntry(index);
  return entry.view(
      at::zeros(static_cast<int64_t>(entry.bytes), entry.options.dtype(at::kByte)).storage());
}

std::optional<size_t> WeakTensors::findSame(const WeakTensors &others, size_t index) const {
  const Entry &wanted = others.getEntry(index);
  for (size_t position = 0; position < entries.size(); ++position)
    if (const std::optional<Entry> &entry = entries[position];
        entry && entry->storage == wanted.storage && entry->watch.version == wanted.watch.version)
      return position;
  return std::nullopt;
}

SavedTensor::SavedTensor(at::Tensor tensor, bool showsToHooks) : watch(tensor) {
  if (showsToHooks && at::SavedTensorDefaultHooks::get_hooks())
    packed.emplace(tensor, /*is_output=*/false);
  else
    plain = std::move(tensor);
}

namespace {

struct Receipt {
  static void destroy(void *receipt) { delete static_cast<Receipt *>(receipt); }

  size_t signature;
  SavedState::Pinned pinned;
};

} // namespace

void SavedState::leaveToCheckpoint(size_t ofProgram) {
  signature = ofProgram;
  c10::DataPtr owner(nullptr, new Receipt{signature, std::exchange(pinned, {})}, Receipt::destroy,
                     at::kCPU);
  receipt.emplace(at::detail::make_tensor<c10::TensorImpl>(
                      c10::Storage(c10::Storage::use_byte_size_t(), 0, std::move(owner)),
                      c10::DispatchKey::CPU, caffe2::TypeMeta::Make<uint8_t>()),
                  /*showsToHooks=*/true);
}

static SavedState::Pinned redeem(const at::Tensor &tensor, size_t signature) {
  auto *receipt = tensor.storage().data_ptr().cast_context<Receipt>(Receipt::destroy);
  TORCH_CHECK(receipt && receipt->signature == signature,
              "a checkpoint ran its function again, and that took another of Lowtide's plans than "
              "the first time. Something that the function reads has changed since forward. Put "
              "the checkpoint inside torch.compile, or leave it out.");
  return std::move(receipt->pinned);
}

bool SavedState::canRerun() const {
  auto hasChanged = [](const SavedTensor &input) { return input.watch.hasChanged(); };
  return !rerunInputs.empty() && std::ranges::none_of(rerunInputs, hasChanged);
}

SavedState::Taken SavedState::take(bool spends) {
  std::unique_lock lock(mutex);
  TORCH_CHECK(!released, autograd::ERR_BACKWARD_TWICE);
  Taken taken{.canRerun = canRerun()};
  taken.pinned = receipt ? redeem(receipt->unpack(), signature) : pinned;
  for (const auto &[block, saved] : blocks) {
    taken.blocks[block] = saved.unpack();
    if (saved.watch.hasChanged())
      taken.changedBlocks.emplace(block, saved.watch);
  }
  for (const SavedTensor &input : rerunInputs) {
    taken.rerunInputs.push_back(input.unpack());
    if (input.watch.hasChanged())
      taken.changedInput = input.watch;
  }
  taken.canResume = !evicted && taken.changedBlocks.empty();
  if (spends && taken.canRerun)
    evict();
  lock.unlock();
  if (!autograd::get_current_graph_task_keep_graph())
    release();
  return taken;
}

void SavedState::evict() {
  blocks.clear();
  pinned.clear();
  evicted = true;
}

void SavedState::release() {
  std::scoped_lock lock(mutex);
  evict();
  rerunInputs.clear();
  receipt.reset();
  released = true;
}

void SavedState::addGate(const autograd::Node *gate) {
  std::scoped_lock lock(gatesMutex);
  gates.insert(gate);
}

void SavedState::removeGate(const autograd::Node *gate) {
  std::scoped_lock lock(gatesMutex);
  gates.erase(gate);
}

bool SavedState::hasGate(const std::function<bool(const autograd::Node *)> &holds) {
  std::scoped_lock lock(gatesMutex);
  return std::ranges::any_of(gates, holds);
}

bool Pause::isHeld() const {
  std::shared_ptr<SavedState> saved = state.lock();
  return saved && !saved->released;
}

bool Pause::isAwaited() const {
  std::shared_ptr<SavedState> saved = state.lock();
  const auto *nodes = autograd::get_current_graph_task_nodes_in_graph();
  return saved && nodes && saved->hasGate([&](const autograd::Node *gate) {
    return nodes->contains(const_cast<autograd::Node *>(gate));
  });
}

std::vector<uint32_t> Pause::listKeptOutputs() const {
  std::vector<uint32_t> kept;
  std::shared_ptr<SavedState> saved = state.lock();
  if (!saved)
    return kept;
  std::scoped_lock lock(saved->mutex);
  for (uint32_t position = 0; position < saved->outputs.size(); ++position) {
    c10::Storage storage(saved->outputs[position].lock());
    auto isOwn = [&](const auto &entry) { return entry.second.holds(storage); };
    if (storage &&
        std::cmp_greater(countUsers(storage), 1 + std::ranges::count_if(saved->blocks, isOwn)))
      kept.push_back(position);
  }
  return kept;
}

at::Tensor Pause::findInput(size_t index) const {
  std::shared_ptr<SavedState> saved = state.lock();
  if (!saved)
    return {};
  std::scoped_lock lock(saved->mutex);
  if (index >= saved->rerunInputs.size() || saved->rerunInputs[index].watch.hasChanged())
    return {};
  return saved->rerunInputs[index].unpack();
}

bool Pause::evict(const std::vector<uint32_t> &changeable) const {
  std::shared_ptr<SavedState> saved = state.lock();
  if (!saved)
    return true;
  std::scoped_lock lock(saved->mutex);
  if (saved->evicted)
    return true;
  auto hasChanged = [&](uint32_t index) {
    return saved->ofRerunInputs.hasChangedOnHost(index, saved->rerunInputs.at(index).unpack());
  };
  if (!saved->canRerun() || std::ranges::any_of(changeable, hasChanged))
    return false;
  saved->evict();
  at::NoGradGuard noGrad;
  for (uint32_t index : changeable) {
    at::Tensor input = saved->rerunInputs.at(index).unpack();
    saved->rerunInputs[index] = {withoutRepeats(input).clone().expand(input.sizes()), false};
  }
  return true;
}
