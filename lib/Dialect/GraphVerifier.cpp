//===- GraphVerifier.cpp - Check a graph as a whole -----------------------===//
//
// Every pass relies on what is checked here and does not check it again. Ops
// are checked in order, so each check may assume that its operands are sound.
//
//===----------------------------------------------------------------------===//

#include "Verifiers.h"
#include "lowtide/Dialect/DataSizes.h"
#include "lowtide/Dialect/Outcome.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Walks a graph once, and checks the rules that involve more than one op.
class GraphVerifier {
public:
  explicit GraphVerifier(GraphOp graph) : graph(graph) {}

  LogicalResult run() {
    if (failed(verifySizes(graph)))
      return failure();
    // A large graph does not fit in the cache, so all checks share one pass over it.
    auto checkSizes = [&](Operation *op) {
      return isa<GraphOp>(op) ? WalkResult::skip() : WalkResult(verifySizes(op));
    };
    for (Operation &op : *graph.getBody())
      if (op.walk<WalkOrder::PreOrder>(checkSizes).wasInterrupted() ||
          failed(verifyOperands(&op)) || failed(verifyResults(&op)) || failed(verifyReads(&op)) ||
          failed(verifyOrder(&op)) || failed(verifyLoops(graph, &op)))
        return failure();
    if (failed(verifyNothingInFlight()) || failed(verifyDataSizes(graph)))
      return failure();
    return phase == Phase::Forward ? graph.emitOpError("has no tide.end_forward") : success();
  }

private:
  enum class Phase : uint8_t { Forward, Tangents, Backward };

  int64_t atBounds(const Size &size) { return size.evaluate(graph.getBounds()); }

  /// Sizes may be equal by a relation between symbols that the graph does not state.
  bool haveSameSizes(Value a, Value b) {
    return std::ranges::equal(
        getLayout(a).sizes, getLayout(b).sizes,
        [&](const Size &x, const Size &y) { return atBounds(x) == atBounds(y); });
  }

  /// Unlike `getStorage`, this does not walk a chain of views again.
  Value findStorage(Value tensor) const { return viewed.lookup_or(tensor, tensor); }

  LogicalResult verifySizes(Operation *op) {
    // Totals of work may be far larger than any one tensor.
    bool totals = isa<GraphOp, CallOp>(op);
    for (const Size *size : getSizes(op)) {
      if (size->getNumSymbols() > graph.getBounds().size())
        return op->emitOpError("uses s") << size->getNumSymbols() - 1 << ", which has no bound";
      if (!totals && (graph.bound(*size) > kMaxSize || atBounds(*size) < -kMaxSize))
        return asLimit(op->emitOpError("has the size ")) << size->str() << ", which is too large";
    }
    return success();
  }

  LogicalResult verifyOperands(Operation *op) {
    if (isa<LayerOp>(op))
      return op->emitOpError("needs a graph that is written as `tide.graph`, not in generic form");
    if (!isa<linalg::GenericOp>(op) &&
        (!isa_and_present<TideDialect>(op->getDialect()) || isa<GraphOp, IndexOp, RandomOp>(op)))
      return op->emitOpError("cannot appear in a graph");
    auto generic = dyn_cast<linalg::GenericOp>(op);
    for (OpOperand &operand : op->getOpOperands()) {
      Operation *source = operand.get().getDefiningOp();
      if (!source || source->getBlock() != op->getBlock() || !source->isBeforeInBlock(op))
        return op->emitOpError("uses a value before it is defined");
      if (isa<EmptyOp>(source) != (generic && generic.isDpsInit(&operand)))
        return op->emitOpError("must take a tide.empty for each of a linalg.generic's outs, and "
                               "nowhere else");
    }
    if (auto view = dyn_cast<ViewOp>(op))
      viewed.try_emplace(view, findStorage(view.getSource()));
    auto compute = dyn_cast<ComputeOpInterface>(op);
    if (compute && compute.getLayouts().size() != op->getNumResults())
      return op->emitOpError("needs one layout for each result");
    if (compute && !compute.getBuffers().empty() &&
        compute.getBuffers().size() != op->getNumResults())
      return op->emitOpError("needs one buffer for each result");
    if (compute &&
        (atBounds(compute.getScratch()) < 0 || graph.bound(compute.getScratch()) > kMaxSize))
      return withOutcome(
          op->emitOpError("has a workspace that is out of range"),
          {atBounds(compute.getScratch()) < 0 ? Outcome::Kind::Invalid : Outcome::Kind::Limit});
    return success();
  }

