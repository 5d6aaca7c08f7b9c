//===- LoopBuilder.cpp - What all loops over tiles have in common ---------===//

#include "LoopBuilder.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

/// Sums over tiles are kept in fp32 at least.
Type getSumType(Type element) {
  return element.isF16() || element.isBF16() ? Float32Type::get(element.getContext()) : element;
}

/// Whether the device's library can add a product of `element` to a sum over tiles in place.
/// cuBLAS widens halves as it adds them, but bf16 only where it has tensor cores for that.
bool canAddInPlace(Type element, const planning::Device &device) {
  return getSumType(element) == element ||
         (device.isGpu && (element.isF16() || device.architecture >= 80));
}

/// A kernel that converts the dense `term` to `type`, and adds it to `sum` if there is one.
Value convertAndAdd(OpBuilder &builder, Location loc, Value term, Type type, Value sum) {
  const Layout &layout = getLayout(term);
  Nest nest{.extents = {layout.getSpan()}};
  NestBuilder b(builder.getContext(), nest);
  int value = b.load(0, getElementTypeOrSelf(term), NestBuilder::flat());
  if (getElementTypeOrSelf(term) != type)
    value = sum ? b.apply<arith::ExtFOp>(type, value) : b.apply<arith::TruncFOp>(type, value);
  if (sum) {
    int earlier = b.load(1, type, NestBuilder::flat());
    value = isa<FloatType>(type) ? b.apply<arith::AddFOp>(type, {earlier, value})
                                 : b.apply<arith::AddIOp>(type, {earlier, value});
  }
  b.store(0, value, NestBuilder::flat());
  return b.createKernel(builder, loc, {term, sum}, layout);
}

/// A kernel that takes the maximum or minimum of the dense `term` and `earlier`. In the first tile,
/// where `start` is zero, `earlier` holds nothing yet.
Value combineExtremes(OpBuilder &builder, Location loc, Combiner combiner, Value term,
                      Value earlier, const Size &start) {
  Type type = getElementTypeOrSelf(term);
  Nest nest{.extents = {getLayout(term).getSpan()}};
  NestBuilder b(builder.getContext(), nest);
  int own = b.load(0, type, NestBuilder::flat()), other = b.load(1, type, NestBuilder::flat());
  int both = 0;
  if (isa<FloatType>(type))
    both = combiner == Combiner::Max ? b.apply<arith::MaximumFOp>(type, {other, own})
                                     : b.apply<arith::MinimumFOp>(type, {other, own});
  else
    both = combiner == Combiner::Max ? b.apply<arith::MaxSIOp>(type, {other, own})
                                     : b.apply<arith::MinSIOp>(type, {other, own});
  int isFirst = b.isBelow({{0}, start}, 1);
  b.store(0, b.apply<arith::SelectOp>(type, {isFirst, own, both}), NestBuilder::flat());
  return b.createKernel(builder, loc, {term, earlier}, getLayout(term));
}

/// Whether generated code fills `storage` with zeros.
bool holdsZeros(Value storage) {
  if (!Nest::describes(storage.getDefiningOp()) || storage.getDefiningOp()->getNumResults() != 1)
    return false;
  Nest nest = Nest::read(storage.getDefiningOp());
  nest.simplify();
  return llvm::all_of(nest.nodes, [](const Nest::Node &node) {
    if (!node.is<arith::ConstantOp>())
      return node.is<arith::TruncFOp, arith::ExtFOp>();
    Attribute value = node.attributes.get("value");
    return matchPattern(value, m_PosZeroFloat()) || matchPattern(value, m_Zero());
  });
}

/// Joins `dim` with the dimension before it, which must follow it in memory.
Layout joinWithOuter(Layout layout, int dim) {
  layout.sizes[dim] *= layout.sizes[dim - 1];
  layout.sizes.erase(layout.sizes.begin() + dim - 1);
  layout.strides.erase(layout.strides.begin() + dim - 1);
  return layout;
}

/// The arguments of a call that has got a new first operand, and takes that first.
ArrayAttr prependOperand(ArrayAttr arguments) {
  MLIRContext *context = arguments.getContext();
  SmallVector<Attribute> shifted = {OperandAttr::get(context, 0)};
  llvm::append_range(shifted, cast<ArrayAttr>(arguments.replace([&](OperandAttr operand) {
                       return std::pair(OperandAttr::get(context, operand.getIndex() + 1),
                                        WalkResult::skip());
                     })));
  return ArrayAttr::get(context, shifted);
}

