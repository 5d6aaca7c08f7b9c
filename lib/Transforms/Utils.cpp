//===- Utils.cpp - What several passes share ------------------------------===//

#include "Utils.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static LogicalResult refuse(GraphOp graph, StringRef pass, StringRef advice,
                            function_ref<bool(Operation *)> offends) {
  for (Operation &op : *graph.getBody())
    if (offends(&op))
      return op.emitError() << pass << " must run " << advice;
  return success();
}

LogicalResult tide::requireValues(GraphOp graph, StringRef pass) {
  return refuse(graph, pass, "before stages, buffers and releases are added",
                llvm::IsaPred<EndStageOp, BufferOp, DonateOp, SegmentOp, ReleaseOp>);
}

LogicalResult tide::requireLinearLoads(GraphOp graph, StringRef pass) {
  if (failed(requireValues(graph, pass)))
    return failure();
  return refuse(graph, pass, "before tide-generate-gathers", [](Operation *op) {
    auto kernel = dyn_cast<KernelOp>(op);
    return kernel && !kernel.getOps<GatherOp>().empty();
  });
}

LogicalResult tide::requireFused(GraphOp graph, StringRef pass) {
  if (failed(refuse(graph, pass, "after tide-skip-rows", llvm::IsaPred<IgnoredRowsOp>)))
    return failure();
  return refuse(graph, pass, "after tide-fuse",
                [](Operation *op) { return Nest::describes(op) && !isa<KernelOp>(op); });
}

LogicalResult tide::requireBuffers(GraphOp graph, StringRef pass) {
  return refuse(graph, pass, "after tide-assign-buffers", [](Operation *op) {
    auto compute = dyn_cast<ComputeOpInterface>(op);
    return compute ? compute.getBuffers().size() != op->getNumResults() : Nest::describes(op);
  });
}

bool tide::isReplaceable(CallOp call) {
  return call.getEffect() == Effect::Pure || call.getEffect() == Effect::Opaque;
}

void tide::eraseDeadOps(GraphOp graph) {
  for (ViewOp view : graph.getOps<ViewOp>())
    view.getSourceMutable().set(getStorage(view.getSource()));
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*graph.getBody()))) {
    auto call = dyn_cast<CallOp>(op);
    bool removable =
        call ? isReplaceable(call) : Nest::describes(&op) || isa<ViewOp, EmptyOp, StreamOp>(op);
    if (removable && op.use_empty())
      op.erase();
  }
}

Value tide::findAddend(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  if (!call || !call.getInPlace())
    return {};
  Value addend = call.getInputs()[0], storage = getStorage(addend), sum = call.getResult(0);
  bool isWhole = getLayout(addend) == getLayout(sum) && addend.getType() == sum.getType() &&
                 getStorageBytes(storage) == getStorageBytes(sum);
  return isWhole && llvm::count(llvm::map_range(call.getInputs(), getStorage), storage) == 1
             ? storage
             : Value();
}

Value tide::viewLike(OpBuilder &builder, Value tensor, Value storage) {
  auto view = tensor.getDefiningOp<ViewOp>();
  if (!view)
    return storage;
  return ViewOp::create(builder, view.getLoc(), view.getType(), storage, view.getLayoutAttr());
}

bool tide::holdsScalars(Value tensor) {
  Type type = getElementTypeOrSelf(tensor);
  return type.isSignlessInteger() || (type.isFloat() && getElementBytes(type) > 1);
}

CallOp tide::cloneCall(OpBuilder &builder, CallOp call, ValueRange inputs,
                       ArrayRef<Layout> layouts) {
  auto copy = cast<CallOp>(builder.clone(*call));
  copy.getInputsMutable().assign(inputs);
  SmallVector<Attribute> attributes;
  for (auto [result, layout] : llvm::zip_equal(copy.getResults(), layouts)) {
    attributes.push_back(LayoutAttr::get(builder.getContext(), layout));
    result.setType(getTensorType(layout, getElementTypeOrSelf(result)));
  }
  copy.setLayoutsAttr(builder.getArrayAttr(attributes));
  return copy;
}

