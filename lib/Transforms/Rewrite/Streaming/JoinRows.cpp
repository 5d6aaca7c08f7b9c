//===- JoinRows.cpp - Give each op around a product one loop over rows ----===//
//
// The rows spread from a product's large matrices to every op that makes or
// reads a large storage by rows, and on to the statistics of each row. An op is
// changed only if something keeps its loops over the rows apart: an operand that
// is not laid out row by row, or a reduction over more than one row.
//
//===----------------------------------------------------------------------===//

#include "Cut.h"
#include "Large.h"
#include "Rows.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

using Dims = SmallVector<unsigned, 4>;

/// A storage whose rows are known, and how large the matrix is that they come from.
struct Anchor {
  Size width;
  int64_t matrixElements = 0, matrixRows = 0;
};

/// One of an op's accesses, seen from the op's loops over rows.
class RowAccess {
public:
  /// `layout` has a size and a stride for each loop. `rowDims` are those over rows, outermost
  /// first.
  RowAccess(Layout layout, const Dims &rowDims) : layout(std::move(layout)), rowDims(rowDims) {
    for (auto [dim, size, stride] : llvm::enumerate(this->layout.sizes, this->layout.strides))
      if (size != 1 && stride != 0 && !llvm::is_contained(rowDims, dim))
        innerDims.push_back(dim);
  }

  bool isShared() const {
    return llvm::all_of(rowDims, [&](unsigned dim) { return layout.strides[dim] == 0; });
  }
  const Size &getWidth() const { return layout.strides[rowDims.back()]; }
  Size getCount() const { return product(pick(layout.sizes, rowDims)); }
  Size getElements() const { return getCount() * product(pick(layout.sizes, innerDims)); }

  /// The rows of `storage` that it walks, if it stays within each.
  std::optional<Window> findWindow(Value storage) const {
    std::optional<Size> total = getLayout(storage).getSpan().divideExactly(getWidth());
    auto [firstRow, reach] = layout.offset.divide(getWidth());
    if (!total || !Size(0).isAtMost(reach))
      return std::nullopt;
    for (unsigned dim : innerDims)
      reach += (layout.sizes[dim] - 1) * layout.strides[dim];
    Layout rows{.sizes = pick(layout.sizes, rowDims), .offset = firstRow};
    for (unsigned dim : rowDims)
      rows.strides.push_back(layout.strides[dim].divideExactly(getWidth()).value_or(0));
    if (!(reach + 1).isAtMost(getWidth()) || llvm::is_contained(rows.strides, Size(0)))
      return std::nullopt;
    return Window::get(*total, rows);
  }
  bool isRowByRow(Value storage) const {
    std::optional<Window> window = findWindow(storage);
    return window && window->isWhole();
  }

  /// The loops of a dense copy, and the access as those walk it.
  Layout getSource() const {
    Dims order = getOrder();
    return {pick(layout.sizes, order), pick(layout.strides, order), layout.offset};
  }
  /// The strides by which the op's own loops walk that copy.
  Sizes getDenseStrides() const {
    Sizes strides(layout.sizes.size(), 0);
    for (auto [dim, stride] : llvm::zip(getOrder(), Layout::contiguous(getSource().sizes).strides))
      strides[dim] = stride;
    return strides;
  }
  size_t getNumRowDims() const { return rowDims.size(); }

private:
  static Sizes pick(const Sizes &sizes, const Dims &dims) {
    return llvm::map_to_vector<4>(dims, [&](unsigned dim) { return sizes[dim]; });
  }
  Dims getOrder() const {
    return llvm::to_vector<4>(llvm::concat<const unsigned>(rowDims, innerDims));
  }

  Layout layout;
  Dims rowDims, innerDims;
};

/// The nest that copies what `node` gives over the loops of `source` into a dense storage.
Nest makeCopy(Nest::Node node, const Layout &source) {
  Nest nest{.extents = source.sizes};
  node.at = {source.strides, source.offset};
  node.id = node.kind == Kind::Load ? 0 : node.id;
  int value = nest.append(std::move(node));
  nest.stores.push_back({0, value, {Layout::contiguous(source.sizes).strides, 0}});
  return nest;
}

