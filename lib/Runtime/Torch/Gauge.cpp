//===- Gauge.cpp - Measure what a whole step holds on the host ------------===//
//
// PyTorch keeps no statistics of its CPU allocator. So while any gauge lives, an
// allocator that counts stands in front of the real one.
//
//===----------------------------------------------------------------------===//

#include "Gauge.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>

using namespace lowtide::runtime;

/// The counting allocator's lock guards it.
struct Gauge::Count {
  int64_t held = 0, peak = 0;
};

namespace {

thread_local std::weak_ptr<Gauge::Count> threadsCount;

/// Hands on the blocks of the real allocator, with a deleter that counts them off.
struct CountingAllocator final : c10::Allocator {
  /// Tensors may outlive every static object, so it is never destroyed.
  static CountingAllocator &get() {
    static auto *allocator = new CountingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = real->allocate(bytes);
    follow(block, bytes, threadsCount.lock());
    return block;
  }

  /// The block may have been counted by an earlier gauge, and so have this deleter already.
  void follow(c10::DataPtr &block, size_t bytes, std::shared_ptr<Gauge::Count> count) {
    if (!count || !block || block.get() != block.get_context() ||
        (block.get_deleter() != release &&
         !block.compare_exchange_deleter(real->raw_deleter(), release)))
      return;
    std::scoped_lock lock(mutex);
    auto &[owner, size] = blocks[block.get()];
    if (owner)
      owner->held -= size;
    size = static_cast<int64_t>(bytes);
    count->held += size;
    count->peak = std::max(count->peak, count->held);
    owner = std::move(count);
  }

  static void release(void *block) {
    CountingAllocator &self = get();
    {
      std::scoped_lock lock(self.mutex);
      if (auto entry = self.blocks.extract(block))
        entry.mapped().first->held -= entry.mapped().second;
    }
    self.real->raw_deleter()(block);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void *to, const void *from, size_t bytes) const override {
    real->copy_data(to, from, bytes);
  }

  c10::Allocator *real = c10::GetDefaultCPUAllocator();
  std::mutex mutex;
  int gauges = 0;
  std::unordered_map<void *, std::pair<std::shared_ptr<Gauge::Count>, int64_t>> blocks;
};

} // namespace

/// An allocator of the user's own stays in its place, and the gauge then reads zero.
Gauge::Gauge() : count(std::make_shared<Count>()) {
  CountingAllocator &counting = CountingAllocator::get();
  std::scoped_lock lock(counting.mutex);
  if (counting.gauges++ == 0 && c10::GetCPUAllocator() == counting.real)
    c10::SetCPUAllocator(&counting);
  threadsCount = count;
}

Gauge::~Gauge() {
  CountingAllocator &counting = CountingAllocator::get();
  std::scoped_lock lock(counting.mutex);
  std::erase_if(counting.blocks, [&](const auto &entry) { return entry.second.first == count; });
  if (--counting.gauges == 0 && c10::GetCPUAllocator() == &counting)
    c10::SetCPUAllocator(counting.real);
}

void Gauge::adopt(const c10::Storage &storage) {
  // This is no write, so a storage that is copied on write stays shared.
  CountingAllocator::get().follow(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks(),
                                  storage.nbytes(), count);
}

int64_t Gauge::getHeld() const {
  std::scoped_lock lock(CountingAllocator::get().mutex);
  return count->held;
}

int64_t Gauge::getPeak() const {
  std::scoped_lock lock(CountingAllocator::get().mutex);
  return count->peak;
}
