//===- Linearity.cpp - Prove that backward is linear in a tangent ---------===//

#include "Linearity.h"
#include "Streaming/Cut.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

/// How a value depends on the tangent.
enum class Degree : uint8_t { Zero, Free, Linear, Other };

Degree getDegree(const Nest::Node &node, ArrayRef<Degree> operands) {
  auto isHomogeneous = [](Degree each) { return each == Degree::Zero || each == Degree::Linear; };
  if (node.is<arith::ConstantOp>()) {
    auto value = node.attributes.getAs<FloatAttr>("value");
    return value && value.getValue().isZero() ? Degree::Zero : Degree::Free;
  }
  if (node.is<arith::ExtFOp, arith::TruncFOp>() && operands[0] == Degree::Zero)
    return Degree::Zero;
  if (llvm::all_of(operands, [](Degree each) { return each <= Degree::Free; }))
    return Degree::Free;
  bool isLinear = false;
  if (node.kind == Kind::Reduce)
    isLinear = static_cast<Combiner>(node.id) == Combiner::Add && isHomogeneous(operands[0]);
  else if (node.is<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp>())
    isLinear = llvm::all_of(operands, isHomogeneous);
  else if (node.is<arith::SelectOp>())
    isLinear = operands[0] <= Degree::Free && llvm::all_of(operands.drop_front(), isHomogeneous);
  else if (node.is<arith::MulFOp, arith::DivFOp>())
    isLinear =
        (operands[0] == Degree::Linear && operands[1] <= Degree::Free) ||
        (node.is<arith::MulFOp>() && operands[0] <= Degree::Free && operands[1] == Degree::Linear);
  return isLinear && !node.type.isF16() ? Degree::Linear : Degree::Other;
}

} // namespace

Value tide::findScalarTangent(GraphOp graph) {
  auto tangents = graph.getOps<TangentOp>();
  if (!llvm::hasSingleElement(tangents))
    return {};
  Value tangent = *tangents.begin();
  Type type = getElementTypeOrSelf(tangent);
  bool isScalar = product(getLayout(tangent).sizes) == 1;
  return isScalar && (type.isF32() || type.isF64() || type.isBF16()) ? tangent : Value();
}

/// The operands that carry the tangent must lie in one group, whose others are zero.
LogicalResult Linearity::addCall(CallOp call) {
  auto carriers = llvm::count_if(call.getInputs(), [&](Value each) { return isLinear(each); });
  if (carriers == 0)
    return success();
  auto holdsAll = [&](DenseI32ArrayAttr group) {
    auto operands =
        llvm::map_range(group.asArrayRef(), [&](int32_t i) { return call.getInputs()[i]; });
    auto carries = [&](Value operand) { return isLinear(operand); };
    return llvm::count_if(operands, carries) == carriers &&
           llvm::all_of(operands, [&](Value operand) {
             return carries(operand) || zeros.contains(getStorage(operand));
           });
  };
  auto canScale = [](Value result) {
    Type type = getElementTypeOrSelf(result);
    return (type.isF32() || type.isF64() || type.isBF16()) && getLayout(result).getDenseOrder();
  };
  linear.insert_range(call.getResults());
  return success(llvm::any_of(call.describe().getLinear(), holdsAll) &&
                 llvm::all_of(call.getResults(), canScale));
}

LogicalResult Linearity::add(Operation *op) {
  if (llvm::any_of(getStoragesRead(op), [&](Value read) { return masked.contains(read); }))
    masked.insert_range(op->getResults());
  if (llvm::any_of(op->getOperands(), isReinterpreted))
    return failure();
  if (auto call = dyn_cast<CallOp>(op))
    return addCall(call);
  if (!Nest::describes(op))
    return failure();
  Nest nest = Nest::read(op);
  SmallVector<Degree> degrees;
  for (const Nest::Node &node : nest.nodes) {
    Degree degree = getDegree(
        node, llvm::map_to_vector(node.operands, [&](int each) { return degrees[each]; }));
    bool loadsLinear = node.kind == Kind::Load && isLinear(op->getOperand(node.id));
    if (node.kind == Kind::Load && zeros.contains(getStorage(op->getOperand(node.id))))
      degree = Degree::Zero;
    degrees.push_back(loadsLinear && degree == Degree::Free ? Degree::Linear : degree);
    bool chooses = node.is<arith::SelectOp>() || (loadsLinear && !node.operands.empty());
    if (chooses && degrees.back() == Degree::Linear)
      masked.insert_range(op->getResults());
  }
  for (const Nest::Store &store : nest.stores) {
    if (degrees[store.node] == Degree::Other)
      return failure();
    if (degrees[store.node] == Degree::Linear)
      linear.insert(op->getResult(store.buffer));
    if (degrees[store.node] == Degree::Zero)
      zeros.insert(op->getResult(store.buffer));
  }
  return success();
}

Value tide::buildOne(OpBuilder &builder, Value like) {
  Nest nest{.extents = {getLayout(like).getSpan()}};
  NestBuilder b(builder.getContext(), nest);
  b.store(0, b.constant(builder.getFloatAttr(getElementTypeOrSelf(like), 1)), NestBuilder::flat());
  return b.createKernel(builder, like.getLoc(), {}, getLayout(like));
}

Value tide::buildScaled(OpBuilder &builder, Value storage, Value tangent, bool masked) {
  Type type = getElementTypeOrSelf(storage), scale = getElementTypeOrSelf(tangent);
  Type wide = type.isF64() || scale.isF64() ? Type(builder.getF64Type()) : builder.getF32Type();
  Nest nest{.extents = {getLayout(storage).getSpan()}};
  NestBuilder b(builder.getContext(), nest);
  auto loadWide = [&](int buffer, Type loaded, Linear at) {
    int element = b.load(buffer, loaded, std::move(at));
    return loaded == wide ? element : b.apply<arith::ExtFOp>(wide, element);
  };
  int value = loadWide(0, type, NestBuilder::flat()), factor = loadWide(1, scale, {{0}, 0});
  // This adds zero to a finite tangent, and makes any other NaN.
  factor = b.apply<arith::AddFOp>(wide, {factor, b.apply<arith::SubFOp>(wide, {factor, factor})});
  int product = b.apply<arith::MulFOp>(wide, {value, factor});
  if (masked) {
    int zero = b.constant(builder.getZeroAttr(wide));
    int isZero = b.compare(arith::CmpFPredicate::OEQ, value, zero);
    product = b.apply<arith::SelectOp>(wide, {isZero, zero, product});
  }
  b.store(0, type == wide ? product : b.apply<arith::TruncFOp>(type, product), NestBuilder::flat());
  return b.createKernel(builder, storage.getLoc(), {storage, tangent}, getLayout(storage));
}