/// Makes the loops `rowDims`, which every access walks as one, the nest's first.
void joinLoops(Nest &nest, const Dims &rowDims) {
  Size count = 1;
  for (unsigned dim : rowDims)
    count *= nest.extents[dim];
  nest.extents[rowDims.back()] = count;
  Dims order = {rowDims.back()};
  for (unsigned dim : llvm::seq(nest.getRank()))
    if (!llvm::is_contained(rowDims, dim))
      order.push_back(dim);
  nest.permute(order);
}

/// Spreads the rows from the products outwards, and rewrites each op as it reaches it.
class RowJoiner {
public:
  RowJoiner(GraphOp graph, int64_t limit) : graph(graph), limit(limit) {}

  Rows run() {
    for (CallOp call : graph.getOps<CallOp>())
      if (isProduct(call))
        for (Value matrix : llvm::concat<Value>(call.getInputs(), call.getResults()))
          addMatrix(matrix);
    while (!pending.empty()) {
      Value storage = pending.pop_back_val();
      if (replaced.contains(storage.getDefiningOp()))
        continue;
      SmallVector<Operation *> ops = getReaders(storage);
      // The maker goes last, since it may be replaced, and `storage` with it.
      if (isLarge(storage))
        ops.push_back(storage.getDefiningOp());
      for (Operation *op : ops)
        visit(op, storage);
    }
    return std::move(rows);
  }

private:
  bool isLarge(Value storage) { return countElements(graph, storage) > limit; }
  bool isSmall(const Size &elements) {
    return graph.bound(elements) <= anchor.matrixElements / kSmallerBy;
  }

  void addMatrix(Value matrix) {
    Value storage = getStorage(matrix);
    const Layout &layout = getLayout(matrix);
    std::optional<SmallVector<unsigned>> order = layout.getDenseOrder();
    if (order && order->size() == 2 && layout.getSpan() == getLayout(storage).getSpan() &&
        isLarge(storage)) {
      anchor.matrixElements = countElements(graph, storage);
      anchor.matrixRows = graph.bound(layout.sizes[order->back()]);
      add(storage, layout.sizes[order->front()]);
    }
  }

  void add(Value storage, const Size &width) {
    if (!isa<InputOp, TangentOp>(storage.getDefiningOp()) &&
        anchors.try_emplace(storage, Anchor{width, anchor.matrixElements, anchor.matrixRows})
            .second)
      pending.push_back(storage);
  }

  /// The dimensions of `layout` that step over whole rows of the anchor, outermost first.
  Dims findRowDims(const Layout &layout) {
    Dims dims;
    for (auto [dim, size, stride] : llvm::enumerate(layout.sizes, layout.strides))
      if (size != 1 && stride != 0 && stride.divideExactly(anchor.width))
        dims.push_back(dim);
    std::ranges::stable_sort(dims, std::greater(),
                             [&](unsigned dim) { return graph.bound(layout.strides[dim]); });
    return dims;
  }

  void visit(Operation *op, Value storage) {
    if (rows.ops.contains(op) || rows.slices.contains(op) || rows.pads.contains(op) ||
        replaced.contains(op) || helpers.contains(op) ||
        llvm::any_of(op->getOperands(), isReinterpreted))
      return;
    anchor = anchors.at(storage);
    if (auto pad = dyn_cast<PadOp>(op)) {
      if (pad == storage.getDefiningOp())
        visitPad(pad);
    } else if (auto call = dyn_cast<CallOp>(op)) {
      if (!isProduct(call) && call.canRunInPieces())
        visitCall(call, storage);
    } else if (Nest::describes(op)) {
      visitNest(op, storage);
    }
  }

