//===- Mapping.h - How a nest is dealt out to a GPU's threads -------------===//
//
// Neighbouring threads always take neighbouring chunks of the last dimension,
// so that their accesses coalesce. A chunk is as many points as one 128-bit
// access holds, or fewer if the alignment cannot be proved.
//
//   Map        No reduction. Each thread takes a few chunks, of one row or several.
//   Rows       The last dimension is reduced. A team of threads shares a row.
//   Columns    Only other dimensions are. A team shares a chunk of columns, and
//              its members take turns at the rows.
//   Transpose  A map with accesses that are contiguous along another dimension.
//              Those pass through square tiles of shared memory.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_CONVERSION_GPU_MAPPING_H
#define LOWTIDE_CONVERSION_GPU_MAPPING_H

#include "lowtide/Nest/Nest.h"

namespace lowtide::tide {

constexpr int64_t kWarp = 32;

/// A reduction that runs in rounds of `roundPoints` points, each of which covers `step` of `limit`
/// positions. The rounds beyond those add nothing, as when a size is far below its bound.
struct Cutoff {
  Size limit, roundPoints;
  int64_t step;
};

/// The nodes of `sum`, which adds up exp(`term` - `top`), and of `top`, the maximum of `term`.
/// One pass can make both, by scaling the sum so far whenever the maximum so far rises.
struct ShiftedSum {
  int sum, top, term;
};

/// All that is decided about a GPU kernel before any of its code is emitted.
struct Mapping {
  enum class Family : uint8_t { Map, Rows, Columns, Transpose };

  Family family = Family::Map;
  int64_t threads = 256; ///< The threads in a block.
  int64_t width = 1;     ///< The points in a chunk.
  int64_t unroll = 1;    ///< The chunks that a thread loads before it computes any.
  int64_t team = 1;      ///< The threads that share one reduction.
  /// Whether a map's `unroll` chunks are the same columns of neighbouring rows.
  bool unrollsRows = false;
  /// Whether `unroll` chunks for each member cover the whole reduction, so that
  /// its values wait in registers from one pass to the next.
  bool isResident = false;
  /// The reductions of each pass, and the sums among them that share a pass with their maximum.
  llvm::SmallVector<llvm::SmallVector<int>> passes;
  llvm::SmallVector<ShiftedSum> shiftedSums;
  std::optional<Cutoff> cutoff;
  /// Whether no store at every point waits for the last pass, so that it can make them too.
  bool storesInLastPass = false;
  /// Whether some index may not fit 32 bits.
  bool needsWideIndices = false;
  /// Only a transpose has these: the tiles' side and other dimension, and the loads and the stores
  /// that go through them.
  int64_t tile = 32;
  unsigned across = 0;
  llvm::SmallVector<int> stagedLoads, stagedStores;
};

Mapping chooseMapping(const Nest &nest, llvm::ArrayRef<int64_t> bounds);

llvm::StringRef getFamilyName(Mapping::Family family);

/// How many of a chunk's `width` points one aligned access at `at` can hold.
int64_t getAccessWidth(const Linear &at, mlir::Type type, int64_t width);

/// `at` as it would be if `dim` changed places with the last dimension.
Linear turn(Linear at, std::optional<unsigned> dim);

/// The bytes that the kernel asks of global memory at the bounds. It counts a
/// repeated pass again, and a whole sector for each uncoalesced element.
double estimateTraffic(const Nest &nest, const Mapping &mapping, llvm::ArrayRef<int64_t> bounds);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_GPU_MAPPING_H