/// Moves the ops from `first` up to `stream` that need its results to just before `end`.
void delayReaders(Operation *first, StreamOp stream, Operation *end) {
  DenseSet<Operation *> late;
  for (Operation *op = stream; op != end; op = op->getNextNode())
    late.insert(op);
  bool delaysEffects = false;
  for (Operation &op :
       llvm::make_early_inc_range(llvm::make_range(first->getIterator(), stream->getIterator()))) {
    auto isLate = [&](Value operand) { return late.contains(operand.getDefiningOp()); };
    if (llvm::none_of(op.getOperands(), isLate) && !(delaysEffects && keepsOrder(&op)))
      continue;
    late.insert(&op);
    delaysEffects |= keepsOrder(&op);
    op.moveBefore(end);
  }
}

} // namespace

LoopBuilder::LoopBuilder(GraphOp graph, const Tiling &tiling)
    : graph(graph), tiling(tiling), loc(tiling.cuts.front().first->getLoc()),
      inner(graph.getContext()),
      count(StreamOp::getCount(tiling.units, tiling.tile, graph.getBounds().size())),
      start((Size::symbol(graph.getBounds().size()) - 1) * tiling.tile), outer(graph.getContext()) {
  outer.setInsertionPointAfter(tiling.cuts.back().first);
  SmallVector<int64_t> bounds(graph.getBounds());
  bounds.append({llvm::divideCeilSigned(graph.bound(tiling.units), tiling.tile), tiling.tile});
  body = GraphOp::create(inner, loc, TypeRange(), ValueRange(),
                         {inner.getNamedAttr("version", graph.getVersionAttr()),
                          inner.getNamedAttr("bounds", inner.getDenseI64ArrayAttr(bounds)),
                          inner.getNamedAttr("device", inner.getStringAttr(graph.getDevice()))});
  if (ArrayAttr products = graph.getProductsAttr()) {
    body.setProductsAttr(products);
    body.setProductBoundsAttr(graph.getProductBoundsAttr());
  }
  if (tiling.share > 0)
    body->setDiscardableAttr(kShare, inner.getF64FloatAttr(tiling.share));
  inner.setInsertionPointToEnd(&body.getRegion().emplaceBlock());
}

StreamOp LoopBuilder::run(function_ref<void(Value)> erased) {
  for (const auto &[op, cut] : tiling.cuts)
    cut.nest ? copyNest(cut) : copyCall(cut);
  for (auto [value, target] : writes)
    WriteOp::create(inner, loc, value, target);
  EndForwardOp::create(inner, loc, ValueRange());
  StreamOp stream = createStream();

  for (auto [result, made] : llvm::zip_equal(results, stream.getResults()))
    replaceStorage(outer, result.whole, finish(result, made));
  Operation *before = tiling.cuts.front().first->getPrevNode();
  Operation *newest = outer.getInsertionPoint()->getPrevNode();
  for (Operation *op : llvm::reverse(tiling.cuts.keys())) {
    llvm::for_each(op->getResults(), erased);
    eraseWithViews(op);
  }
  delayReaders(before ? before->getNextNode() : &graph.getBody()->front(), stream,
               newest->getNextNode());
  return stream;
}

/// A sum gets its own type back, and strips lose what the last one made past the end.
Value LoopBuilder::finish(const Edge &result, Value made) {
  if (Type type = getElementTypeOrSelf(result.whole); type != getElementTypeOrSelf(made))
    return convertAndAdd(outer, loc, made, type, {});
  Size span = getLayout(result.whole).getSpan();
  if (span == result.layout.getSpan())
    return made;
  Size periods = result.dim == 0 ? 1 : result.layout.sizes[0];
  Layout own = Layout::contiguous({periods, *span.divideExactly(periods)});
  Layout padded{own.sizes, {*result.layout.getSpan().divideExactly(periods), 1}, 0};
  return buildCopy(outer, loc, made, padded, own);
}

