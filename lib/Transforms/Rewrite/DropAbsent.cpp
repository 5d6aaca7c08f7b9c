//===- DropAbsent.cpp - Add no gradient that autograd leaves out ----------===//
//
// An output that the loss does not use has no tangent, and autograd runs nothing
// that only such tangents reach. Where one of those gradients would have been
// added to another, the sum is the other:
//
//   dlogits = from_loss + absent        ->      dlogits = from_loss
//
// The plan then holds neither the zeros nor the sum.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_DROPABSENTPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The storage that `op` adds to `absent`, if that has the very elements of the sum.
Value findOtherTerm(Operation *op, Value absent) {
  if (!Nest::describes(op) || op->getNumResults() != 1)
    return {};
  Nest nest = Nest::read(op);
  Value sum = op->getResult(0);
  // A sum of halves is taken in fp32, between casts.
  auto beforeCast = [&](int index) {
    const Nest::Node &node = nest.nodes[index];
    return node.is<arith::ExtFOp, arith::TruncFOp>() ? &nest.nodes[node.operands[0]] : &node;
  };
  const Nest::Node *add = beforeCast(nest.stores[0].node);
  if (!add->is<arith::AddFOp>())
    return {};
  auto getLoaded = [&](const Nest::Node *node) {
    bool isPlain = node->kind == Nest::Node::Kind::Load && node->operands.empty() &&
                   node->type == getElementTypeOrSelf(sum);
    return isPlain ? getStorage(op->getOperand(node->id)) : Value();
  };
  const Nest::Node *term = beforeCast(add->operands[0]), *zero = beforeCast(add->operands[1]);
  if (getLoaded(term) == absent)
    std::swap(term, zero);
  Value other = getLoaded(term);
  if (!other || getLoaded(zero) != absent || term->at.offset != 0 ||
      getElementTypeOrSelf(other) != term->type || getStorageBytes(other) != getStorageBytes(sum))
    return {};
  for (auto [extent, read, written] :
       llvm::zip_equal(nest.extents, term->at.coefficients, nest.stores[0].at.coefficients))
    if (extent != 1 && read != written)
      return {};
  return other;
}

bool isGradient(Value storage) {
  return llvm::any_of(getReaders(storage), llvm::IsaPred<GradientOp>);
}

struct DropAbsentPass : tide::impl::DropAbsentPassBase<DropAbsentPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    DenseSet<Operation *> backward;
    SmallVector<Value> absent;
    for (Operation *op = graph.getEndForward(); op; op = op->getNextNode()) {
      backward.insert(op);
      if (op->removeDiscardableAttr(kAbsent))
        llvm::append_range(absent, op->getResults());
    }
    // A gradient needs a storage of its own, which backward computes.
    auto canBeGradient = [&](Value term) {
      Operation *maker = term.getDefiningOp();
      return backward.contains(maker) && !isa<TangentOp>(maker) && !isGradient(term);
    };
    for (Value zeros : absent) {
      for (Operation *reader : getReaders(zeros)) {
        Value term = findOtherTerm(reader, zeros);
        if (!term || (isGradient(reader->getResult(0)) && !canBeGradient(term)))
          continue;
        OpBuilder builder(reader);
        replaceStorage(builder, reader->getResult(0), term);
      }
    }
    if (!absent.empty())
      eraseDeadOps(graph);
  }
};

} // namespace
