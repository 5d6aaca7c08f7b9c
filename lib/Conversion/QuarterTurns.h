//===- QuarterTurns.h - Reduce an angle for a sine or a cosine ------------===//

#ifndef LOWTIDE_CONVERSION_QUARTERTURNS_H
#define LOWTIDE_CONVERSION_QUARTERTURNS_H

#include "mlir/IR/Builders.h"

namespace lowtide::tide {

/// An angle, as a multiple of π/2 and what is left.
struct QuarterTurns {
  mlir::Value count; ///< An i32, of which only the two lowest bits have a meaning.
  mlir::Value rest;  ///< At most about π/4 from zero. It is NaN unless the angle is finite.
};

/// `angle` is an f32 that is not negative, or a vector of them.
QuarterTurns splitIntoQuarterTurns(mlir::ImplicitLocOpBuilder &b, mlir::Value angle);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_QUARTERTURNS_H
