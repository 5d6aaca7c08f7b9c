//===- Variance.cpp - Sum a split variance in the pass of its mean --------===//
//
// A part sums the distances from its first value, and their squares. Its own
// variance is a difference of those sums, which cancels if that value is an
// outlier. At worst the error of fp32 grows by the length of the part. So the
// parts must be short, and the values halves, whose own rounding is coarser.
//
//===----------------------------------------------------------------------===//

#include "Variance.h"
#include "lowtide/Nest/NestBuilder.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Node = Nest::Node;

static constexpr int64_t kLongestPart = 4096;

std::optional<Variance> tide::findVariance(const Nest &parts) {
  const Node &sum = parts.nodes[parts.stores[0].node], &square = parts.nodes[sum.operands[0]];
  Size length = parts.count(parts.reduced);
  if (static_cast<Combiner>(sum.id) != Combiner::Add || !sum.type.isF32() ||
      !square.is<arith::MulFOp>() || square.operands[0] != square.operands[1] ||
      !length.isStatic() || length.getConstant() > kLongestPart)
    return std::nullopt;
  const Node &distance = parts.nodes[square.operands[0]];
  if (!distance.is<arith::SubFOp>() || !parts.nodes[distance.operands[0]].is<arith::ExtFOp>())
    return std::nullopt;
  int value = distance.operands[0], center = distance.operands[1];
  const Node &load = parts.nodes[parts.nodes[value].operands[0]];
  if (load.kind != Node::Kind::Load || !load.operands.empty() ||
      (parts.getVariation()[center] & parts.reduced) != 0)
    return std::nullopt;
  Nest centers = parts;
  centers.stores[0].node = center;
  centers.simplify();
  return Variance{
      .value = value, .center = center, .buffer = load.id, .centers = centers.getLoadedBuffers()};
}

void tide::centerPartsApart(const Variance &variance, Nest &parts, Nest &total, int means) {
  Type type = parts.nodes[variance.value].type;
  Nest::Store partial = parts.stores[0];
  TypedAttr length =
      FloatAttr::get(type, static_cast<double>(parts.count(parts.reduced).getConstant()));

  // The total has the loops that the parts do not reduce, in their order.
  Nest centers = parts;
  centers.stores[0].node = variance.center;
  centers.permute(llvm::filter_to_vector(llvm::seq(parts.getRank()),
                                         [&](unsigned dim) { return !parts.isReduced(dim); }));
  centers.simplify();
  assert(centers.extents == total.extents);
  const auto &[buffer, center, at] = centers.stores[0];
  total.nodes = centers.nodes;
  NestBuilder t(type.getContext(), total);
  int gap = t.apply<arith::SubFOp>(type, {t.load(means, type, at), center});
  int square = t.apply<arith::MulFOp>(type, {gap, gap});
  int between = t.apply<arith::MulFOp>(type, {square, t.constant(length)});
  int term = t.apply<arith::AddFOp>(type, {t.load(buffer, type, at), between});
  total.stores[0].node = t.reduce(Combiner::Add, term);

  NestBuilder p(type.getContext(), parts);
  Node start = parts.nodes[parts.nodes[variance.value].operands[0]];
  for (unsigned dim : llvm::seq(parts.getRank()))
    if (parts.isReduced(dim))
      start.at.coefficients[dim] = 0;
  int first = p.apply<arith::ExtFOp>(type, parts.append(std::move(start)));
  int distance = p.apply<arith::SubFOp>(type, {variance.value, first});
  int sum = p.reduce(Combiner::Add, distance);
  int squares = p.reduce(Combiner::Add, p.apply<arith::MulFOp>(type, {distance, distance}));
  int shift = p.apply<arith::DivFOp>(type, {sum, p.constant(length)});
  int excess = p.apply<arith::MulFOp>(type, {sum, shift});
  parts.stores[0].node = p.apply<arith::SubFOp>(type, {squares, excess});
  p.store(means, p.apply<arith::AddFOp>(type, {first, shift}), partial.at);
  parts.simplify();
}
