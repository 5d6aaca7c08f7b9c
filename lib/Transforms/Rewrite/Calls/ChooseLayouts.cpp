//===- ChooseLayouts.cpp - Give each call the layouts that suit it --------===//
//
// A library copies each operand that is not laid out as its kernel wants, as a
// convolution does unless the channels are innermost. That takes as much workspace
// as the activations. Generated code runs in any layout. So a call takes its
// preferred form, and its results keep their new layout through generated code:
//
//   copy -> convolution -> norm -> relu -> convolution -> copy
//
// A storage that has moved is read through translated views. Any other call, an
// output and a gradient read a copy in the layout that the graph gave.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "../Streaming/Cut.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_CHOOSELAYOUTSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Whether two layouts of the same sizes put their elements in the same order.
bool haveSameSteps(const Layout &a, const Layout &b) {
  return llvm::all_of(llvm::seq(a.sizes.size()), [&](size_t dim) {
    return a.sizes[dim] == 1 || a.strides[dim] == b.strides[dim];
  });
}

/// Dimensions that two layouts both keep together, as one.
struct Run {
  Size size, oldStride, newStride;
};

/// From the outermost.
SmallVector<Run> listRuns(const Layout &old, const Layout &moved, ArrayRef<unsigned> oldOrder) {
  SmallVector<Run> runs;
  for (unsigned dim : oldOrder) {
    if (!runs.empty() && moved.strides[dim] == runs.back().size * runs.back().newStride)
      runs.back().size *= old.sizes[dim];
    else
      runs.push_back({old.sizes[dim], old.strides[dim], moved.strides[dim]});
  }
  std::ranges::reverse(runs);
  return runs;
}

/// The same elements as `view` has of a storage in the layout `old`, once that is `moved`. There is
/// such a view if each of its dimensions stays within one run, and never carries into the next.
std::optional<Layout> translate(const Layout &view, const Layout &old, const Layout &moved) {
  std::optional<SmallVector<unsigned>> order = old.getDenseOrder();
  if (!order || view.isEmpty())
    return std::nullopt;
  Layout found{view.sizes, Sizes(view.sizes.size(), 0), 0};
  auto unplaced = llvm::filter_to_vector(llvm::seq(view.sizes.size()), [&](size_t dim) {
    return view.sizes[dim] != 1 && view.strides[dim] != 0;
  });
  Size rest = view.offset;
  for (const Run &run : listRuns(old, moved, *order)) {
    auto [first, remainder] = rest.divide(run.oldStride);
    Size last = first;
    llvm::erase_if(unplaced, [&](size_t dim) {
      std::optional<Size> step = view.strides[dim].divideExactly(run.oldStride);
      if (step) {
        found.strides[dim] = *step * run.newStride;
        last += *step * (view.sizes[dim] - 1);
      }
      return step.has_value();
    });
    if (!Size(0).isAtMost(first) || !(last + 1).isAtMost(run.size))
      return std::nullopt;
    found.offset += first * run.newStride;
    rest = remainder;
  }
  return unplaced.empty() && rest == 0 ? std::optional(found) : std::nullopt;
}

/// `old` with its dimensions ordered by the `steps` that an operand takes along them, if that makes
/// another one innermost. One that the operand is broadcast along stays beside its outer neighbour.
std::optional<Layout> follow(const Layout &old, SmallVector<int64_t> steps) {
  SmallVector<unsigned> order = old.getDenseOrder().value_or(SmallVector<unsigned>());
  if (order.empty())
    return std::nullopt;
  unsigned innermost = order.front();
  int64_t outer = kMaxSize;
  for (unsigned dim : llvm::reverse(order))
    outer = steps[dim] = steps[dim] != 0 ? steps[dim] : std::max<int64_t>(outer, 2);
  std::ranges::stable_sort(order, {}, [&](unsigned dim) { return steps[dim]; });
  if (order.front() == innermost)
    return std::nullopt;
  Layout layout = old;
  Size stride = 1;
  for (unsigned dim : order) {
    layout.strides[dim] = stride;
    stride *= old.sizes[dim];
  }
  return layout;
}

/// Visits the ops in order, and remembers in which layouts each storage exists.
class Relayer {
public:
  explicit Relayer(GraphOp graph) : graph(graph), builder(graph.getContext()) {}