  void visitPad(PadOp pad) {
    const Layout &whole = pad.getLayout(), &source = getLayout(pad.getSource());
    Dims dims = findRowDims(whole);
    if (dims.empty() || !RowAccess(whole, dims).isRowByRow(pad))
      return;
    RowPad found;
    Size stride = anchor.width;
    for (unsigned dim : llvm::reverse(dims)) {
      if (source.sizes[dim] != 1 && source.strides[dim] != stride)
        return;
      stride *= source.sizes[dim];
    }
    for (auto [dim, size] : llvm::enumerate(whole.sizes))
      if (!llvm::is_contained(dims, dim) &&
          (size != source.sizes[dim] || (size != 1 && source.strides[dim] != whole.strides[dim])))
        return;
    Value storage = getStorage(pad.getSource());
    if (source.offset != 0 || getLayout(storage).getSpan() != stride)
      return;
    for (unsigned dim : dims) {
      found.sizes.push_back(whole.sizes[dim]);
      found.low.push_back(pad.getLow()[dim]);
      found.sourceSizes.push_back(source.sizes[dim]);
    }
    rows.pads[pad] = std::move(found);
    add(storage, anchor.width);
  }

  /// Whether an operand that is not laid out row by row may be copied so that it is.
  bool canCopy(const RowAccess &access, Value storage) {
    if (isSmall(access.getElements()))
      return true;
    std::optional<Window> window = access.findWindow(storage);
    // A part of a stack of such matrices is no slice of one.
    return window && graph.bound(window->total) <= anchor.matrixRows &&
           graph.bound(window->total) / kSmallerBy <= graph.bound(window->getCount());
  }

  /// `storage` is null unless `node` is a load.
  Value copy(OpBuilder &builder, Location loc, const Nest::Node &node, const RowAccess &access,
             Value storage) {
    Layout source = access.getSource();
    Value dense = makeCopy(node, source)
                      .build(
                          builder, loc, [&](int) { return storage; },
                          [&](int) { return Layout::contiguous(source.sizes); })
                      .getResult(0);
    helpers.insert(dense.getDefiningOp());
    std::optional<Window> window = storage ? access.findWindow(storage) : std::nullopt;
    if (window && !isSmall(access.getElements())) {
      auto inner = static_cast<ptrdiff_t>(access.getNumRowDims()) - 1;
      source.sizes.erase(source.sizes.begin(), source.sizes.begin() + inner);
      source.strides.erase(source.strides.begin(), source.strides.begin() + inner);
      source.sizes[0] = window->total;
      source.offset = source.offset.divide(access.getWidth()).second;
      rows.slices[dense.getDefiningOp()] = {*window, makeCopy(node, source)};
      add(storage, access.getWidth());
    }
    return dense;
  }

  /// Records that `op` works row by row, and follows its rows to its neighbours.
  void record(Operation *op, RowOp found, ArrayRef<Value> byRows) {
    for (Value storage : byRows) {
      Size span = getLayout(storage).getSpan();
      if (isLarge(storage) || (storage.getDefiningOp() == op && isSmall(span)))
        add(storage, *span.divideExactly(found.count));
    }
    rows.ops[op] = std::move(found);
  }

  void replace(OpBuilder &builder, Operation *old, ValueRange results) {
    for (auto [from, to] : llvm::zip_equal(old->getResults(), results))
      replaceStorage(builder, from, to);
    replaced.insert(old);
  }

  /// The access of `nest` to `storage`, with a size and a stride for each loop.
  static Layout locate(Operation *op, const Nest &nest, Value storage) {
    Linear at = findAccess(op, nest, storage).value_or(Linear());
    return {Sizes(ArrayRef(nest.extents).take_front(at.coefficients.size())), at.coefficients,
            at.offset};
  }