  LogicalResult verifyTensor(Operation *op, Value tensor) {
    const Layout &layout = getLayout(tensor);
    Type element = getElementTypeOrSelf(tensor);
    auto negative = [&](const Size &size) { return atBounds(size) < 0; };
    if (getElementBytes(element) == 0)
      return op->emitOpError("has the element type ") << element << ", which no tensor has";
    if (llvm::any_of(layout.sizes, negative) || llvm::any_of(layout.strides, negative) ||
        negative(layout.offset))
      return op->emitOpError("has a negative size, stride or offset");
    if (Type expected = getTensorType(layout, element); tensor.getType() != expected)
      return op->emitOpError("has the type ")
             << tensor.getType() << " and a layout for " << expected;
    Size bytes = layout.getSpan() * getElementBytes(element);
    if (graph.bound(bytes) > kMaxSize || graph.bound(product(layout.sizes)) > kMaxSize)
      return asLimit(op->emitOpError("has a tensor that is too large"));
    Size storageBytes = getStorageBytes(findStorage(tensor));
    if (atBounds(bytes) > atBounds(storageBytes))
      return op->emitOpError("reaches byte ")
             << bytes.str() << " of a storage of " << storageBytes.str();
    if (!isa<ViewOp>(op) && layout.offset != 0)
      return op->emitOpError("has an offset, which only a view may have");
    if (isa<EmptyOp, PadOp, KernelOp>(op) && !layout.getDenseOrder())
      return op->emitOpError("needs a layout without gaps or overlaps");
    return success();
  }

  LogicalResult verifyResults(Operation *op) {
    for (Value result : op->getResults())
      if (isa<RankedTensorType>(result.getType()) && failed(verifyTensor(op, result)))
        return failure();
    return success();
  }

  LogicalResult verifyWrite(WriteOp write) {
    if (phase != Phase::Forward || !write.getTarget().getDefiningOp<InputOp>())
      return write.emitOpError("must store into a tide.input, during forward");
    if (!haveSameSizes(write.getSource(), write.getTarget()))
      return write.emitOpError("stores a tensor of other sizes");
    written.insert(write.getTarget());
    return success();
  }

  LogicalResult verifyTangent(TangentOp tangent) {
    if (phase != Phase::Tangents)
      return tangent.emitOpError("must come first in backward");
    OperandRange outputs = endForward.getOutputs();
    if (tangent.getIndex() >= outputs.size() || !tangents.insert(tangent.getIndex()).second ||
        !haveSameSizes(outputs[tangent.getIndex()], tangent))
      return tangent.emitOpError("must be the only tangent of an output of the same sizes");
    return success();
  }

  LogicalResult verifyGradient(GradientOp gradient) {
    Value input = inputs.lookup(gradient.getIndex()), storage = findStorage(gradient.getValue());
    if (!input || !differentiated.insert(input).second ||
        !haveSameSizes(input, gradient.getValue()))
      return gradient.emitOpError("must be the only gradient of an input of the same sizes");
    if (!backwardValues.erase(storage))
      return gradient.emitOpError("needs a storage of its own that backward computes");
    return success();
  }

  LogicalResult verifyPromise(IgnoredRowsOp promise) {
    int64_t kept = atBounds(promise.getKept());
    if (phase != Phase::Forward || kept < 1 ||
        kept > atBounds(getLayout(promise.getLabels()).sizes[0]))
      return promise.emitOpError("must be in forward, and keep from one to all of the rows");
    return success();
  }

