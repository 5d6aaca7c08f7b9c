//===- Polynomials.h - Transcendental functions as arithmetic -------------===//

#ifndef LOWTIDE_CONVERSION_POLYNOMIALS_H
#define LOWTIDE_CONVERSION_POLYNOMIALS_H

#include "mlir/IR/PatternMatch.h"

namespace lowtide::tide {

/// Adds patterns for every function of f32 but the square roots, which each target has.
void populatePolynomialPatterns(mlir::RewritePatternSet &patterns);

/// These serve even beside libdevice, whose sine takes a stack for large angles.
void populateSinePatterns(mlir::RewritePatternSet &patterns);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_POLYNOMIALS_H
