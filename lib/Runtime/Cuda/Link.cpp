//===- Link.cpp - Copies between a GPU and the host's pinned memory -------===//
//
// These go through the CUDA runtime that the framework has loaded. Its own
// allocator of pinned memory would not do: that rounds up to powers of two.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Link.h"
#include "lowtide/Runtime/Program.h"

#include <algorithm>
#include <dlfcn.h>
#include <sys/mman.h>
#include <utility>
#include <vector>

using namespace lowtide::runtime;

/// The values of cudaStreamNonBlocking, cudaEventDisableTiming, cudaMemcpyDefault, and
/// cudaHostAllocPortable with cudaHostAllocMapped. The flags of cudaHostRegister are the same.
static constexpr unsigned kNonBlocking = 1, kWithoutTiming = 2, kAnyDirection = 4, kMapped = 3;

/// The entry points of CUDA's runtime that a link calls.
struct Link::Api {
  /// Calling it throws `Error` unless it succeeds.
  template <typename... Args>
  struct Function {
    Function(const Api &api, const char *name)
        : api(api), name(name), address(reinterpret_cast<decltype(address)>(api.find(name))) {}

    void operator()(Args... args) const {
      if (int result = address(args...); result != 0) {
        api.clearError(); // Or the framework's next launch would report it again.
        throw Error(std::string(name) + " failed: " + api.describeError(result));
      }
    }

    const Api &api;
    const char *name;
    int (*address)(Args...);
  };

  explicit Api(const std::string &emulator)
      : library(emulator.empty() ? RTLD_DEFAULT : dlopen(emulator.c_str(), RTLD_NOW)) {}

  void *find(const char *name) const {
    if (void *address = dlsym(library, name))
      return address;
    throw Error(std::string("moving tensors to the host needs CUDA's runtime, and its ") + name);
  }

  void *library;
  int (*clearError)() = reinterpret_cast<int (*)()>(find("cudaGetLastError"));
  const char *(*describeError)(int) =
      reinterpret_cast<const char *(*)(int)>(find("cudaGetErrorString"));
  Function<void **, unsigned, int> createStream{*this, "cudaStreamCreateWithPriority"};
  Function<void **, unsigned> createEvent{*this, "cudaEventCreateWithFlags"};
  Function<void *, void *> record{*this, "cudaEventRecord"};
  Function<void *, void *, unsigned> await{*this, "cudaStreamWaitEvent"};
  Function<void *> destroyEvent{*this, "cudaEventDestroy"}, unpin{*this, "cudaFreeHost"};
  Function<void *, const void *, size_t, unsigned, void *> copy{*this, "cudaMemcpyAsync"};
  Function<void **, size_t, unsigned> pin{*this, "cudaHostAlloc"};
  Function<void *, size_t, unsigned> pinPiece{*this, "cudaHostRegister"};
  Function<void *> unpinPiece{*this, "cudaHostUnregister"};
  Function<> synchronize{*this, "cudaDeviceSynchronize"};
};

Link &Link::get(const std::string &emulator, int device) {
  static std::mutex mutex;
  // Never destroyed, since tensors and autograd's threads may outlive static destructors.
  static auto &links = *new std::map<std::pair<std::string, int>, Link>;
  std::scoped_lock lock(mutex);
  return links.try_emplace({emulator, device}, emulator).first->second;
}

Link::Link(const std::string &emulator, int64_t pieceBytes)
    : api(*new Api(emulator)), pieceBytes(pieceBytes) {
  for (void *&stream : streams)
    api.createStream(&stream, kNonBlocking, /*priority*/ 0);
}

Link::Transfer::Transfer(const Api &api, void *stream, std::shared_ptr<void> memory)
    : api(api), stream(stream), memory(std::move(memory)) {
  api.createEvent(&event, kWithoutTiming);
}

Link::Transfer::~Transfer() {
  if (memory) // An error is on its way already, so a second one is not reported.
    api.await.address(stream, event, 0);
  api.destroyEvent.address(event);
}

void Link::Transfer::wait(void *waiting) {
  api.await(waiting, event, 0);
  memory.reset();
}

std::shared_ptr<Link::Transfer> Link::start(void *stream, Direction direction, void *target,
                                            const void *source, int64_t bytes,
                                            std::shared_ptr<void> memory) {
  auto transfer = std::make_shared<Transfer>(api, stream, std::move(memory));
  void *own = streams[static_cast<size_t>(direction)];
  // A wait takes the event as it is at that moment, so one event serves both ends.
  api.record(transfer->event, stream);
  api.await(own, transfer->event, 0);
  // CUDA refuses a copy whose end on the host lies in two pieces.
  for (int64_t done = 0; done < bytes;) {
    char *to = static_cast<char *>(target) + done;
    const char *from = static_cast<const char *>(source) + done;
    int64_t count = std::min({bytes - done, getLeftInPiece(to), getLeftInPiece(from)});
    api.copy(to, from, count, kAnyDirection, own);
    done += count;
  }
  api.record(transfer->event, own);
  return transfer;
}

int64_t Link::getLeftInPiece(const void *address) const {
  return pieceBytes - (reinterpret_cast<intptr_t>(address) % pieceBytes);
}

std::shared_ptr<char> Link::pinInPieces(int64_t bytes) const {
  void *mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED)
    throw Error("the system has no such range of memory");
  auto pieces = std::make_shared<std::vector<char *>>();
  std::shared_ptr<char> memory(static_cast<char *>(mapping), [&api = api, pieces, bytes](char *at) {
    api.synchronize.address(); // As cudaFreeHost does, since copies may still be queued.
    for (char *piece : *pieces)
      api.unpinPiece.address(piece);
    munmap(at, bytes);
  });
  for (int64_t done = 0; done < bytes;) {
    char *piece = memory.get() + done;
    int64_t count = std::min(bytes - done, getLeftInPiece(piece));
    api.pinPiece(piece, count, kMapped);
    pieces->push_back(piece);
    done += count;
  }
  return memory;
}

std::shared_ptr<char> Link::pin(int64_t bytes) const {
  void *memory = nullptr;
  try {
    if (bytes > pieceBytes)
      return pinInPieces(bytes);
    api.pin(&memory, std::max<int64_t>(bytes, 1), kMapped);
  } catch (const Error &error) {
    throw Error("the host cannot pin another " + std::to_string(bytes) +
                " bytes; give a smaller host_budget (" + error.what() + ")");
  }
  return {static_cast<char *>(memory), [&api = api](char *start) { api.unpin.address(start); }};
}

std::shared_ptr<char> Link::borrow(void *stream, int64_t bytes) {
  std::unique_lock lock(mutex);
  auto &blocks = idle[stream];
  auto fitting = blocks.lower_bound(bytes);
  if (fitting == blocks.end()) {
    blocks.clear(); // They belong to plans that have been outgrown.
    fitting = blocks.emplace(bytes, pin(bytes));
  }
  auto taken = blocks.extract(fitting);
  lock.unlock();
  return {taken.mapped().get(), [this, stream, size = taken.key(), block = taken.mapped()](char *) {
            std::scoped_lock lock(mutex);
            idle[stream].emplace(size, block);
          }};
}
