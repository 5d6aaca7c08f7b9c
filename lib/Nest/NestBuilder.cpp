//===- NestBuilder.cpp - Write a scalar program into a nest ---------------===//

#include "lowtide/Nest/NestBuilder.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

int NestBuilder::appendOp(StringRef name, Type type, ArrayRef<int> operands,
                          ArrayRef<NamedAttribute> attributes) {
  return nest.append({.type = type,
                      .operands = SmallVector<int, 3>(operands),
                      .name = builder.getStringAttr(name),
                      .attributes = builder.getDictionaryAttr(attributes)});
}

int NestBuilder::load(int buffer, Type type, Linear at, std::optional<int> mask) {
  Nest::Node node{.kind = Kind::Load, .type = type, .id = buffer, .at = std::move(at)};
  if (mask)
    node.operands = {*mask};
  return nest.append(std::move(node));
}

int NestBuilder::index(Linear at) {
  return nest.append({.kind = Kind::Index, .type = builder.getI64Type(), .at = std::move(at)});
}

int NestBuilder::constant(TypedAttr value) {
  return appendOp(arith::ConstantOp::getOperationName(), value.getType(), {},
                  builder.getNamedAttr("value", value));
}

int NestBuilder::compare(arith::CmpFPredicate predicate, int lhs, int rhs) {
  auto attribute = arith::CmpFPredicateAttr::get(builder.getContext(), predicate);
  return appendOp(arith::CmpFOp::getOperationName(), builder.getI1Type(), {lhs, rhs},
                  builder.getNamedAttr("predicate", attribute));
}

int NestBuilder::compare(arith::CmpIPredicate predicate, int lhs, int rhs) {
  auto attribute = arith::CmpIPredicateAttr::get(builder.getContext(), predicate);
  return appendOp(arith::CmpIOp::getOperationName(), builder.getI1Type(), {lhs, rhs},
                  builder.getNamedAttr("predicate", attribute));
}

int NestBuilder::isBelow(Linear at, const Size &limit) {
  // Compared as unsigned, a negative value is also beyond the limit.
  int value = index(std::move(at));
  return compare(arith::CmpIPredicate::ult, value, index({Sizes(nest.getRank(), 0), limit}));
}

int NestBuilder::isWithin(unsigned dim, const Size &first, const Size &count) {
  Linear position{Sizes(nest.getRank(), 0), 0 - first};
  position.coefficients[dim] = 1;
  return isBelow(std::move(position), count);
}

int NestBuilder::conjoin(std::optional<int> mask, int condition) {
  return mask ? apply<arith::AndIOp>(builder.getI1Type(), {*mask, condition}) : condition;
}

int NestBuilder::reduce(Combiner combiner, int term) {
  return nest.append({.kind = Kind::Reduce,
                      .type = nest.nodes[term].type,
                      .operands = {term},
                      .id = static_cast<int>(combiner)});
}

void NestBuilder::store(int buffer, int node, Linear at) {
  nest.stores.push_back({buffer, node, std::move(at)});
}

Value NestBuilder::createKernel(OpBuilder &opBuilder, Location loc, ArrayRef<Value> inputs,
                                const Layout &layout) const {
  assert(nest.stores.size() == 1 && "use Nest::build for a kernel with several results");
  auto getInput = [&](int buffer) { return inputs[buffer]; };
  return nest.build(opBuilder, loc, getInput, [&](int) { return layout; }).getResult(0);
}