  void visitNest(Operation *op, Value anchored) {
    Nest nest = Nest::read(op);
    Dims dims = findRowDims(locate(op, nest, anchored));
    if (dims.empty())
      return;
    auto see = [&](const Linear &at) {
      return RowAccess({nest.extents, at.coefficients, at.offset}, dims);
    };
    SmallVector<Value> inputs = llvm::map_to_vector(op->getOperands(), getStorage);
    SmallVector<Nest::Node *> irregular;
    for (Nest::Node &node : nest.nodes) {
      if (!node.isIndexed() || see(node.at).isShared())
        continue;
      Value storage = node.kind == Kind::Load ? inputs[node.id] : Value();
      if (!node.operands.empty())
        return;
      if (storage && see(node.at).isRowByRow(storage))
        continue;
      if (storage ? !canCopy(see(node.at), storage) : !isSmall(see(node.at).getElements()))
        return;
      irregular.push_back(&node);
    }
    SmallVector<Layout, 2> layouts = llvm::map_to_vector<2>(op->getResults(), getLayout);
    std::optional<Nest> across;
    if (llvm::any_of(dims, [&](unsigned dim) { return nest.isReduced(dim); })) {
      across = splitReduction(nest, dims, layouts[0]);
      if (!across)
        return;
    } else if (!llvm::all_of(nest.stores, [&](const Nest::Store &store) {
                 return see(store.at).isRowByRow(op->getResult(store.buffer));
               })) {
      return;
    }

    OpBuilder builder(op);
    for (Nest::Node *node : irregular) {
      RowAccess access = see(node->at);
      Value storage = node->kind == Kind::Load ? inputs[node->id] : Value();
      inputs.push_back(copy(builder, op->getLoc(), *node, access, storage));
      *node = {.kind = Kind::Load,
               .type = node->type,
               .id = static_cast<int>(inputs.size()) - 1,
               .at = {access.getDenseStrides(), 0}};
    }
    joinLoops(nest, dims);
    if (across || !irregular.empty()) {
      KernelOp joined = nest.build(
          builder, op->getLoc(), [&](int id) { return inputs[id]; },
          [&](int id) { return layouts[id]; });
      KernelOp last =
          !across ? joined
                  : across->build(
                        builder, op->getLoc(), [&](int) -> Value { return joined.getResult(0); },
                        [&](int) { return getLayout(op->getResult(0)); });
      helpers.insert(last);
      if (Attribute mark = op->getDiscardableAttr(kWidened))
        last->setDiscardableAttr(kWidened, mark);
      replace(builder, op, last.getResults());
      op = joined;
      nest = Nest::read(joined);
    }
    SmallVector<Value> byRows(op->getResults());
    for (const Nest::Node &node : nest.nodes)
      if (node.kind == Kind::Load && node.at.coefficients[0] != 0)
        byRows.push_back(getStorage(op->getOperand(node.id)));
    record(op, {nest.extents[0], nest}, byRows);
  }

  /// Makes `nest` reduce each row alone, into a storage whose `layout` it sets. Returns the nest
  /// that goes on to reduce across the rows, unless that would be all of the work.
  std::optional<Nest> splitReduction(Nest &nest, const Dims &rowDims, Layout &layout) {
    auto isReduce = [](const Nest::Node &node) { return node.kind == Kind::Reduce; };
    if (nest.stores.size() != 1 || !isReduce(nest.nodes[nest.stores[0].node]) ||
        llvm::count_if(nest.nodes, isReduce) != 1)
      return std::nullopt;
    Dims kept = rowDims;
    for (unsigned dim : llvm::seq(nest.getRank()))
      if (!nest.isReduced(dim) && !llvm::is_contained(rowDims, dim))
        kept.push_back(dim);
    Nest across{.extents = nest.extents, .reduced = nest.reduced, .stores = nest.stores};
    across.permute(kept);
    Size elements = product(across.extents);
    if (!isSmall(elements) || elements == product(nest.extents))
      return std::nullopt;

    layout = Layout::contiguous(across.extents);
    Nest::Node total = nest.nodes[nest.stores[0].node];
    NestBuilder b(graph.getContext(), across);
    across.stores[0].node =
        b.reduce(static_cast<Combiner>(total.id), b.load(0, total.type, {layout.strides, 0}));
    nest.stores[0].at = {Sizes(nest.getRank(), 0), 0};
    for (auto [dim, stride] : llvm::zip_equal(kept, layout.strides)) {
      nest.stores[0].at.coefficients[dim] = stride;
      nest.reduced &= ~(DimSet{1} << dim);
    }
    return across;
  }

