//===- Advance.h - Run the head of backward within forward ----------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// Moves the ops around backward's first values of over `limit` elements into forward, if they are
/// linear in a scalar tangent.
void advanceBackward(GraphOp graph, int64_t limit);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_ADVANCE_H
