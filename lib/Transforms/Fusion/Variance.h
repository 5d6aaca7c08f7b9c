//===- Variance.h - Sum a split variance in the pass of its mean ----------===//
//
// A variance waits for its mean, so it reads all of its values a second time.
// But the squared distances of n values from any center c add up to
//
//   (their squared distances from their own mean m) + n (m - c)²
//
// Each part of a split reduction can find the first term and m without c. So
// the parts share the kernel of the mean, and only the total waits for c.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_FUSION_VARIANCE_H
#define LOWTIDE_TRANSFORMS_FUSION_VARIANCE_H

#include "lowtide/Nest/Nest.h"

namespace lowtide::tide {

/// The nodes of a sum of (`value` - `center`)².
struct Variance {
  int value, center;
  int buffer;                     ///< The one that `value` is loaded from.
  llvm::SmallVector<int> centers; ///< Those that `center` is made from.
};

/// Finds it in the `parts` that `splitReduction` has left, if they may be centered apart.
std::optional<Variance> findVariance(const Nest &parts);

/// Has `parts` store their own means too, in the new buffer `means`, and `total` read those.
void centerPartsApart(const Variance &variance, Nest &parts, Nest &total, int means);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_FUSION_VARIANCE_H
