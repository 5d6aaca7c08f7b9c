//===- Outline.cpp - Turn a tiling into a tide.stream ---------------------===//

#include "Tiling.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Nest/NestBuilder.h"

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

/// `tile` without the gaps that it has as a part of `whole`, in the same order of dimensions.
Value closeGaps(OpBuilder &builder, Location loc, Value storage, const Layout &tile, Layout whole) {
  Layout dense = tile;
  whole.offset = dense.offset = 0;
  std::optional<SmallVector<unsigned>> order = whole.getDenseOrder();
  if (!order || dense.getDenseOrder() || !holdsScalars(storage))
    return viewAs(builder, storage, tile);
  Size stride = 1;
  for (unsigned dim : *order) {
    dense.strides[dim] = stride;
    stride *= dense.sizes[dim];
  }
  for (auto [size, step] : llvm::zip_equal(whole.sizes, dense.strides))
    if (size == 1)
      step = stride;
  return buildCopy(builder, loc, storage, tile, dense);
}

/// Builds a stream whose graph does one tile of a tiling's ops, and puts it in their place.
class Outliner {
public:
  Outliner(GraphOp graph, const Tiling &tiling)
      : graph(graph), tiling(tiling), loc(tiling.cuts.front().first->getLoc()),
        outer(graph.getContext()), inner(graph.getContext()),
        count(StreamOp::getCount(tiling.units, tiling.tile, graph.getBounds().size())),
        start((Size::symbol(graph.getBounds().size()) - 1) * tiling.tile) {
    outer.setInsertionPointAfter(tiling.cuts.back().first);
    SmallVector<int64_t> bounds(graph.getBounds());
    bounds.append({llvm::divideCeilSigned(graph.bound(tiling.units), tiling.tile), tiling.tile});
    body = GraphOp::create(inner, loc, TypeRange(), ValueRange(),
                           {inner.getNamedAttr("version", graph.getVersionAttr()),
                            inner.getNamedAttr("bounds", inner.getDenseI64ArrayAttr(bounds)),
                            inner.getNamedAttr("device", inner.getStringAttr(graph.getDevice()))});
    inner.setInsertionPointToEnd(&body.getRegion().emplaceBlock());
  }