  LogicalResult verifyCopy(CopyOp copy) {
    Value source = copy.getInputs().size() == 1 ? copy.getInputs()[0] : Value();
    if (!source || findStorage(source) != source || source.getType() != copy.getType() ||
        getLayout(source) != getLayout(copy))
      return copy.emitOpError("must take one whole storage, and keep its type and layout");
    if (isOnHost(source) == copy.isToHost())
      return copy.emitOpError("copies a storage to where it is already");
    inFlight.insert(copy);
    return success();
  }

  LogicalResult verifyWait(WaitOp wait) {
    if (!inFlight.remove(wait.getCopied()) ||
        wait.getCopied().getDefiningOp<CopyOp>().getInputs()[0] != wait.getSource())
      return wait.emitOpError("must name both ends of a copy that is in flight");
    return success();
  }

  LogicalResult verifyNothingInFlight() {
    if (inFlight.empty())
      return success();
    return inFlight.front().getDefiningOp()->emitOpError("is not waited for within its phase");
  }

  LogicalResult verifyReads(Operation *op) {
    if (isa<ViewOp, ReleaseOp, DonateOp>(op))
      return success();
    for (Value operand : op->getOperands()) {
      Value storage = findStorage(operand);
      if (inFlight.contains(storage) && !(isa<WaitOp>(op) && operand == op->getOperand(0)))
        return op->emitOpError("reads a copy before the wait for it");
      if (storage.getDefiningOp<CopyOp>() && isOnHost(storage) && !isa<CopyOp, WaitOp>(op))
        return op->emitOpError("reads a value that has been moved to the host");
      if (written.contains(storage) && !isa<EndForwardOp>(op))
        return op->emitOpError("uses an input after a tide.write to it");
      if (auto input = storage.getDefiningOp<InputOp>();
          phase != Phase::Forward && input && input.getTransient())
        return op->emitOpError("reads a transient input in backward");
    }
    return success();
  }

  LogicalResult verifyOrder(Operation *op) {
    if (phase == Phase::Tangents && !isa<TangentOp, ReleaseOp>(op))
      phase = Phase::Backward;
    if (phase == Phase::Backward)
      backwardValues.insert(op->result_begin(), op->result_end());
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](InputOp input) -> LogicalResult {
          if (phase != Phase::Forward || !inputs.insert({input.getIndex(), input}).second)
            return input.emitOpError("must be in forward and have an index of its own");
          return success();
        })
        .Case([&](EndForwardOp end) -> LogicalResult {
          if (std::exchange(phase, Phase::Tangents) != Phase::Forward)
            return end.emitOpError("appears twice");
          endForward = end;
          return verifyNothingInFlight();
        })
        .Case([&](EndStageOp end) {
          return phase == Phase::Backward ? success() : end.emitOpError("must be in backward");
        })
        .Case([&](CallOp call) { return verifyRule(call); })
        .Case([&](IgnoredRowsOp promise) { return verifyPromise(promise); })
        .Case([&](CopyOp copy) { return verifyCopy(copy); })
        .Case([&](WaitOp wait) { return verifyWait(wait); })
        .Case([&](WriteOp write) { return verifyWrite(write); })
        .Case([&](TangentOp tangent) { return verifyTangent(tangent); })
        .Case([&](GradientOp gradient) { return verifyGradient(gradient); })
        .Default(success());
  }

  GraphOp graph;
  Phase phase = Phase::Forward;
  EndForwardOp endForward;
  DenseMap<uint32_t, Value> inputs;
  DenseMap<Value, Value> viewed; // The storage of each view.
  DenseSet<uint32_t> tangents;
  DenseSet<Value> written, differentiated, backwardValues;
  llvm::SetVector<Value> inFlight;
};

} // namespace

LogicalResult GraphOp::verifyRegions() { return GraphVerifier(*this).run(); }
