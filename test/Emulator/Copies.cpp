//===- Copies.cpp - Asynchronous copies, as late as CUDA allows -----------===//
//
// The emulator runs kernels at once, so its compute stream is always idle. A
// copy on a created stream is the opposite: it is held back until the compute
// stream waits for an event behind it. Meanwhile its target is poison. So a read
// without a wait gives NaNs, and a write to either end is found and reported.
//
//===----------------------------------------------------------------------===//

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

namespace {

constexpr int kSuccess = 0, kFailure = 999;
constexpr char kPoison = static_cast<char>(0xFF);
constexpr size_t kMostPinned = size_t{1} << 36;

struct Copy {
  char *target;
  std::string_view source;
  size_t hash; ///< Of the source, as the copy was started.
};

struct Stream {
  std::deque<Copy> held;
  size_t finished = 0;
  bool followsCompute = false; ///< Whether it has waited for that since its last event.
};

/// It stands behind the first `copies` copies of a stream. The compute stream is null.
struct Event {
  Stream *stream = nullptr;
  size_t copies = 0;
};

struct State {
  std::mutex mutex;
  std::set<Stream *> streams;
  std::map<const char *, size_t> registered; ///< The bytes of each range.
  size_t copiedBytes = 0, pins = 0;
};

State &getState() {
  static State &state = *new State;
  return state;
}

thread_local const char *lastFailure = "";

int refuse(const char *reason) {
  lastFailure = reason;
  return kFailure;
}

bool crossesRegistration(const char *start, size_t bytes) {
  auto next = getState().registered.upper_bound(start);
  return next != getState().registered.end() && next->first < start + bytes;
}

int finish(const Copy &copy) {
  if (std::hash<std::string_view>()(copy.source) != copy.hash)
    return refuse("the source of a copy was changed while it was in flight");
  if (std::string_view(copy.target, copy.source.size()).find_first_not_of(kPoison) !=
      std::string_view::npos)
    return refuse("the target of a copy was written while it was in flight");
  std::memcpy(copy.target, copy.source.data(), copy.source.size());
  return kSuccess;
}

} // namespace

extern "C" {
int cudaGetLastError() { return kSuccess; }
const char *cudaGetErrorString(int) { return lastFailure; }

int cudaStreamCreateWithPriority(Stream **stream, unsigned, int) {
  std::scoped_lock lock(getState().mutex);
  getState().streams.insert(*stream = new Stream);
  return kSuccess;
}

int cudaEventCreateWithFlags(Event **event, unsigned) {
  *event = new Event;
  return kSuccess;
}

int cudaEventDestroy(Event *event) {
  delete event;
  return kSuccess;
}

int cudaEventRecord(Event *event, Stream *stream) {
  std::scoped_lock lock(getState().mutex);
  bool isCreated = getState().streams.contains(stream);
  if (isCreated)
    stream->followsCompute = false;
  *event = isCreated ? Event{stream, stream->finished + stream->held.size()} : Event{};
  return kSuccess;
}

int cudaStreamWaitEvent(Stream *waiting, Event *event, unsigned) {
  std::scoped_lock lock(getState().mutex);
  if (getState().streams.contains(waiting)) {
    waiting->followsCompute |= !event->stream;
    return kSuccess;
  }
  int result = kSuccess;
  for (Stream *stream = event->stream; stream && stream->finished < event->copies;) {
    result |= finish(stream->held.front());
    stream->held.pop_front();
    ++stream->finished;
  }
  return result;
}

int cudaMemcpyAsync(char *target, const char *source, size_t bytes, unsigned, Stream *stream) {
  std::scoped_lock lock(getState().mutex);
  if (!getState().streams.contains(stream) || !stream->followsCompute)
    return refuse("a copy could overtake the kernels before it");
  if (crossesRegistration(target, bytes) || crossesRegistration(source, bytes))
    return refuse("a copy spans two registered ranges");
  std::string_view read(source, bytes);
  stream->held.push_back({target, read, std::hash<std::string_view>()(read)});
  std::memset(target, kPoison, bytes);
  getState().copiedBytes += bytes;
  return kSuccess;
}

int cudaHostAlloc(void **start, size_t bytes, unsigned) {
  constexpr size_t kPage = 4096;
  std::scoped_lock lock(getState().mutex);
  *start = bytes > kMostPinned ? nullptr : std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
  if (!*start)
    return refuse("out of memory");
  std::memset(*start, kPoison, bytes);
  ++getState().pins;
  return kSuccess;
}

int cudaFreeHost(void *start) {
  std::free(start);
  return kSuccess;
}

int cudaHostRegister(char *start, size_t bytes, unsigned) {
  std::scoped_lock lock(getState().mutex);
  if (bytes > kMostPinned)
    return refuse("out of memory");
  getState().registered[start] = bytes;
  ++getState().pins;
  return kSuccess;
}

int cudaHostUnregister(char *start) {
  std::scoped_lock lock(getState().mutex);
  return getState().registered.erase(start) != 0 ? kSuccess : refuse("it is not registered");
}

int cudaDeviceSynchronize() { return kSuccess; }

size_t lowtideCountCopiedBytes() { return getState().copiedBytes; }
size_t lowtideCountPins() { return getState().pins; }
}
