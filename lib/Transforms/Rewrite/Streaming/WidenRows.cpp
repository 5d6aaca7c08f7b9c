//===- WidenRows.cpp - Run the ops behind a slice on all the rows ---------===//
//
// Each storage behind a slice gets a twin that has all the rows of the matrix,
// and agrees with it on those of the slice:
//
//   matrix  |a b c d|e f g h|
//   slice   |a b c|e f g|        its twin is the matrix
//   result  |A B C|E F G|        its twin is |A B C ?|E F G ?|
//
// Only ops that treat rows apart get twins, so the extra rows reach nothing
// else. A reader that stays narrow picks its rows from the twin. A pad, which is
// a slice's backward, puts zeros in the extra rows of its source's twin.
//
//===----------------------------------------------------------------------===//

#include "Large.h"
#include "Rows.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

/// How far a twin's operands are followed back, before they are copied instead.
constexpr int kMaxDepth = 64;

Size getWidth(Value storage, const Size &rows) {
  return *getLayout(storage).getSpan().divideExactly(rows);
}

/// The node that tells whether the first loops of `b`'s nest are within `window`.
int isInWindow(NestBuilder &b, const Window &window) {
  std::optional<int> inside;
  for (auto [dim, low, size] : llvm::enumerate(window.low, window.rows.sizes))
    inside = b.conjoin(inside, b.isWithin(dim, low, size));
  return *inside;
}

Sizes append(Sizes sizes, const Size &last) {
  sizes.push_back(last);
  return sizes;
}

/// A twin of `narrow` whose extra rows repeat the first, so that they are valid as indices too.
Value spread(OpBuilder &builder, Value narrow, const Window &window) {
  Size width = getWidth(narrow, window.getCount());
  Layout wide = Layout::contiguous(append(window.outer, width));
  Linear at{Layout::contiguous(append(window.rows.sizes, width)).strides, 0};
  for (auto [low, stride] : llvm::zip(window.low, at.coefficients))
    at.offset = at.offset - low * stride;
  Nest nest{.extents = wide.sizes};
  NestBuilder b(builder.getContext(), nest);
  Type type = getElementTypeOrSelf(narrow);
  int inside = isInWindow(b, window), own = b.load(0, type, at, inside);
  int first = b.load(0, type, {append(Sizes(window.low.size(), 0), 1), 0});
  b.store(0, b.apply<arith::SelectOp>(type, {inside, own, first}), {wide.strides, 0});
  return b.createKernel(builder, narrow.getLoc(), {narrow}, wide);
}

/// The rows of `window` in `twin`, laid out as `narrow` is.
Value pick(OpBuilder &builder, Value twin, const Window &window, Value narrow) {
  Size width = getWidth(twin, window.total);
  Nest nest{.extents = append(window.rows.sizes, width)};
  Linear at{{}, window.rows.offset * width};
  for (const Size &stride : window.rows.strides)
    at.coefficients.push_back(stride * width);
  at.coefficients.push_back(1);
  NestBuilder b(builder.getContext(), nest);
  b.store(0, b.load(0, getElementTypeOrSelf(twin), at),
          {Layout::contiguous(nest.extents).strides, 0});
  return b.createKernel(builder, narrow.getLoc(), {twin}, getLayout(narrow));
}

/// `twin` with zeros outside `window`. The mask is a tensor, so that one loop walks all the rows.
Value zeroOutside(OpBuilder &builder, Value twin, const Window &window) {
  Layout box = Layout::contiguous(window.outer);
  Nest masking{.extents = box.sizes};
  NestBuilder m(builder.getContext(), masking);
  m.store(0, isInWindow(m, window), {box.strides, 0});
  Value mask = m.createKernel(builder, twin.getLoc(), {}, box);

  Layout matrix = Layout::contiguous({window.total, getWidth(twin, window.total)});
  Nest nest{.extents = matrix.sizes};
  NestBuilder b(builder.getContext(), nest);
  Type type = getElementTypeOrSelf(twin);
  int inside = b.load(1, builder.getI1Type(), {{1, 0}, 0});
  int value = b.load(0, type, {matrix.strides, 0}), zero = b.constant(builder.getZeroAttr(type));
  b.store(0, b.apply<arith::SelectOp>(type, {inside, value, zero}), {matrix.strides, 0});
  return b.createKernel(builder, twin.getLoc(), {twin, mask}, matrix);
}