Value tide::viewAs(OpBuilder &builder, Value storage, const Layout &layout) {
  if (getLayout(storage) == layout)
    return storage;
  return ViewOp::create(builder, storage.getLoc(),
                        getTensorType(layout, getElementTypeOrSelf(storage)), storage, layout);
}

void tide::replaceStorage(OpBuilder &builder, Value old, Value storage) {
  Value same = viewAs(builder, storage, getLayout(old));
  for (OpOperand &use : llvm::make_early_inc_range(old.getUses()))
    use.set(isa<KernelOp>(use.getOwner()) ? storage : same);
}

CallOp tide::cloneInForm(OpBuilder &builder, CallOp call, ValueRange inputs, FormAttr form) {
  auto layouts = llvm::map_to_vector<2>(form.getLayouts().take_back(call.getNumResults()),
                                        [](LayoutAttr layout) { return layout.getValue(); });
  CallOp copy = cloneCall(builder, call, inputs, layouts);
  auto unlessZero = [](SizeAttr size) { return size.getValue() == 0 ? SizeAttr() : size; };
  copy.setFlopsAttr(unlessZero(form.getFlops()));
  copy.setWorkspaceAttr(unlessZero(form.getWorkspace()));
  copy.setRuleAttr(form.getRule());
  return copy;
}

Value tide::buildCopy(OpBuilder &builder, Location loc, Value storage, const Layout &from,
                      const Layout &to, Type element) {
  Type type = getElementTypeOrSelf(storage);
  Nest nest{.extents = from.sizes};
  NestBuilder b(builder.getContext(), nest);
  int value = b.load(0, type, {from.strides, from.offset});
  if (element && element != type)
    value = getElementBytes(element) > getElementBytes(type)
                ? b.apply<arith::ExtFOp>(element, value)
                : b.apply<arith::TruncFOp>(element, value);
  b.store(0, value, {to.strides, 0});
  return b.createKernel(builder, loc, storage, to);
}

SmallVector<Operation *> tide::getReaders(Value storage) {
  llvm::SmallSetVector<Operation *, 8> readers;
  for (SmallVector<Value> tensors = {storage}; !tensors.empty();) {
    for (Operation *user : tensors.pop_back_val().getUsers()) {
      if (auto view = dyn_cast<ViewOp>(user))
        tensors.push_back(view);
      else
        readers.insert(user);
    }
  }
  return llvm::to_vector(readers);
}

void Recomputer::feed(Operation *op) {
  // A chain of copies may be as long as the graph, which is too deep for recursion.
  SmallVector<std::pair<Operation *, MutableArrayRef<OpOperand>>> unfed = {
      {op, op->getOpOperands()}};
  while (!unfed.empty()) {
    auto &[reader, operands] = unfed.back();
    if (operands.empty()) {
      unfed.pop_back();
      continue;
    }
    OpOperand &operand = operands.consume_front();
    Value storage = getStorage(operand.get());
    if (!isRecomputed(reader, storage))
      continue;
    OpBuilder builder(operand.getOwner());
    if (!copies.contains(storage)) {
      Operation *original = storage.getDefiningOp(), *copy = builder.clone(*original);
      for (auto [from, to] : llvm::zip_equal(original->getResults(), copy->getResults()))
        copies[from] = to;
      unfed.emplace_back(original, copy->getOpOperands());
    }
    operand.set(viewLike(builder, operand.get(), copies.at(storage)));
  }
}

bool tide::sumsFloats(const Nest &nest) {
  return llvm::any_of(nest.nodes, [](const Nest::Node &node) {
    return node.kind == Nest::Node::Kind::Reduce &&
           static_cast<Combiner>(node.id) == Combiner::Add && isa<FloatType>(node.type);
  });
}

SmallVector<std::pair<int, int>> tide::findInPlacePairs(const Nest &nest,
                                                        function_ref<Size(int)> getBytes) {
  SmallVector<std::pair<int, int>> pairs;
  SmallVector<int> loaded = nest.getLoadedBuffers();
  for (auto [index, store] : llvm::enumerate(nest.stores))
    for (int buffer : loaded)
      if (getBytes(buffer) == nest.getFootprint(store.at, nest.nodes[store.node].type) &&
          nest.canOverwrite(store, buffer))
        pairs.emplace_back(index, buffer);
  return pairs;
}