  /// For each operand and result of `call`, the dimensions that follow those of its `anchored`
  /// tensor's rows. `loops` gets the call's loops over those rows.
  std::optional<SmallVector<Dims>> findCallDims(CallOp call, ArrayRef<Value> tensors,
                                                size_t anchored, Dims &loops) {
    ArrayRef<FactorAttr> all = call.describe().getFactors();
    SmallVector<Dims> dims(tensors.size());
    for (unsigned rowDim : findRowDims(getLayout(tensors[anchored]))) {
      const auto *loop = llvm::find_if(all, [&](FactorAttr each) {
        return !each.getSlide() && std::cmp_equal(each.getDims()[anchored], rowDim);
      });
      if (loop == all.end())
        return std::nullopt;
      loops.push_back(loop - all.begin());
      for (auto [own, dim] : llvm::zip_equal(dims, loop->getDims().asArrayRef()))
        if (dim >= 0)
          own.push_back(dim);
    }
    auto isPartial = [&](const Dims &own) { return !own.empty() && own.size() != loops.size(); };
    if (loops.empty() || llvm::any_of(dims, isPartial))
      return std::nullopt;
    return dims;
  }

  /// A call keeps the ranks of its tensors, so that its arguments keep their meaning. All the rows
  /// move to the last of their dimensions, and the others get the size one.
  void visitCall(CallOp call, Value anchored) {
    SmallVector<Value> tensors = call.getTensors();
    size_t position =
        llvm::find_if(tensors, [&](Value each) { return getStorage(each) == anchored; }) -
        tensors.begin();
    Dims loops;
    std::optional<SmallVector<Dims>> dims = findCallDims(call, tensors, position, loops);
    if (!dims)
      return;
    for (auto [tensor, own] : llvm::zip_equal(tensors, *dims)) {
      bool isResult = tensor.getDefiningOp() == call;
      if (own.empty() ? !isResult
                      : RowAccess(getLayout(tensor), own).isRowByRow(getStorage(tensor)))
        continue;
      if (isResult || !holdsScalars(tensor) ||
          !canCopy(RowAccess(getLayout(tensor), own), getStorage(tensor)))
        return;
    }

    OpBuilder builder(call);
    RowOp found{.count = RowAccess(getLayout(tensors[position]), (*dims)[position]).getCount()};
    SmallVector<Value> inputs, byRows;
    std::vector<Layout> layouts;
    for (auto [tensor, own] : llvm::zip_equal(tensors, *dims)) {
      found.dims.push_back(own.empty() ? -1 : static_cast<int32_t>(own.back()));
      if (own.empty()) {
        inputs.push_back(tensor);
        continue;
      }
      Value storage = getStorage(tensor);
      Layout layout = getLayout(tensor);
      if (RowAccess access(layout, own); !access.isRowByRow(storage)) {
        Nest::Node load{.kind = Kind::Load, .type = getElementTypeOrSelf(tensor)};
        storage = copy(builder, call.getLoc(), load, access, storage);
        layout = {layout.sizes, access.getDenseStrides(), 0};
      }
      for (unsigned dim : own)
        layout.sizes[dim] = dim == own.back() ? found.count : 1;
      if (tensor.getDefiningOp() == call) {
        layouts.push_back(layout);
      } else {
        inputs.push_back(viewAs(builder, storage, layout));
        byRows.push_back(storage);
      }
    }
    CallOp joined = cloneCall(builder, call, inputs, layouts);
    SmallVector<FactorAttr> factors;
    for (auto [loop, factor] : llvm::enumerate(call.describe().getFactors()))
      if (loop == loops.back() || !llvm::is_contained(loops, loop))
        factors.push_back(factor);
    joined.setRuleAttr(call.describe().resize(factors));
    replace(builder, call, joined.getResults());
    llvm::append_range(byRows, joined.getResults());
    record(joined, std::move(found), byRows);
  }

  GraphOp graph;
  int64_t limit;
  Rows rows;
  DenseMap<Value, Anchor> anchors;
  Anchor anchor; ///< That of the storage whose neighbours are being visited.
  SmallVector<Value> pending;
  DenseSet<Operation *> replaced; ///< They are dead, and stay until the caller erases dead ops.
  DenseSet<Operation *> helpers;  ///< The ops made here. To rewrite those too would never end.
};

} // namespace

Rows tide::joinRows(GraphOp graph, int64_t limit) { return RowJoiner(graph, limit).run(); }