  void run() {
    SmallVector<Operation *> ops;
    for (Operation &op : *graph.getBody()) {
      if (isa<EndForwardOp, GradientOp, WriteOp>(op))
        escaping.insert_range(getStoragesRead(&op));
      if (!isa<ViewOp, EmptyOp>(op))
        ops.push_back(&op);
    }
    for (Operation *op : ops) {
      builder.setInsertionPoint(op);
      auto call = dyn_cast<CallOp>(op);
      if (FormAttr form = call ? chooseForm(call) : FormAttr())
        takeForm(call, form);
      else if (isa<linalg::GenericOp, PadOp>(op))
        visitGenerated(op);
      else
        for (OpOperand &operand : op->getOpOperands())
          operand.set(getOriginal(operand.get()));
    }
    eraseDeadOps(graph);
  }

private:
  /// Where `tensor` lies in the storage that its own has moved to, if it can be viewed there.
  std::optional<Layout> findMoved(Value tensor) {
    Value storage = getStorage(tensor), now = moved.lookup(storage);
    if (!now || isReinterpreted(tensor))
      return std::nullopt;
    return translate(getLayout(tensor), getLayout(storage), getLayout(now));
  }

  /// `tensor` in the layout that the graph gave it.
  Value getOriginal(Value tensor) {
    Value storage = getStorage(tensor), now = moved.lookup(storage);
    if (!now)
      return tensor;
    Value &copy = restored[storage];
    if (!copy)
      copy = buildCopy(builder, storage.getLoc(), now, getLayout(now), getLayout(storage));
    return viewLike(builder, tensor, copy);
  }

  /// `tensor` in whichever layout costs no copy.
  Value getCurrent(Value tensor) {
    std::optional<Layout> layout = findMoved(tensor);
    return layout ? viewAs(builder, moved.at(getStorage(tensor)), *layout) : getOriginal(tensor);
  }

  /// A library tells a layout by its strides, even by those of dimensions of size one.
  Value getInLayout(Value tensor, const Layout &wanted, Location loc) {
    std::optional<Layout> now = findMoved(tensor);
    bool prefersOriginal =
        haveSameSteps(getLayout(tensor), wanted) && !(now && haveSameSteps(*now, wanted));
    Value source = prefersOriginal ? getOriginal(tensor) : getCurrent(tensor);
    const Layout &layout = getLayout(source);
    if (haveSameSteps(layout, wanted))
      return viewAs(builder, getStorage(source), {wanted.sizes, wanted.strides, layout.offset});
    MLIRContext *context = graph.getContext();
    Value &copy = copies[{getStorage(source), LayoutAttr::get(context, layout),
                          LayoutAttr::get(context, wanted)}];
    if (!copy)
      copy = buildCopy(builder, loc, getStorage(source), layout, wanted);
    return copy;
  }

  /// Records that `now` has the elements of the storage `old`.
  void move(Value old, Value now) {
    if (haveSameSteps(getLayout(old), getLayout(now)))
      return replaceStorage(builder, old, now);
    moved[old] = now;
    if (escaping.contains(old))
      getOriginal(old);
  }

  FormAttr chooseForm(CallOp call) {
    FormAttr form = call.describe().findForm(FormKind::Preferred);
    bool gains = form != nullptr;
    form = form ? form : call.describe().findForm(FormKind::Accepted);
    if (!form || !isReplaceable(call))
      return {};
    for (auto [tensor, attribute] : llvm::zip_equal(call.getTensors(), form.getLayouts())) {
      const Layout &wanted = attribute.getValue(), &given = getLayout(tensor);
      bool isResult = tensor.getDefiningOp() == call;
      bool canCopy =
          holdsScalars(tensor) && wanted.getDenseOrder() && (!isResult || given.getDenseOrder());
      if (isReinterpreted(tensor) || !(canCopy || haveSameSteps(given, wanted)))
        return {};
      if (std::optional<Layout> now = findMoved(tensor))
        for (auto [step, wantedStep] : llvm::zip_equal(now->strides, wanted.strides))
          gains |= step == 1 && wantedStep == 1;
    }
    return gains ? form : FormAttr();
  }

  void takeForm(CallOp call, FormAttr form) {
    SmallVector<Value> inputs;
    for (auto [tensor, wanted] : llvm::zip_first(call.getInputs(), form.getLayouts()))
      inputs.push_back(getInLayout(tensor, wanted.getValue(), call.getLoc()));
    CallOp relaid = cloneInForm(builder, call, inputs, form);
    for (auto [old, now] : llvm::zip_equal(call.getResults(), relaid.getResults()))
      move(old, now);
  }