InputOp LoopBuilder::addInput(Layout layout, int dim, Type element) {
  if (dim >= 0)
    layout.sizes[dim] = *layout.sizes[dim].divideExactly(tiling.units) * count;
  layout.offset = 0;
  OpBuilder top = OpBuilder::atBlockBegin(body.getBody());
  return InputOp::create(top, loc, getTensorType(layout, element), 0, layout);
}

Value LoopBuilder::getOperand(Value storage, const Layout &layout, int dim) {
  for (const Edge &edge : operands)
    if (edge.whole == storage && edge.layout == layout && edge.dim == dim)
      return edge.input->getResult(0);
  operands.push_back({storage, layout, dim, addInput(layout, dim, getElementTypeOrSelf(storage))});
  return operands.back().input;
}

Layout LoopBuilder::getUnitLayout(const Access &access, const Size &units, const Size &unit) {
  Size periods = *getLayout(access.storage).getSpan().divideExactly(access.getPeriod());
  return periods == 1 ? Layout::contiguous({units, unit})
                      : Layout::contiguous({periods, units, unit});
}

InputOp LoopBuilder::addResult(Value whole, const Layout &layout, int dim, Type element) {
  results.push_back({whole, layout, dim, addInput(layout, dim, element)});
  return results.back().input;
}

InputOp LoopBuilder::addSum(const Access &write) {
  return addResult(write.storage, getLayout(write.storage), -1,
                   getSumType(getElementTypeOrSelf(write.storage)));
}

/// Makes `made` stand for `write` in the body, and hands it out if it is read outside.
void LoopBuilder::define(const Access &write, Value made, Combiner combiner) {
  if (write.getPeriod() != 0)
    tiles[write.storage] = made;
  if (tiling.hides(write.storage))
    return;
  if (write.getPeriod() == 0) {
    Value sum = addSum(write);
    Value updated = combiner == Combiner::Add
                        ? convertAndAdd(inner, loc, made, getElementTypeOrSelf(sum), sum)
                        : combineExtremes(inner, loc, combiner, made, sum, start);
    writes.emplace_back(updated, sum);
    return;
  }
  Layout own = getOwnPart(write), whole = getUnitLayout(write, tiling.units, own.sizes.back());
  Value target = addResult(write.storage, whole, static_cast<int>(whole.sizes.size()) - 2,
                           getElementTypeOrSelf(made));
  Value source = viewAs(inner, made, own);
  // What must be copied goes at once. The rest is made in place, and a write would stop fusion.
  auto call = made.getDefiningOp<CallOp>();
  if ((call && call.allocatesResults()) || own.getSpan() != getLayout(made).getSpan() ||
      own.offset != 0)
    WriteOp::create(inner, loc, source, target);
  else
    writes.emplace_back(source, target);
}

void LoopBuilder::buildNest(const Cut &cut, Nest nest, ArrayRef<Value> sources,
                            ArrayRef<Layout> layouts) {
  SmallVector<Value> inputs;
  for (Nest::Node &node : nest.nodes) {
    if (node.kind != Kind::Load)
      continue;
    Value source = sources.consume_front();
    node.id = static_cast<int>(llvm::find(inputs, source) - inputs.begin());
    if (std::cmp_equal(node.id, inputs.size()))
      inputs.push_back(source);
  }
  for (auto [index, store] : llvm::enumerate(nest.stores))
    store.buffer = static_cast<int>(index);
  KernelOp kernel = nest.build(
      inner, cut.op->getLoc(), [&](int id) { return inputs[id]; },
      [&](int id) { return layouts[id]; });
  for (auto [store, write, made] : llvm::zip_equal(nest.stores, cut.writes, kernel.getResults())) {
    const Nest::Node &stored = nest.nodes[store.node];
    define(write, made,
           stored.kind == Kind::Reduce ? static_cast<Combiner>(stored.id) : Combiner::Add);
  }
}

/// The share of one tile in an amount for the whole call, of which `fixed` does not shrink.
SizeAttr LoopBuilder::getShare(SizeAttr whole, const Size &fixed, Part part) {
  int64_t all = graph.bound(whole.getValue()), least = std::min(graph.bound(fixed), all);
  int64_t share = llvm::divideCeilSigned(all - least, part.all) * part.own;
  double skew = std::max(tiling.getSkew(graph), graph.getSkew(whole.getValue(), tiling.units));
  if (skew > 1)
    share = std::min<int64_t>(std::llround(static_cast<double>(share) * skew), all - least);
  return SizeAttr::get(graph.getContext(), least + share);
}

