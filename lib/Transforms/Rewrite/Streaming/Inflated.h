//===- Inflated.h - Large values that are made from small ones ------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_INFLATED_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_INFLATED_H

#include "lowtide/Dialect/Tide.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {

/// Backward may not read a transient input. Where it needs a large value that is
/// made from a far smaller one, such as a teacher's logits or a padding mask, this gives the maker
/// a copy of that input, which is far less to save.
void keepTransientSources(GraphOp graph, Limits limits);

/// A call that reads a thin slice of a value of over `limit` elements would keep all of it whole.
/// This gives the call a copy of the slice, which a loop can make.
void copyThinSlices(GraphOp graph, int64_t limit);

/// An attention mask is generated from a few numbers for each token, and every layer reads it. This
/// gives each place that reads such a value its own copy, which that place's loop can make by
/// tiles.
void copyInflatedToReaders(GraphOp graph, int64_t limit);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_INFLATED_H