  StreamOp run(function_ref<void(Value)> erased) {
    for (const auto &[op, cut] : tiling.cuts)
      cut.nest ? copyNest(cut) : copyCall(cut);
    for (auto [value, target] : writes)
      WriteOp::create(inner, loc, value, target);
    EndForwardOp::create(inner, loc, ValueRange());
    StreamOp stream = createStream();

    for (auto [result, made] : llvm::zip_equal(results, stream.getResults())) {
      Value storage = made;
      if (Type type = getElementTypeOrSelf(result.whole); type != getElementTypeOrSelf(made))
        storage = convertAndAdd(outer, loc, made, type, {});
      replaceStorage(outer, result.whole, storage);
    }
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

private:
  /// An operand or a result of the stream, and the body's input for it.
  struct Edge {
    Value whole;
    Layout layout;
    int dim;
    InputOp input;
  };

  Size shrink(const Size &whole) const { return *whole.divideExactly(tiling.units) * count; }

  InputOp addInput(Layout layout, int dim, Type element) {
    if (dim >= 0)
      layout.sizes[dim] = shrink(layout.sizes[dim]);
    layout.offset = 0;
    OpBuilder top = OpBuilder::atBlockBegin(body.getBody());
    return InputOp::create(top, loc, getTensorType(layout, element), 0, layout);
  }

  Value getOperand(Value storage, const Layout &layout, int dim) {
    for (const Edge &edge : operands)
      if (edge.whole == storage && edge.layout == layout && edge.dim == dim)
        return edge.input->getResult(0);
    operands.push_back(
        {storage, layout, dim, addInput(layout, dim, getElementTypeOrSelf(storage))});
    return operands.back().input;
  }

  /// A storage as its periods, the units of each and their elements. One period is left out.
  static Layout getUnitLayout(const Access &access, const Size &units, const Size &unit) {
    Size periods = *getLayout(access.storage).getSpan().divideExactly(access.getPeriod());
    return periods == 1 ? Layout::contiguous({units, unit})
                        : Layout::contiguous({periods, units, unit});
  }
  Size getUnit(const Access &access) const {
    return *access.getPeriod().divideExactly(tiling.units);
  }

  /// The layout of `access` in a storage that holds one tile, and nothing between its periods.
  Layout compact(const Access &access) const {
    Layout layout = access.layout;
    Size period = access.getPeriod();
    for (auto [dim, stride] : llvm::enumerate(layout.strides))
      if (std::cmp_not_equal(dim, access.dim) && stride.divideExactly(period))
        stride = shrink(stride);
    if (!access.isOutermost()) {
      Size within = layout.offset.divide(period).second;
      layout.offset = shrink(layout.offset - within) + within;
    }
    layout.sizes[access.dim] = shrink(layout.sizes[access.dim]);
    return layout;
  }

  /// The storage in the body that `access` reads, and its layout there.
  std::pair<Value, Layout> locate(const Access &access) {
    if (Value tile = tiles.lookup(access.storage))
      return {tile, compact(access)};
    Layout layout = access.layout;
    if (access.dim >= 0 && layout.sizes[access.dim] != 1)
      layout.sizes[access.dim] = shrink(layout.sizes[access.dim]);
    if (access.getPeriod() == 0)
      return {getOperand(access.storage, getLayout(access.storage), -1), layout};
    // All that read a contiguous tile share one operand, so that they can still fuse.
    if (access.isOutermost())
      return {getOperand(access.storage, getUnitLayout(access, tiling.units, getUnit(access)), 0),
              layout};
    layout.offset = 0;
    return {getOperand(access.storage, access.layout, access.dim), layout};
  }

  InputOp addResult(Value whole, const Layout &layout, int dim, Type element) {
    results.push_back({whole, layout, dim, addInput(layout, dim, element)});
    return results.back().input;
  }

  InputOp addSum(const Access &write) {
    return addResult(write.storage, getLayout(write.storage), -1,
                     getSumType(getElementTypeOrSelf(write.storage)));
  }

  /// Makes `made` stand for `write` in the body, and hands it out if it is read outside.
  void define(const Access &write, Value made, Combiner combiner = Combiner::Add) {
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
    Layout whole = getUnitLayout(write, tiling.units, getUnit(write));
    Value target = addResult(write.storage, whole, static_cast<int>(whole.sizes.size()) - 2,
                             getElementTypeOrSelf(made));
    Value source = viewAs(inner, made, getUnitLayout(write, count, getUnit(write)));
    // What must be copied goes at once. The rest is made in place, and a write would stop fusion.
    auto call = made.getDefiningOp<CallOp>();
    if (call && call.allocatesResults())
      WriteOp::create(inner, loc, source, target);
    else
      writes.emplace_back(source, target);
  }

  void copyNest(const Cut &cut) {
    Nest nest = *cut.nest;
    Size step = *cut.extent.divideExactly(tiling.units);
    nest.extents[cut.loop] = step * count;
    SmallVector<Value> inputs;
    const Access *read = cut.reads.data();
    for (Nest::Node &node : nest.nodes) {
      if (node.kind == Kind::Load) {
        auto [storage, layout] = locate(*read++);
        node.id = static_cast<int>(llvm::find(inputs, storage) - inputs.begin());
        if (std::cmp_equal(node.id, inputs.size()))
          inputs.push_back(storage);
        node.at = {layout.strides, layout.offset};
      } else if (node.isIndexed()) {
        // Indices and random numbers count from the start of the whole tensor.
        node.at.offset += start * step * node.at.coefficients[cut.loop];
      }
    }
    std::vector<Layout> layouts;
    for (auto [store, write] : llvm::zip_equal(nest.stores, cut.writes)) {
      bool isSum = write.getPeriod() == 0;
      store.buffer = static_cast<int>(layouts.size());
      layouts.push_back(isSum ? getLayout(write.storage)
                              : getUnitLayout(write, count, getUnit(write)));
      if (!isSum)
        store.at.coefficients = compact(write).strides;
    }
    KernelOp kernel = nest.build(
        inner, cut.op->getLoc(), [&](int id) { return inputs[id]; },
        [&](int id) { return layouts[id]; });
    for (auto [store, write, made] :
         llvm::zip_equal(nest.stores, cut.writes, kernel.getResults())) {
      const Nest::Node &stored = nest.nodes[store.node];
      define(write, made,
             stored.kind == Kind::Reduce ? static_cast<Combiner>(stored.id) : Combiner::Add);
    }
  }

  /// The share of one tile in an amount for the whole call, of which `fixed` does not shrink.
  SizeAttr getShare(SizeAttr whole, const Size &fixed) {
    int64_t all = graph.bound(whole.getValue()), least = std::min(graph.bound(fixed), all);
    int64_t each = llvm::divideCeilSigned(all - least, graph.bound(tiling.units));
    return SizeAttr::get(graph.getContext(), least + each * tiling.tile);
  }

  /// The rule for one tile of a call, whose pieces do a share of the work.
  RuleAttr getShare(RuleAttr whole) {
    return cast<RuleAttr>(whole.replace([&](PieceAttr piece) {
      return std::pair(PieceAttr::get(graph.getContext(), piece.getCallee(),
                                      getShare(piece.getFlops(), 0), piece.getWorkspace(),
                                      piece.getRounds()),
                       WalkResult::skip());
    }));
  }

  void usePiece(CallOp call, const Cut &cut) {
    auto arguments = llvm::to_vector(call.getArgumentsAttr());
    arguments.push_back(
        SizeAttr::get(graph.getContext(), start * *cut.extent.divideExactly(tiling.units)));
    call.setArgumentsAttr(inner.getArrayAttr(arguments));
    call.setCalleeAttr(cut.getPiece().getCallee());
    call.setFlopsAttr(cut.getPiece().getFlops());
    call.setWorkspaceAttr(cut.getPiece().getWorkspace());
  }

  void copyCall(const Cut &cut) {
    SmallVector<Value> inputs;
    auto whole = cast<CallOp>(cut.op);
    RuleAttr rule = whole.describe();
    for (auto [operand, read] : llvm::enumerate(cut.reads)) {
      auto [storage, layout] = locate(read);
      bool needsDense = rule.getDense() && llvm::is_contained(rule.getDense().asArrayRef(),
                                                              static_cast<int32_t>(operand));
      inputs.push_back(needsDense ? closeGaps(inner, loc, storage, layout, read.layout)
                                  : viewAs(inner, storage, layout));
    }
    const Access &first = cut.writes[0];
    Type element = getElementTypeOrSelf(first.storage);
    bool addsInPlace = tiling.innerLimit == 0 && rule.addsProducts() && first.getPeriod() == 0 &&
                       canAddInPlace(element, *getDevice(graph));
    if (addsInPlace)
      inputs.insert(inputs.begin(), addSum(first));

    auto call = cast<CallOp>(inner.clone(*whole));
    call.getInputsMutable().assign(inputs);
    SmallVector<Attribute> layouts;
    for (auto [write, made] : llvm::zip_equal(cut.writes, call.getResults())) {
      Layout layout = write.getPeriod() == 0 ? write.layout : compact(write);
      layouts.push_back(LayoutAttr::get(graph.getContext(), layout));
      made.setType(getTensorType(layout, getElementTypeOrSelf(addsInPlace ? inputs[0] : made)));
    }
    call.setLayoutsAttr(inner.getArrayAttr(layouts));
    if (cut.getPiece())
      usePiece(call, cut);
    if (call.getFlopsAttr())
      call.setFlopsAttr(getShare(call.getFlopsAttr(), 0));
    if (SizeAttr workspace = call.getWorkspaceAttr()) {
      SizeAttr fixed = cut.factor.getFixed();
      call.setWorkspaceAttr(getShare(workspace, (fixed ? fixed : workspace).getValue()));
    }
    // An inner loop needs the call's factors, but a piece would no longer know where it lies.
    call.setRuleAttr(tiling.innerLimit == 0 || cut.getPiece()
                         ? rule.onlyForPricing()
                         : getShare(rule.resize(rule.getFactors())));
    if (!addsInPlace) {
      for (auto [write, made] : llvm::zip_equal(cut.writes, call.getResults()))
        define(write, made);
      return;
    }
    call.setCalleeAttr(rule.getAdding());
    call.removeArgumentsAttr();
    call.setInPlace(true);
    writes.emplace_back(call.getResult(0), inputs[0]);
  }

  StreamOp createStream() {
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
    auto stream = StreamOp::create(outer, loc, types, inputs, ValueRange(), tiling.units,
                                   tiling.tile, dims, outer.getArrayAttr(layouts), 0);
    stream.getRegion().emplaceBlock().push_back(body);
    return stream;
  }

  /// Moves the ops from `first` up to `stream` that need its results to just before `end`.
  static void delayReaders(Operation *first, StreamOp stream, Operation *end) {
    DenseSet<Operation *> late;
    for (Operation *op = stream; op != end; op = op->getNextNode())
      late.insert(op);
    bool delaysEffects = false;
    for (Operation &op : llvm::make_early_inc_range(
             llvm::make_range(first->getIterator(), stream->getIterator()))) {
      auto isLate = [&](Value operand) { return late.contains(operand.getDefiningOp()); };
      if (llvm::none_of(op.getOperands(), isLate) && !(delaysEffects && keepsOrder(&op)))
        continue;
      late.insert(&op);
      delaysEffects |= keepsOrder(&op);
      op.moveBefore(end);
    }
  }

  GraphOp graph, body;
  const Tiling &tiling;
  Location loc;
  OpBuilder outer, inner;
  Size count, start; // The units in the current tile, and before it.
  std::vector<Edge> operands, results;
  DenseMap<Value, Value> tiles;
  SmallVector<std::pair<Value, Value>> writes; // These writes will end the body.
};

} // namespace

void tide::eraseWithViews(Operation *op) {
  while (!op->use_empty())
    eraseWithViews(*op->user_begin());
  op->erase();
}

StreamOp tide::outline(GraphOp graph, const Tiling &tiling, function_ref<void(Value)> erased) {
  return Outliner(graph, tiling).run(erased);
}