  /// The steps that `at` takes along each dimension of the result of `op`.
  SmallVector<int64_t> findSteps(Operation *op, const Linear &at) {
    auto steps =
        llvm::map_to_vector(at.coefficients, [&](const Size &s) { return graph.bound(s); });
    auto generic = dyn_cast<linalg::GenericOp>(op);
    if (!generic)
      return steps;
    return llvm::map_to_vector(generic.getIndexingMapsArray().back().getResults(),
                               [&](AffineExpr index) -> int64_t {
                                 auto loop = dyn_cast<AffineDimExpr>(index);
                                 return loop ? steps[loop.getPosition()] : 0;
                               });
  }

  /// The result follows the largest operand that has moved. A matrix is left as it is.
  void visitGenerated(Operation *op) {
    SmallVector<bool> hasMoved;
    for (OpOperand &operand : op->getOpOperands()) {
      hasMoved.push_back(findMoved(operand.get()).has_value());
      operand.set(getCurrent(operand.get()));
    }
    if (!llvm::is_contained(hasMoved, true) || op->getNumResults() != 1 ||
        getLayout(op->getResult(0)).sizes.size() < 3 || !holdsScalars(op->getResult(0)))
      return;
    Nest nest = Nest::read(op);
    auto lead = std::ranges::max_element(nest.nodes, {}, [&](const Nest::Node &node) {
      bool counts = node.kind == Nest::Node::Kind::Load && hasMoved[node.id];
      return counts ? graph.bound(nest.count(Nest::getDims(node.at))) : 0;
    });
    std::optional<Layout> layout = follow(getLayout(op->getResult(0)), findSteps(op, lead->at));
    if (!layout)
      return;
    for (OpOperand &operand : op->getOpOperands())
      if (moveDraws(operand, *layout))
        operand.set(getCurrent(operand.get()));
    move(op->getResult(0), cloneInLayout(op, *layout)->getResult(0));
  }

  Operation *cloneInLayout(Operation *op, const Layout &layout) {
    Value result = op->getResult(0);
    if (isa<PadOp>(op)) {
      auto pad = cast<PadOp>(builder.clone(*op));
      pad.setLayoutAttr(LayoutAttr::get(graph.getContext(), layout));
      return pad;
    }
    Value init = EmptyOp::create(builder, op->getLoc(), result.getType(), layout);
    auto generic = cast<linalg::GenericOp>(builder.clone(*op));
    generic.getDpsInitOperand(0)->set(init);
    return generic;
  }

  /// Neighbours in memory share the work of drawing random numbers. So a mask that numbers its
  /// draws by its own memory moves with its first reader, and numbers them by its new memory.
  bool moveDraws(OpOperand &operand, const Layout &layout) {
    Value mask = operand.get();
    auto maker = mask.getDefiningOp<linalg::GenericOp>();
    Operation *reader = operand.getOwner();
    if (!maker || maker.getNumDpsInputs() != 0 || maker.getNumResults() != 1 ||
        !maker.getIndexingMapsArray().back().isIdentity() || moved.contains(mask) ||
        getLayout(mask).sizes != layout.sizes)
      return false;
    auto draws = maker.getBody()->getOps<RandomOp>();
    Linear own{getLayout(mask).strides, 0};
    if (draws.empty() || llvm::any_of(draws, [&](RandomOp draw) { return draw.getAt() != own; }) ||
        llvm::any_of(getReaders(mask), [&](Operation *op) { return op->isBeforeInBlock(reader); }))
      return false;
    auto copy = cast<linalg::GenericOp>(cloneInLayout(maker, layout));
    for (RandomOp draw : copy.getBody()->getOps<RandomOp>())
      draw.setAtAttr(LinearAttr::get(graph.getContext(), {layout.strides, 0}));
    move(mask, copy.getResult(0));
    return true;
  }

  GraphOp graph;
  OpBuilder builder;
  DenseSet<Value> escaping;
  DenseMap<Value, Value> moved;    ///< Where the elements of each storage now are.
  DenseMap<Value, Value> restored; ///< The copy of each in its own layout, once there is one.
  DenseMap<std::tuple<Value, LayoutAttr, LayoutAttr>, Value> copies; ///< Those made for calls.
};

struct ChooseLayoutsPass : tide::impl::ChooseLayoutsPassBase<ChooseLayoutsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    if (llvm::any_of(graph.getOps<CallOp>(), [](CallOp call) {
          return call.describe().findForm(FormKind::Preferred) != nullptr;
        }))
      Relayer(graph).run();
  }
};

} // namespace
