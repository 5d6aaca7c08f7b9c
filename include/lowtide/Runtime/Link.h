//===- Link.h - Copies between a GPU and the host's pinned memory ---------===//
//
// A copy runs on a stream of the link's own, one for each direction, so that it
// overlaps with kernels. Events order it, and the host never waits:
//
//   compute   --[ a ]--start--[ b ]--[ c ]--wait--[ d ]-->
//                        \                  /
//   link                  '---[ copy ]-----'
//
// So to everything on the compute stream, PyTorch's allocator included, a copy
// uses its memory from its start until its wait.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_RUNTIME_LINK_H
#define LOWTIDE_RUNTIME_LINK_H

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace lowtide::runtime {

enum class Direction : uint8_t { ToHost, ToDevice };

/// The link of one GPU, which must be the thread's current one. Its methods throw `Error`.
class Link {
public:
  struct Api;

  /// A copy in flight. If it is dropped without `wait`, its stream waits for it all the same.
  class Transfer {
  public:
    Transfer(const Api &api, void *stream, std::shared_ptr<void> memory);
    ~Transfer();
    Transfer(const Transfer &) = delete;
    Transfer &operator=(const Transfer &) = delete;

    /// Makes later work on `stream` wait for the copy, and lets go of its memory.
    void wait(void *stream);

  private:
    friend Link;
    const Api &api;
    void *stream, *event = nullptr;
    std::shared_ptr<void> memory;
  };

  /// `emulator` is the library that stands in for CUDA's runtime, or empty for the one that the
  /// process has loaded. A link lasts as long as the process.
  static Link &get(const std::string &emulator, int device);
  /// No call to CUDA pins more than `pieceBytes`, which must be whole pages. Drivers from R580
  /// refuse 512 GiB in one call.
  explicit Link(const std::string &emulator, int64_t pieceBytes = int64_t{1} << 38);

  /// Starts a copy after all that `stream` has been given. `memory` keeps both ends alive.
  std::shared_ptr<Transfer> start(void *stream, Direction direction, void *target,
                                  const void *source, int64_t bytes, std::shared_ptr<void> memory);

  /// New pinned memory, which the GPU can address too.
  std::shared_ptr<char> pin(int64_t bytes) const;
  /// The same from a pool, for work on `stream`. Steps that follow each other pin only once.
  std::shared_ptr<char> borrow(void *stream, int64_t bytes);

private:
  /// The bytes from `address` to the end of its piece. Pieces are aligned to their size.
  int64_t getLeftInPiece(const void *address) const;
  std::shared_ptr<char> pinInPieces(int64_t bytes) const;

  const Api &api;
  int64_t pieceBytes;
  std::array<void *, 2> streams{}; // By direction.
  std::mutex mutex;
  std::map<void *, std::multimap<int64_t, std::shared_ptr<char>>> idle; // By stream, and bytes.
};

} // namespace lowtide::runtime

#endif // LOWTIDE_RUNTIME_LINK_H
