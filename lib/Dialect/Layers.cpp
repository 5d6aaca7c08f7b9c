//===- Layers.cpp - Unroll the layers that a graph file repeats -----------===//
//
// Only what copying relies on is checked here. The graph's verifier then sees
// every copy, with the layouts that its operands really have.
//
//===----------------------------------------------------------------------===//

#include "Layers.h"
#include "lowtide/Dialect/GraphFile.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Dialect/Tide.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// With views and scalars. A small file could otherwise unroll to more than memory holds.
constexpr size_t kMaxOps = 16 * kMaxOperators;

/// What a stretch of a graph counts toward the limits.
struct Count {
  void add(Operation *outer) {
    outer->walk([&](Operation *op) {
      operators += isOperator(op->getName().getStringRef()) ? 1 : 0;
      ++ops;
    });
  }

  size_t operators = 0, ops = 0;
};

/// The body of a layer.
struct Definition {
  Block *body = nullptr;
  Count count;
};

/// The parser leaves a mark for an alias that it has yet to read.
LogicalResult requireLocation(Operation *op) {
  if (isa<OpaqueLoc>(op->getLoc()))
    return op->emitOpError("is or is in a layer, so its location's alias must be above the graph");
  return success();
}

/// Checks that each op of `block` can be copied, given that the values in `known` have been.
LogicalResult verifyCopyable(Block &block, DenseSet<Value> &known) {
  known.insert_range(block.getArguments());
  for (Operation &op : block) {
    if (op.getNumSuccessors() > 0 || isa<LayerOp>(op))
      return op.emitOpError("cannot appear in a layer");
    if (!llvm::all_of(op.getOperands(), [&](Value operand) { return known.contains(operand); }))
      return op.emitOpError("uses a value that its layer has not taken or defined before it");
    for (Region &region : op.getRegions())
      for (Block &inner : region)
        if (failed(verifyCopyable(inner, known)))
          return failure();
    known.insert_range(op.getResults());
  }
  return success();
}

LogicalResult verifyBody(LayerOp run) {
  Block &body = run.getBody().front();
  if (body.empty() || !isa<YieldOp>(body.back()))
    return run.emitOpError("must end with a tide.yield");
  DenseSet<Value> known;
  return success(succeeded(verifyCopyable(body, known)) &&
                 llvm::all_of(body, [](Operation &op) { return succeeded(requireLocation(&op)); }));
}

/// Gives a copy of an op in a layer the name and the random numbers that it has in `run`.
void adapt(Operation *copy, LayerOp run) {
  auto outer = dyn_cast<NameLoc>(run.getLoc()), own = dyn_cast<NameLoc>(copy->getLoc());
  if (outer && own) {
    auto path =
        StringAttr::get(run.getContext(), outer.getName().strref() + own.getName().strref());
    copy->setLoc(NameLoc::get(path, own.getChildLoc()));
  }
  if (uint32_t first = run.getFirstStream())
    copy->walk([&](RandomOp random) {
      if (IntegerAttr stream = random.getStreamAttr())
        random.setStreamAttr(IntegerAttr::get(stream.getType(), stream.getValue() + first));
    });
}

/// Keeps the bodies of one graph's layers.
class Unroller {
public:
  explicit Unroller(Block &graph) : graph(graph), runs(graph.getOps<LayerOp>()) {}

  LogicalResult unroll() {
    if (runs.empty())
      return success();
    for (Operation &op : graph)
      if (!isa<LayerOp>(op))
        total.add(&op);
    if (!llvm::all_of(runs, [&](LayerOp run) { return succeeded(admit(run)); }) ||
        !llvm::all_of(runs, [&](LayerOp run) { return succeeded(replace(run)); }))
      return failure();
    for (LayerOp run : runs)
      run.erase();
    return success();
  }

private:
  LogicalResult admit(LayerOp run) {
    if (failed(run->getName().verifyInvariants(run)) || failed(requireLocation(run)))
      return failure();
    for (NamedAttribute unknown : run->getDiscardableAttrs())
      return run.emitOpError("has no attribute ") << unknown.getName();
    Definition &layer = layers[run.getNameAttr()];
    if (run.getBody().empty() == (layer.body == nullptr))
      return run.emitOpError("needs a body in the first run of ")
             << run.getNameAttr() << ", and in no other";
    if (!layer.body) {
      if (failed(verifyBody(run)))
        return failure();
      layer.body = &run.getBody().front();
      for (Operation &op : layer.body->without_terminator())
        layer.count.add(&op);
    }
    if (!llvm::equal(run.getOperandTypes(), layer.body->getArgumentTypes()) ||
        !llvm::equal(run.getResultTypes(), layer.body->back().getOperandTypes()))
      return run.emitOpError("has other types than the body of ")
             << run.getNameAttr() << " takes and yields";
    total.operators += layer.count.operators;
    total.ops += layer.count.ops;
    if (total.operators > kMaxOperators)
      return asLimit(emitError(run.getLoc(), "the graph ")) << describeTooManyOperators();
    if (total.ops > kMaxOps)
      return asLimit(emitError(run.getLoc(), "the layers unroll to more than "))
             << kMaxOps << " ops";
    return success();
  }

  LogicalResult replace(LayerOp run) {
    Block &body = *layers.at(run.getNameAttr()).body;
    IRMapping copies;
    copies.map(body.getArguments(), run.getInputs());
    OpBuilder builder(run);
    for (Operation &op : body.without_terminator())
      adapt(builder.clone(op, copies), run);
    for (OpResult result : run->getResults()) {
      Value made = copies.lookup(body.back().getOperand(result.getResultNumber()));
      if (made.getDefiningOp<LayerOp>())
        return run.emitOpError("uses a value before it is defined");
      result.replaceAllUsesWith(made);
    }
    return success();
  }

  Block &graph;
  SmallVector<LayerOp> runs;
  DenseMap<StringAttr, Definition> layers;
  Count total;
};

} // namespace

LogicalResult tide::unrollLayers(Block &graph) { return Unroller(graph).unroll(); }
