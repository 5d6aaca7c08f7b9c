//===- NestFusion.h - The ways to combine and divide loop nests -----------===//
//
// These say what is legal. Fuse.cpp says what is worthwhile. All of them keep
// every access linear: where a reshape stands in the way, a loop is split, and
// if its extent does not divide, the fusion does not happen.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_FUSION_NESTFUSION_H
#define LOWTIDE_TRANSFORMS_FUSION_NESTFUSION_H

#include "lowtide/Nest/Nest.h"

namespace lowtide::tide {

/// Larger kernels run out of registers and take long to compile.
inline bool isTooLarge(const Nest &nest) {
  constexpr size_t kMaxNodes = 192, kMaxBuffers = 24;
  return nest.nodes.size() > kMaxNodes ||
         nest.getLoadedBuffers().size() + nest.stores.size() > kMaxBuffers;
}

/// Replaces each load in `reader` of what the pointwise `producer` stores by
/// the producer's computation.
std::optional<Nest> inlineProducer(const Nest &producer, Nest reader);

/// Runs two nests in one loop, lined up so that they touch `buffer` at the same
/// points. `second` may read what `first` stores, at those points only.
std::optional<Nest> mergeNests(Nest first, Nest second, int buffer);

/// The same, for two nests that have one space as they are.
std::optional<Nest> mergeAlike(Nest first, Nest second);

/// Whether `nest` has enough independent rows or columns to occupy `device`,
/// short by at most a factor of `shortfall`.
bool isParallelEnough(Nest nest, const planning::Device &device, llvm::ArrayRef<int64_t> bounds,
                      int64_t shortfall);

/// Changes a plain reduction to store partial results in the new buffer
/// `partials`, and returns the nest that combines them.
std::optional<Nest> splitReduction(Nest &nest, int partials, const planning::Device &device,
                                   llvm::ArrayRef<int64_t> bounds);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_FUSION_NESTFUSION_H
