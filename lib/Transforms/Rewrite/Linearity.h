//===- Linearity.h - Prove that backward is linear in a tangent -----------===//
//
// A loss's tangent g is one number. Where backward is linear in it,
//
//   backward(g) = g * backward(1)
//
// so forward can run that part for a tangent of one, and backward only scales.
// Linearity is proved and not assumed, since a custom backward need not have it.
// fp16 is left alone: its gradients underflow without the scale in the tangent.
//
// The identity fails where g is infinite or NaN, as after a division by a count
// of zero. What backward reaches with g is then NaN, since it sums infinities of
// both signs. What it keeps g away from, as it does an ignored token, stays zero.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_LINEARITY_H
#define LOWTIDE_TRANSFORMS_REWRITE_LINEARITY_H

#include "lowtide/Dialect/Tide.h"

namespace lowtide::tide {

/// The graph's only tangent, if that is one number that can be scaled by. Otherwise null.
mlir::Value findScalarTangent(GraphOp graph);

/// Follows a tangent through ops, in the order that they run.
class Linearity {
public:
  explicit Linearity(mlir::Value tangent) : linear({tangent}) {}

  /// Fails if a result of `op` is neither linear in the tangent nor free of it.
  mlir::LogicalResult add(mlir::Operation *op);

  bool isLinear(mlir::Value tensor) const { return linear.contains(getStorage(tensor)); }
  /// Whether a choice or a mask may have put a zero in the place of the tangent.
  bool isMasked(mlir::Value storage) const { return masked.contains(storage); }

private:
  mlir::LogicalResult addCall(CallOp call);

  llvm::DenseSet<mlir::Value> linear, masked;
  llvm::DenseSet<mlir::Value> zeros; ///< A sum with one of these is still linear.
};

/// A storage with the layout of the dense `like`, filled with ones.
mlir::Value buildOne(mlir::OpBuilder &builder, mlir::Value like);

/// `storage` times the tangent. If it is `masked`, its zeros stay zeros whatever the tangent is.
mlir::Value buildScaled(mlir::OpBuilder &builder, mlir::Value storage, mlir::Value tangent,
                        bool masked);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_LINEARITY_H