/// An inner loop needs the call's factors, but a piece would no longer know where it lies. A call
/// that races keeps them to show that it has no other effect.
RuleAttr LoopBuilder::getRule(const Cut &cut, Part part) {
  auto whole = cast<CallOp>(cut.op);
  RuleAttr rule = whole.describe();
  // The rows of a tile meet their share of a stack, and one more matrix where they end.
  if (GroupsAttr groups = rule.getGroups()) {
    int64_t met = llvm::divideCeilSigned(groups.getCount() * part.own, part.all) + 1;
    rule = rule.withGroups(GroupsAttr::get(graph.getContext(), std::min(met, groups.getCount()),
                                           groups.getRemote(), groups.getWorkspace(),
                                           groups.getIsRemote()));
  }
  if ((tiling.innerLimit == 0 && !whole.races()) || cut.getPiece())
    return rule.onlyForPricing();
  return cast<RuleAttr>(rule.resize(rule.getFactors()).replace([&](PieceAttr piece) {
    return std::pair(PieceAttr::get(graph.getContext(), piece.getCallee(),
                                    getShare(piece.getFlops(), 0, part), piece.getWorkspace(),
                                    piece.getRounds(), piece.getAdding()),
                     WalkResult::skip());
  }));
}

/// Gives `call` the operator that its factor names for a part of it, if there is one.
void LoopBuilder::useStandIn(CallOp call, const Cut &cut, const Size &first) {
  PieceAttr piece = cut.getPiece();
  SlideAttr slide = cut.factor.getSlide();
  if (!piece && !slide)
    return;
  auto arguments = llvm::to_vector(piece ? call.getArgumentsAttr() : slide.getArguments());
  if (piece || slide.getPlaced())
    arguments.push_back(SizeAttr::get(graph.getContext(), first));
  call.setArgumentsAttr(inner.getArrayAttr(arguments));
  if (piece) {
    call.setCalleeAttr(piece.getCallee());
    call.setFlopsAttr(piece.getFlops());
    call.setWorkspaceAttr(piece.getWorkspace());
    return;
  }
  if (slide.getCallee() != call.getCalleeAttr()) {
    call.setCalleeAttr(slide.getCallee());
    call.removePositionsAttr();
    call.removeOutAttr();
  }
  call.setWorkspaceAttr(
      SizeAttr::get(graph.getContext(), call.getScratch() + slide.getWorkspace().getValue()));
}

/// The first operand of a carried call: its own in the first tile, and `state` in the others. A
/// state starts as zeros, so it may stand for itself.
Value LoopBuilder::startCarrying(const Access &initial, Value state) {
  if (holdsZeros(initial.storage))
    return state;
  const Layout &from = initial.layout, &to = getLayout(state);
  Type type = getElementTypeOrSelf(state);
  Nest nest{.extents = to.sizes};
  NestBuilder b(inner.getContext(), nest);
  int isFirst = b.isBelow({Sizes(nest.getRank(), 0), start}, 1);
  int given = b.load(0, getElementTypeOrSelf(initial.storage), {from.strides, from.offset});
  if (nest.nodes[given].type != type)
    given = b.apply<arith::ExtFOp>(type, given);
  int earlier = b.load(1, type, {to.strides, 0});
  b.store(0, b.apply<arith::SelectOp>(type, {isFirst, given, earlier}), {to.strides, 0});
  return b.createKernel(inner, loc,
                        {getOperand(initial.storage, getLayout(initial.storage), -1), state}, to);
}

Value LoopBuilder::unfold(const Cut &cut, const Access &read, Value storage, Layout layout) {
  if (!cut.isFolded || read.dim < 0)
    return viewAs(inner, storage, layout);
  if (layout.strides[read.dim - 1] != layout.sizes[read.dim] * layout.strides[read.dim]) {
    Layout dense = getDenseLike(graph, layout.sizes, read.layout);
    storage = buildCopy(inner, loc, storage, std::exchange(layout, dense), dense);
  }
  return viewAs(inner, storage, joinWithOuter(std::move(layout), read.dim));
}

