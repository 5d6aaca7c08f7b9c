//===- Advance.h - Run the head of backward within forward ----------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H

#include "lowtide/Dialect/Tide.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {

/// Moves the ops around backward's first large values into forward, if they are
/// linear in a scalar tangent.
void advanceBackward(GraphOp graph, Limits limits);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H
