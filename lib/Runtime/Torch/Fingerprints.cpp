//===- Fingerprints.cpp - Notice changes that no version counter shows ----===//

#include "Fingerprints.h"
#include "Tensors.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>

using namespace lowtide::runtime;

static constexpr int64_t kWordBytes = 8;

/// The tensor's distinct elements as a vector, in the order of memory. Only one with gaps is
/// copied.
static at::Tensor inMemoryOrder(const at::Tensor &given) {
  if (given.dim() == 1 && given.stride(0) == 1)
    return given;
  at::Tensor tensor = withoutRepeats(given.tensor_data());
  if (!tensor.is_non_overlapping_and_dense())
    tensor = tensor.clone();
  return tensor.as_strided({tensor.numel()}, {1});
}

/// Each step is invertible, so a change of one word always changes the result.
static uint64_t mix(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9E3779B97F4A7C15ULL, 29);
}

static uint64_t hashBytes(const char *data, int64_t bytes, uint64_t seed) {
  // Independent lanes hide the latency of the multiplication.
  std::array<uint64_t, 8> lanes{}, words{};
  constexpr auto kStep = static_cast<int64_t>(sizeof(words));
  auto absorb = [&](int64_t start, int64_t count) {
    std::memcpy(words.data(), data + start, count);
    for (size_t lane = 0; lane < lanes.size(); ++lane)
      lanes[lane] = mix(lanes[lane], words[lane]);
  };
  int64_t whole = bytes - (bytes % kStep);
  for (int64_t start = 0; start < whole; start += kStep)
    absorb(start, kStep);
  absorb(whole, bytes - whole);
  for (uint64_t lane : lanes)
    seed = mix(seed, lane);
  return seed;
}

static uint64_t hashOnHost(const at::Tensor &tensor) {
  constexpr int64_t kChunkBytes = 1 << 18;
  at::Tensor flat = inMemoryOrder(tensor);
  const auto *data = static_cast<const char *>(flat.const_data_ptr());
  auto bytes = static_cast<int64_t>(flat.nbytes());
  std::atomic<uint64_t> total = 0;
  at::parallel_for(0, at::divup(bytes, kChunkBytes), 1, [&](int64_t first, int64_t end) {
    for (int64_t chunk = first; chunk < end; ++chunk) {
      int64_t start = chunk * kChunkBytes;
      total += hashBytes(data + start, std::min(kChunkBytes, bytes - start), chunk);
    }
  });
  return total;
}

/// Sums of 64-bit words wrap, and so are exact in any order. These are of the columns of a table of
/// prime width, so words that change places show too. A short column needs no workspace.
static void appendSums(const at::Tensor &words, std::vector<at::Tensor> &sums) {
  constexpr int64_t kColumns = 61, kMostRows = 1024, kMostKept = 1024;
  if (words.numel() <= kMostKept)
    return sums.push_back(words);
  int64_t tables = at::divup(words.numel() / kColumns, kMostRows);
  int64_t end = words.numel() - (words.numel() % (tables * kColumns));
  appendSums(words.slice(0, 0, end).view({tables, -1, kColumns}).sum(1).view(-1), sums);
  appendSums(words.slice(0, end), sums);
}

/// Small tensors such as biases are joined first, since each sum is a launch.
static at::Tensor sumOnDevice(const std::vector<at::Tensor> &tensors) {
  constexpr size_t kJoinedBytes = 1 << 18;
  struct Group {
    std::vector<at::Tensor> members;
    size_t bytes = 0;
  };
  std::vector<Group> groups;
  std::map<at::ScalarType, size_t> open;
  for (const at::Tensor &tensor : tensors) {
    at::Tensor flat = inMemoryOrder(tensor);
    auto found = open.find(flat.scalar_type());
    size_t index = groups.size();
    if (found != open.end() && groups[found->second].bytes + flat.nbytes() <= kJoinedBytes)
      index = found->second;
    else if (groups.emplace_back(); flat.nbytes() < kJoinedBytes)
      open[flat.scalar_type()] = index;
    groups[index].bytes += flat.nbytes();
    groups[index].members.push_back(std::move(flat));
  }

  std::vector<at::Tensor> sums;
  for (const Group &group : groups) {
    at::Tensor bytes =
        (group.members.size() == 1 ? group.members[0] : at::cat(group.members)).view(at::kByte);
    if (bytes.storage_offset() % kWordBytes != 0)
      bytes = bytes.clone();
    int64_t end = bytes.numel() - (bytes.numel() % kWordBytes);
    if (end > 0)
      appendSums(bytes.slice(0, 0, end).view(at::kLong), sums);
    if (end < bytes.numel())
      sums.push_back(bytes.slice(0, end).to(at::kLong));
  }
  return at::cat(sums);
}

Fingerprints::Fingerprints(const Tensors &tensors, std::optional<at::Device> device)
    : device(device) {
  at::NoGradGuard noGrad;
  c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> onDevice;
  for (const auto &[key, tensor] : tensors) {
    addresses[key] = tensor.const_data_ptr();
    if (tensor.numel() > 0 && tensor.device() == device)
      onDevice.push_back(tensor);
    else if (tensor.numel() > 0 && tensor.is_cpu())
      hashes[key] = hashOnHost(tensor);
  }
  if (!onDevice.empty())
    sums = sumOnDevice(onDevice);
}

bool Fingerprints::areInPlace(const Tensors &tensors) const {
  return std::ranges::all_of(addresses, [&](const auto &entry) {
    return tensors.at(entry.first).const_data_ptr() == entry.second;
  });
}

bool Fingerprints::hasChangedOnHost(uint32_t key, const at::Tensor &tensor) const {
  auto found = hashes.find(key);
  return found != hashes.end() && found->second != Fingerprints({{key, tensor}}, {}).hashes[key];
}

void Fingerprints::check(const Tensors &tensors,
                         const std::function<std::string(uint32_t)> &describe,
                         std::string_view anyOfThem, std::string_view advice) const {
  Tensors same;
  for (const auto &entry : addresses)
    same[entry.first] = tensors.at(entry.first);
  Fingerprints now(same, device);
  for (auto [key, hash] : hashes)
    TORCH_CHECK(now.hashes[key] == hash, describe(key), advice);
  if (sums.defined())
    at::_assert_async(sums.eq(now.sums).all(), c10::str(anyOfThem, advice));
}