/// Where the source of `pad` lies, if its result lies in `window`.
std::optional<Window> findSourceWindow(const RowPad &pad, const Window &window) {
  Layout rows{.sizes = pad.sourceSizes, .strides = pad.sizes, .offset = window.rows.offset};
  size_t next = window.rows.sizes.size();
  Size left = 1, stride;
  for (size_t dim = pad.sizes.size(); dim-- > 0;) {
    if (left == 1 && next > 0) {
      left = window.rows.sizes[--next];
      stride = window.rows.strides[next];
    }
    std::optional<Size> rest = left.divideExactly(pad.sizes[dim]);
    if (!rest)
      return std::nullopt;
    rows.strides[dim] = stride;
    rows.offset += pad.low[dim] * stride;
    stride *= pad.sizes[dim];
    left = *rest;
  }
  return left == 1 && next == 0 ? Window::get(window.total, rows) : std::nullopt;
}

/// Makes the twins, and at the end points the readers of the narrow storages at them.
class Widener {
public:
  Widener(GraphOp graph, const Rows &rows, int64_t limit)
      : graph(graph), rows(rows), limit(limit) {}

  void run() {
    std::vector<std::pair<Value, Window>> replacements;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*graph.getBody()))) {
      std::optional<Window> window = findWindow(op);
      if (!window || !widen(op, *window, 0))
        continue;
      for (Value result : op->getResults()) {
        replacements.emplace_back(result, *window);
        if (!window->isWhole())
          windows[result] = *window;
      }
    }
    for (auto &[narrow, window] : replacements) {
      OpBuilder builder(narrow.getDefiningOp());
      Value twin = findTwin(narrow, window);
      replaceStorage(builder, narrow,
                     window.isWhole() ? twin : pick(builder, twin, window, narrow));
    }
  }

