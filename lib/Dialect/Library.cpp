//===- Library.cpp - The library calls that a pass may make ---------------===//

#include "lowtide/Dialect/Library.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// For each key. A sort returns the sorted keys too, and a GPU's works through copies of the keys
/// and their indices.
static constexpr int64_t kSortBytes = 40;

/// A pure call with one contiguous result.
static CallOp buildCall(OpBuilder &builder, Location loc, StringRef callee, ValueRange inputs,
                        ArrayRef<Attribute> arguments, ArrayRef<Size> sizes) {
  Layout layout = Layout::contiguous(sizes);
  return CallOp::create(builder, loc, getTensorType(layout, getElementTypeOrSelf(inputs.front())),
                        Effect::Pure, callee, inputs, ValueRange(),
                        builder.getArrayAttr(LayoutAttr::get(builder.getContext(), layout)),
                        builder.getArrayAttr(arguments), {}, {}, {}, {}, {}, /*in_place=*/false, {},
                        /*pending=*/false, {});
}

static Attribute getOperand(OpBuilder &builder, unsigned index) {
  return OperandAttr::get(builder.getContext(), index);
}

Value tide::buildProduct(OpBuilder &builder, Location loc, Value left, Value right, Value bias,
                         bool maySplitSums) {
  MLIRContext *context = builder.getContext();
  Size rows = getLayout(left).sizes[0], depth = getLayout(left).sizes[1];
  Size columns = getLayout(right).sizes[1];
  SmallVector<Value> inputs = {left, right};
  SmallVector<Attribute> arguments = {getOperand(builder, 0), getOperand(builder, 1)};
  if (bias) {
    inputs.insert(inputs.begin(), bias);
    Attribute one = builder.getI64IntegerAttr(1);
    arguments.append({getOperand(builder, 2), one, one});
  }
  CallOp call = buildCall(builder, loc, bias ? "aten::addmm" : "aten::mm", inputs, arguments,
                          {rows, columns});
  call.setOut("out");
  call.setFlopsAttr(SizeAttr::get(context, 2 * rows * depth * columns));

  SmallVector<FactorAttr> factors;
  auto add = [&](FactorKind kind, const Size &extent, ArrayRef<int32_t> dimsWithBias) {
    if (extent != 1)
      factors.push_back(FactorAttr::get(
          context, kind, builder.getDenseI32ArrayAttr(dimsWithBias.drop_front(bias ? 0 : 1))));
  };
  add(FactorKind::Parallel, rows, {-1, 0, -1, 0});
  add(FactorKind::Parallel, columns, {0, -1, 1, 1});
  if (bias) {
    call.setRuleAttr(RuleAttr::get(context, CallKind::Product, CallTraits::None, factors));
    return call.getResult(0);
  }
  if (maySplitSums)
    add(FactorKind::Reduced, depth, {-1, 1, 0, -1});
  call.setRuleAttr(RuleAttr::get(context, CallKind::Product, CallTraits::None, factors,
                                 {builder.getDenseI32ArrayAttr(0), builder.getDenseI32ArrayAttr(1)},
                                 {}, builder.getStringAttr("aten::addmm")));
  return call.getResult(0);
}

Value tide::buildTake(OpBuilder &builder, Location loc, Value matrix, Value indices) {
  MLIRContext *context = builder.getContext();
  Size width = getLayout(matrix).sizes[1];
  CallOp call =
      buildCall(builder, loc, "aten::index_select", {matrix, indices},
                {getOperand(builder, 0), builder.getI64IntegerAttr(0), getOperand(builder, 1)},
                {getLayout(indices).sizes[0], width});
  call.setOut("out");
  SmallVector<FactorAttr> factors;
  if (width != 1)
    factors.push_back(
        FactorAttr::get(context, FactorKind::Parallel, builder.getDenseI32ArrayAttr({1, -1, 1})));
  DenseI32ArrayAttr first = builder.getDenseI32ArrayAttr(0);
  call.setRuleAttr(
      RuleAttr::get(context, CallKind::Other, CallTraits::None, factors, first, first));
  return call.getResult(0);
}

Value tide::buildOrder(OpBuilder &builder, Location loc, Value keys) {
  const Sizes &sizes = getLayout(keys).sizes;
  CallOp call = buildCall(builder, loc, "aten::sort.stable", keys,
                          {getOperand(builder, 0), builder.getBoolAttr(true),
                           builder.getI64IntegerAttr(0), builder.getBoolAttr(false)},
                          sizes);
  call.setPositionsAttr(builder.getDenseI32ArrayAttr(1));
  call.setWorkspaceAttr(SizeAttr::get(builder.getContext(), sizes[0] * kSortBytes));
  return call.getResult(0);
}

void tide::buildCheck(OpBuilder &builder, Location loc, Value holds, StringRef message) {
  CallOp::create(builder, loc, TypeRange(), Effect::Ordered, "aten::_assert_async.msg", holds,
                 ValueRange(), builder.getArrayAttr({}),
                 builder.getArrayAttr({getOperand(builder, 0), builder.getStringAttr(message)}), {},
                 {}, {}, {}, {}, /*in_place=*/false, {}, /*pending=*/false, {});
}
