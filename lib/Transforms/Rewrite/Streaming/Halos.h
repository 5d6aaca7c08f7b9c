//===- Halos.h - The rows around a tile that a sliding region makes too ---===//
//
// A convolution needs a few rows of its input beyond those of its result, so the op
// before it must make those too, and so on back to the region's start:
//
//   x         . . # # # # . .      two rows at each side
//   y = conv    . # # # # .        one
//   z = conv      # # # #          the tile's own
//
// Only a tile's own rows leave the loop or enter a sum. So the same holds for a
// backward pass, whose transposed convolutions are windows like any other.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_HALOS_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_HALOS_H

#include "Cut.h"

#include "llvm/ADT/MapVector.h"

namespace lowtide::tide {

/// The ops of a region in the order of the graph, each with its cut.
using Cuts = llvm::MapVector<mlir::Operation *, Cut>;

/// The steps of one op's loop that a tile runs: `steps` for each unit, and some at both ends.
struct Strip {
  int64_t steps = 0, before = 0, after = 0;

  int64_t count(int64_t units) const { return units * steps + before + after; }
};

/// The strips of all the ops of a region.
struct Halos {
  llvm::DenseMap<mlir::Operation *, Strip> strips;
  /// Enough to reach the end of every loop. Some ops then run past theirs.
  int64_t units = 0;
};

/// The elements of its storage by which one step moves a sliding access.
int64_t getStep(const Access &access);

/// The write among `cuts` whose tiles `read` reads, or null if it reads a whole storage.
const Access *findWrite(const Cuts &cuts, const Access &read);

/// Fails if two ways through the region scale a dimension differently.
std::optional<Halos> findHalos(const Cuts &cuts);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_HALOS_H