void LoopBuilder::buildCall(const Cut &cut, SmallVector<Value> inputs,
                            MutableArrayRef<Layout> layouts, Part part, const Size &first) {
  auto whole = cast<CallOp>(cut.op);
  RuleAttr rule = whole.describe();
  const Access &write = cut.writes[0];
  Type element = getElementTypeOrSelf(write.storage);
  bool isCarried = cut.is(FactorKind::Carried);
  bool addsInPlace = tiling.innerLimit == 0 && rule.addsProducts() && write.getPeriod() == 0 &&
                     !isCarried && canAddInPlace(element, *getDevice(graph));
  StringAttr addingPiece = cut.getPiece() ? cut.getPiece().getAdding() : StringAttr();
  Value state;
  if (addsInPlace || addingPiece) {
    state = addSum(write);
    inputs.insert(inputs.begin(), state);
  } else if (isCarried) {
    // A library adds halves in fp32, and so must its pieces, or each would round the sum.
    Type carried = rule.getLinear().empty() ? element : getSumType(element);
    for (Value &input : inputs)
      if (const Layout &given = getLayout(input);
          carried != element && getElementTypeOrSelf(input) == element)
        input = buildCopy(inner, loc, getStorage(input), given,
                          getDenseLike(body, given.sizes, given), carried);
    state = addResult(write.storage, write.layout, -1, carried);
    inputs.insert(inputs.begin(), startCarrying(cut.reads[0], state));
  }

  for (auto [layout, each] : llvm::zip_equal(layouts, cut.writes))
    if (cut.isFolded && each.dim >= 0)
      layout = joinWithOuter(layout, each.dim);
  CallOp call = cloneCall(inner, whole, inputs, layouts);
  useStandIn(call, cut, first);
  // A call of no known kind, such as a recurrent layer, takes a quarter of a unit to get going.
  if (SizeAttr flops = call.getFlopsAttr())
    call.setFlopsAttr(getShare(
        flops, 0, rule.getKind() == CallKind::Other ? Part{4 * part.own + 1, 4 * part.all} : part));
  if (SizeAttr workspace = call.getWorkspaceAttr()) {
    SizeAttr fixed = cut.factor.getFixed();
    SizeAttr share = getShare(workspace, (fixed ? fixed : workspace).getValue(), part);
    bool isWidened = isCarried && getElementTypeOrSelf(state) != element;
    call.setWorkspaceAttr(
        SizeAttr::get(graph.getContext(), share.getValue() * (isWidened ? 2 : 1)));
  }
  call.setRuleAttr(getRule(cut, part));
  if (!state) {
    for (auto [each, made] : llvm::zip_equal(cut.writes, call.getResults()))
      define(each, made);
    return;
  }
  call.getResult(0).setType(state.getType());
  if (addsInPlace) {
    call.setCalleeAttr(rule.getAdding());
    call.removeArgumentsAttr();
  } else if (addingPiece) {
    call.setCalleeAttr(addingPiece);
    call.setArgumentsAttr(prependOperand(call.getArgumentsAttr()));
    call.setOut("out");
  }
  call.setInPlace(!call.allocatesResults());
  writes.emplace_back(call.getResult(0), state);
}

StreamOp LoopBuilder::createStream() {
  SmallVector<Value> inputs;
  SmallVector<Type> types;
  SmallVector<Attribute> layouts;
  SmallVector<int32_t> dims;
  for (const Edge &edge : operands)
    inputs.push_back(viewAs(outer, edge.whole, edge.layout));
  for (Edge &edge : results) {
    types.push_back(getTensorType(edge.layout, getElementTypeOrSelf(edge.input)));
    layouts.push_back(LayoutAttr::get(graph.getContext(), edge.layout));
  }
  for (Edge &edge : llvm::concat<Edge>(operands, results)) {
    edge.input.setIndex(dims.size());
    dims.push_back(edge.dim);
  }
  auto stream = StreamOp::create(outer, loc, types, inputs, ValueRange(), tiling.units, tiling.tile,
                                 dims, outer.getArrayAttr(layouts), 0);
  stream.getRegion().emplaceBlock().push_back(body);
  return stream;
}

void tide::eraseWithViews(Operation *op) {
  while (!op->use_empty())
    eraseWithViews(*op->user_begin());
  op->erase();
}
