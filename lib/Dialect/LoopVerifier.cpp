//===- LoopVerifier.cpp - Check the ops that become generated code --------===//

#include "Verifiers.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Dialect/Reach.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

/// Checks and code generation recurse along the chains in a body.
static constexpr unsigned kMaxBodyOps = 2000;

static bool isScalar(Type type) {
  return (type.isSignlessInteger() && getElementBytes(type) > 0) ||
         isa<BFloat16Type, Float16Type, Float32Type, Float64Type>(type);
}

static LogicalResult verifyBody(Block &body, size_t rank) {
  if (llvm::hasNItemsOrMore(body, kMaxBodyOps + 1))
    return asLimit(body.getParentOp()->emitOpError("has a body of more than "))
           << kMaxBodyOps << " ops";
  DenseSet<Value> defined(body.args_begin(), body.args_end());
  for (Operation &op : body) {
    bool arithmetic = isa_and_present<arith::ArithDialect, math::MathDialect>(op.getDialect()) &&
                      op.getNumResults() == 1 &&
                      (isa<arith::ConstantOp>(op) || op.hasTrait<OpTrait::Elementwise>());
    if (!arithmetic &&
        !isa<IndexOp, RandomOp, LoadOp, GatherOp, ReduceOp, StoreOp, linalg::YieldOp>(op))
      return op.emitOpError("cannot appear in generated code");
    if (!llvm::all_of(op.getOperandTypes(), isScalar) ||
        !llvm::all_of(op.getResultTypes(), isScalar))
      return op.emitOpError("has a type that generated code does not support");
    if (!llvm::all_of(op.getOperands(), [&](Value operand) { return defined.contains(operand); }))
      return op.emitOpError("uses a value that its body has not defined");
    if (auto at = op.getAttrOfType<LinearAttr>("at");
        at && at.getValue().coefficients.size() != rank)
      return op.emitOpError("needs a coefficient for each of ") << rank << " loops";
    defined.insert(op.result_begin(), op.result_end());
  }
  return success();
}

static LogicalResult verifyGenericShapes(linalg::GenericOp generic) {
  SmallVector<std::optional<Size>> extents(generic.getNumLoops());
  for (OpOperand &operand : generic->getOpOperands()) {
    AffineMap map = generic.getMatchingIndexingMap(&operand);
    if (!isa<RankedTensorType>(operand.get().getType()) ||
        !isScalar(getElementTypeOrSelf(operand.get())))
      return generic.emitOpError("has an operand that generated code does not support");
    if (!map.isProjectedPermutation(/*allowZeroInResults=*/true))
      return generic.emitOpError("needs indexing maps of distinct loops and zeros");
    for (auto [result, size] : llvm::zip_equal(map.getResults(), getLayout(operand.get()).sizes)) {
      auto loop = dyn_cast<AffineDimExpr>(result);
      if (size != (loop ? extents[loop.getPosition()].value_or(size) : Size(1)))
        return generic.emitOpError("has operands whose sizes disagree");
      if (loop)
        extents[loop.getPosition()] = size;
    }
  }
  return success();
}

static LogicalResult verifyGeneric(linalg::GenericOp generic) {
  if (generic.getNumLoops() > kMaxRank || generic.getNumResults() == 0)
    return generic.emitOpError("needs a result, and at most ") << kMaxRank << " loops";
  if (failed(verifyGenericShapes(generic)) ||
      failed(verifyBody(*generic.getBody(), generic.getNumLoops())))
    return failure();
  for (OpOperand &init : generic.getDpsInitsMutable()) {
    AffineMap map = generic.getMatchingIndexingMap(&init);
    for (auto [loop, iterator] : llvm::enumerate(generic.getIteratorTypesArray()))
      if (map.isFunctionOfDim(loop) != (iterator == utils::IteratorType::parallel))
        return generic.emitOpError("must index each result by exactly the parallel loops");
    BlockArgument accumulator = generic.getMatchingBlockArgument(&init);
    Value yielded = generic.getMatchingYieldValue(&init)->get();
    if (generic.getNumReductionLoops() == 0) {
      if (!accumulator.use_empty())
        return generic.emitOpError("reads a tide.empty");
    } else if (!accumulator.hasOneUse() || !yielded.hasOneUse() ||
               *accumulator.user_begin() != yielded.getDefiningOp() ||
               !matchCombiner(yielded.getDefiningOp()) || getElementBytes(yielded.getType()) < 4) {
      return generic.emitOpError("must reduce by a sum, a maximum or a minimum of 32 or 64 bits");
    }
  }
  return success();
}

