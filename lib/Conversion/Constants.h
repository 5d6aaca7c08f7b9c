//===- Constants.h - Constants for code that may be vectorized ------------===//

#ifndef LOWTIDE_CONVERSION_CONSTANTS_H
#define LOWTIDE_CONVERSION_CONSTANTS_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {

/// Builds scalar or vector constants in the shape of one value.
struct Constants {
  mlir::Type like(mlir::Type element) const {
    auto vector = mlir::dyn_cast<mlir::VectorType>(value.getType());
    return vector ? vector.clone(element) : element;
  }

  mlir::Value get(mlir::TypedAttr scalar) const {
    if (auto vector = mlir::dyn_cast<mlir::VectorType>(like(scalar.getType())))
      scalar = mlir::DenseElementsAttr::get(vector, llvm::ArrayRef<mlir::Attribute>(scalar));
    return mlir::arith::ConstantOp::create(b, scalar);
  }

  mlir::Value real(double number) const {
    return get(b.getFloatAttr(getElementTypeOrSelf(value), number));
  }

  mlir::Value integer(const llvm::APInt &number) const {
    return get(b.getIntegerAttr(b.getIntegerType(number.getBitWidth()), number));
  }

  mlir::ImplicitLocOpBuilder &b;
  mlir::Value value;
};

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_CONSTANTS_H
