//===- NestBuilder.h - Write a scalar program into a nest -----------------===//
//
// A pass that needs a small kernel of its own spells it out node by node:
//
//   Nest nest{.extents = {count}};
//   NestBuilder b(context, nest);
//   int x = b.load(0, f32, NestBuilder::flat());
//   b.store(0, b.apply<arith::MulFOp>(f32, {x, x}), NestBuilder::flat());
//   Value squares = b.createKernel(builder, loc, {input}, layout);
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_NEST_NESTBUILDER_H
#define LOWTIDE_NEST_NESTBUILDER_H

#include "lowtide/Nest/Nest.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace lowtide::tide {

/// Appends nodes and stores to a nest. Each method that makes a node returns its number, which
/// later nodes take as an operand.
class NestBuilder {
public:
  NestBuilder(mlir::MLIRContext *context, Nest &nest) : builder(context), nest(nest) {}

  /// The access by which a nest of one loop walks a dense storage in order.
  static Linear flat() { return {{1}, 0}; }

  /// Reads an element of `buffer`. Where the boolean node `mask` is false, the result is zero.
  int load(int buffer, mlir::Type type, Linear at, std::optional<int> mask = std::nullopt);
  /// The value of `at` itself, as an i64.
  int index(Linear at);
  int constant(mlir::TypedAttr value);
  /// Applies the scalar op `Op`, whose result has `type`.
  template <typename Op>
  int apply(mlir::Type type, llvm::ArrayRef<int> operands) {
    return appendOp(Op::getOperationName(), type, operands, {});
  }
  int compare(mlir::arith::CmpFPredicate predicate, int lhs, int rhs);
  int compare(mlir::arith::CmpIPredicate predicate, int lhs, int rhs);
  /// Whether the value of `at` is at least zero and below `limit`.
  int isBelow(Linear at, const Size &limit);
  /// Whether the index of loop `dim` is one of the `count` that begin at `first`.
  int isWithin(unsigned dim, const Size &first, const Size &count);
  /// Whether both `mask`, if there is one, and `condition` hold.
  int conjoin(std::optional<int> mask, int condition);
  /// Combines `term` over the nest's reduced dimensions.
  int reduce(Combiner combiner, int term);

  void store(int buffer, int node, Linear at);

  /// Creates the kernel of a nest with one store, and returns its result. Buffer `i` of the loads
  /// is `inputs[i]`.
  mlir::Value createKernel(mlir::OpBuilder &opBuilder, mlir::Location loc,
                           llvm::ArrayRef<mlir::Value> inputs, const Layout &layout) const;

private:
  int appendOp(llvm::StringRef name, mlir::Type type, llvm::ArrayRef<int> operands,
               llvm::ArrayRef<mlir::NamedAttribute> attributes);

  mlir::Builder builder;
  Nest &nest;
};

} // namespace lowtide::tide

#endif // LOWTIDE_NEST_NESTBUILDER_H
