//===- Indices.h - The indices of a call that becomes a kernel ------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_CALLS_INDICES_H
#define LOWTIDE_TRANSFORMS_REWRITE_CALLS_INDICES_H

#include "lowtide/Dialect/Library.h"
#include "lowtide/Nest/NestBuilder.h"

namespace lowtide::tide {

/// Two nodes of a nest: an index as counted from the start, and whether it is in bounds.
struct Place {
  int index, isValid;
};

/// For the node `given`, along a dimension of size `limit`. If indices wrap, a negative one counts
/// from the end.
inline Place buildPlace(NestBuilder &b, const Nest &nest, int given, const Size &limit,
                        bool wraps) {
  using namespace mlir::arith;
  mlir::Type i64 = nest.nodes[given].type;
  auto uniform = [&](const Size &size) { return b.index({Sizes(nest.getRank(), 0), size}); };
  int end = uniform(limit);
  if (wraps) {
    int isNegative = b.compare(CmpIPredicate::slt, given, uniform(0));
    given = b.apply<SelectOp>(i64, {isNegative, b.apply<AddIOp>(i64, {given, end}), given});
  }
  return {given, b.compare(CmpIPredicate::ult, given, end)};
}

/// Raises an error, when the program runs, unless all `indices` are in bounds.
inline void buildIndexCheck(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value indices,
                            const Size &limit, bool wraps) {
  Layout layout = getLayout(indices);
  for (auto [size, stride] : llvm::zip_equal(layout.sizes, layout.strides))
    size = stride == 0 ? 1 : size;
  layout.sizes.push_back(1); // A kernel needs a loop, even for one index.
  layout.strides.push_back(0);
  Nest nest{.extents = layout.sizes};
  nest.reduced = nest.getAllDims();
  NestBuilder b(builder.getContext(), nest);
  int given = b.load(0, builder.getI64Type(), {layout.strides, layout.offset});
  int isValid = b.apply<mlir::arith::ExtUIOp>(builder.getI32Type(),
                                              buildPlace(b, nest, given, limit, wraps).isValid);
  b.store(0, b.reduce(Combiner::Min, isValid), {Sizes(nest.getRank(), 0), 0});
  buildCheck(builder, loc, b.createKernel(builder, loc, getStorage(indices), Layout()),
             "An index is out of bounds for its dimension");
}

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_CALLS_INDICES_H