static LogicalResult verifyPad(GraphOp graph, PadOp pad) {
  const Sizes &inner = getLayout(pad.getSource()).sizes, &outer = pad.getLayout().sizes;
  if (inner.size() != outer.size() || pad.getLow().size() != outer.size())
    return pad.emitOpError("needs a source, a position and a result of one rank");
  for (auto [low, size, room] : llvm::zip_equal(pad.getLow(), inner, outer))
    if (low.evaluate(graph.getBounds()) < 0 || (room - low - size).evaluate(graph.getBounds()) < 0)
      return pad.emitOpError("places its source outside the result");
  return success();
}

static LogicalResult verifyLoad(GraphOp graph, KernelOp kernel, LoadOp load) {
  if (load.getInput() >= kernel.getInputs().size())
    return load.emitOpError("reads an operand that the kernel does not have");
  if (isOutsideAt(load, graph.getBounds()))
    return load.emitOpError("reads outside its operand");
  // Plans from before the mark existed lack it, and their programs check the same loads.
  if (kernel->hasAttr(kGuarded) || graph.getPeakBytes())
    return success();
  std::optional<SmallVector<int64_t>> sizes = findSizesOutside(load);
  if (!sizes)
    return success();
  InFlightDiagnostic error = load.emitOpError("reads outside its operand when");
  for (auto [symbol, size] : llvm::enumerate(*sizes))
    if (size != graph.getBounds()[symbol])
      error << " s" << symbol << " = " << size;
  return error << "; if no call has such sizes, mark the kernel {" << kGuarded << "}";
}

/// Whether `value` is the same at every point of the reducing dimensions.
static bool isUniform(Value value, ArrayRef<int32_t> reducing, DenseSet<Value> &checked) {
  Operation *op = value.getDefiningOp();
  if (isa<ReduceOp>(op) || !checked.insert(value).second)
    return true;
  if (auto at = op->getAttrOfType<LinearAttr>("at"))
    if (llvm::any_of(reducing, [&](int32_t dim) { return at.getValue().coefficients[dim] != 0; }))
      return false;
  return llvm::all_of(op->getOperands(),
                      [&](Value operand) { return isUniform(operand, reducing, checked); });
}

static LogicalResult verifyStore(KernelOp kernel, StoreOp store) {
  Value result = kernel.getResult(store.getOutput());
  Layout reach{kernel.getSpace(), store.getAt().coefficients, store.getAt().offset};
  if (llvm::all_of(kernel.getReducing(), [&](int32_t dim) { return reach.strides[dim] == 0; })) {
    DenseSet<Value> checked;
    if (!isUniform(store.getValue(), kernel.getReducing(), checked))
      return store.emitOpError("writes many values to one element");
    for (int32_t dim : kernel.getReducing())
      reach.sizes[dim] = 1;
  }
  if (!reach.getDenseOrder() || reach.getSpan() != getLayout(result).getSpan() ||
      store.getValue().getType() != getElementTypeOrSelf(result))
    return store.emitOpError("must write each element of its result once");
  return success();
}

static LogicalResult verifyKernel(GraphOp graph, KernelOp kernel) {
  const Sizes &space = kernel.getSpace();
  if (space.empty() || space.size() > kMaxRank || graph.bound(product(space)) > kMaxSize ||
      llvm::any_of(space, [&](const Size &size) { return size.evaluate(graph.getBounds()) < 0; }) ||
      llvm::any_of(kernel.getReducing(),
                   [&](int32_t dim) { return dim < 0 || dim >= std::ssize(space); }))
    return kernel.emitOpError("has an invalid space");
  if (llvm::any_of(kernel.getInputs(), [](Value input) { return getStorage(input) != input; }))
    return kernel.emitOpError("takes whole storages, not views");
  if (failed(verifyBody(*kernel.getBody(), space.size())))
    return failure();
  for (LoadOp load : kernel.getOps<LoadOp>())
    if (failed(verifyLoad(graph, kernel, load)))
      return failure();
  for (GatherOp gather : kernel.getOps<GatherOp>())
    if (gather.getInput() >= kernel.getInputs().size())
      return gather.emitOpError("reads an operand that the kernel does not have");
  DenseSet<uint32_t> stored;
  for (StoreOp store : kernel.getOps<StoreOp>()) {
    if (store.getOutput() >= kernel.getNumResults() || !stored.insert(store.getOutput()).second)
      return store.emitOpError("must be the only store to a result of the kernel");
    if (failed(verifyStore(kernel, store)))
      return failure();
  }
  if (stored.empty() || stored.size() != kernel.getNumResults())
    return kernel.emitOpError("needs a result, and a store for each");
  return success();
}

LogicalResult tide::verifyLoops(GraphOp graph, Operation *op) {
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return verifyGeneric(generic);
  if (auto pad = dyn_cast<PadOp>(op))
    return verifyPad(graph, pad);
  if (auto kernel = dyn_cast<KernelOp>(op))
    return verifyKernel(graph, kernel);
  if (auto stream = dyn_cast<StreamOp>(op))
    return verifyStream(graph, stream);
  return success();
}