private:
  /// The window that the results of `op` lie in, if they are to get twins.
  std::optional<Window> findWindow(Operation *op) {
    if (auto slice = rows.slices.find(op); slice != rows.slices.end())
      return slice->second.window;
    if (auto pad = rows.pads.find(op); pad != rows.pads.end()) {
      Size count = product(pad->second.sizes);
      return Window::get(count, Layout::contiguous({count}));
    }
    if (auto found = rows.ops.find(op); found != rows.ops.end())
      for (Value read : getStoragesRead(op))
        if (auto window = windows.find(read);
            window != windows.end() && window->second.getCount() == found->second.count)
          return window->second;
    return std::nullopt;
  }

  Value findTwin(Value storage, const Window &window) {
    for (auto &[its, twin] : twins.lookup(storage))
      if (its == window)
        return twin;
    return {};
  }

  /// A large storage gets its twin from its maker if it can, so that neither need exist whole.
  Value getTwin(OpBuilder &builder, Value storage, const Window &window, int depth) {
    if (window.isWhole())
      return storage;
    if (!findTwin(storage, window) && countElements(graph, storage) > limit && depth < kMaxDepth)
      widen(storage.getDefiningOp(), window, depth + 1);
    Value twin = findTwin(storage, window);
    numCostly += (twin ? costly.contains(twin) : countElements(graph, storage) > limit) ? 1 : 0;
    return twin ? twin : spread(builder, storage, window);
  }

  /// Puts the twins of the results of `op` just before it, if it treats the rows apart.
  bool widen(Operation *op, const Window &window, int depth) {
    OpBuilder builder(op);
    SmallVector<Value> made;
    int64_t numBefore = numCostly;
    if (auto slice = rows.slices.find(op); slice != rows.slices.end()) {
      if (slice->second.window == window)
        made = build(builder, op, slice->second.whole, op->getOperands());
    } else if (auto pad = rows.pads.find(op); pad != rows.pads.end()) {
      if (std::optional<Window> inner = findSourceWindow(pad->second, window);
          inner && isWorthWidening(*inner)) {
        Value twin = getTwin(builder, getStorage(op->getOperand(0)), *inner, depth);
        // A pad that is no slice's backward, as one of a concatenation, gains nothing.
        if (numCostly == numBefore)
          made = {*inner == window ? twin : zeroOutside(builder, twin, *inner)};
      }
    } else if (auto found = rows.ops.find(op);
               found != rows.ops.end() && found->second.count == window.getCount() &&
               llvm::all_of(llvm::concat<Value>(op->getOperands(), op->getResults()),
                            holdsScalars)) {
      made = found->second.nest
                 ? widenNest(builder, op, *found->second.nest, window, depth)
                 : widenCall(builder, cast<CallOp>(op), found->second, window, depth);
    }
    for (auto [result, twin] : llvm::zip(op->getResults(), made))
      twins[result].emplace_back(window, twin);
    if (numCostly != numBefore)
      costly.insert_range(made);
    return !made.empty();
  }

  bool isWorthWidening(const Window &window) {
    return !window.isWhole() &&
           graph.bound(window.total) / kSmallerBy <= graph.bound(window.getCount());
  }

  static SmallVector<Value> build(OpBuilder &builder, Operation *op, const Nest &nest,
                                  ValueRange inputs) {
    auto getResultLayout = [&](int buffer) {
      const Nest::Store &store = *llvm::find_if(
          nest.stores, [&](const Nest::Store &each) { return each.buffer == buffer; });
      return Layout::contiguous({nest.extents[0], store.at.coefficients[0]});
    };
    auto getInput = [&](int id) { return getStorage(inputs[id]); };
    return nest.build(builder, op->getLoc(), getInput, getResultLayout).getResults();
  }

  SmallVector<Value> widenNest(OpBuilder &builder, Operation *op, Nest nest, const Window &window,
                               int depth) {
    SmallVector<Value> inputs(op->getOperands());
    for (Nest::Node &node : nest.nodes) {
      if (node.kind != Kind::Load || node.at.coefficients[0] == 0)
        continue;
      inputs.push_back(getTwin(builder, getStorage(inputs[node.id]), window, depth));
      node.id = static_cast<int>(inputs.size()) - 1;
    }
    nest.extents[0] = window.total;
    return build(builder, op, nest, inputs);
  }

  SmallVector<Value> widenCall(OpBuilder &builder, CallOp call, const RowOp &found,
                               const Window &window, int depth) {
    SmallVector<Value> inputs;
    std::vector<Layout> layouts;
    for (auto [tensor, dim] :
         llvm::zip_equal(llvm::concat<Value>(call.getInputs(), call.getResults()), found.dims)) {
      Layout layout = getLayout(tensor);
      if (dim >= 0)
        layout.sizes[dim] = window.total;
      if (tensor.getDefiningOp() == call)
        layouts.push_back(layout);
      else
        inputs.push_back(
            dim < 0 ? tensor
                    : viewAs(builder, getTwin(builder, getStorage(tensor), window, depth), layout));
    }
    CallOp wide = cloneCall(builder, call, inputs, layouts);
    if (SizeAttr workspace = call.getWorkspaceAttr()) {
      int64_t each = llvm::divideCeilSigned(graph.bound(workspace.getValue()),
                                            std::max<int64_t>(graph.bound(found.count), 1)) *
                     std::llround(std::ceil(graph.getSkew(workspace.getValue(), found.count)));
      wide.setWorkspaceAttr(SizeAttr::get(graph.getContext(), each * graph.bound(window.total)));
    }
    return wide.getResults();
  }

  GraphOp graph;
  const Rows &rows;
  int64_t limit;
  DenseMap<Value, Window> windows; ///< Of the storages that descend from a slice.
  DenseMap<Value, SmallVector<std::pair<Window, Value>, 1>> twins;
  DenseSet<Value> costly; ///< The twins that need a whole copy of some large storage.
  int64_t numCostly = 0;  ///< How often such a copy or such a twin has been asked for.
};

} // namespace

void tide::widenRows(GraphOp graph, const Rows &rows, int64_t limit) {
  if (!rows.slices.empty() || !rows.pads.empty())
    Widener(graph, rows, limit).run();
}
