//===- Advance.cpp - Run the head of backward within forward --------------===//
//
// Streaming a loss would compute its logits twice, once in each direction. But
// the head of backward is linear in the tangent. So forward can run that head on
// each tile while it has it, and backward only scales the results.
//
//===----------------------------------------------------------------------===//

#include "Advance.h"
#include "../../Utils.h"
#include "../Linearity.h"
#include "Large.h"
#include "Long.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The ops around backward's first large operand of a call, and the generated ops that lead
/// there from the tangent, in order. Empty unless they spare making a large value again.
SmallVector<Operation *> findHead(GraphOp graph, const DenseSet<Value> &large) {
  Operation *end = graph.getEndForward();
  auto isInBackward = [&](Value storage) { return end->isBeforeInBlock(storage.getDefiningOp()); };
  llvm::SetVector<Operation *> head;
  for (Operation *op = end; op && head.empty(); op = op->getNextNode())
    for (Value result : op->getResults())
      if (large.contains(result) && meetsCall(result))
        head.insert(op);
  bool readsLarge = false;
  for (size_t next = 0; next < head.size(); ++next) {
    for (Value result : head[next]->getResults())
      if (large.contains(result))
        head.insert_range(getReaders(result));
    for (Value read : getStoragesRead(head[next])) {
      Operation *source = read.getDefiningOp();
      if (isInBackward(read) && isa<CallOp>(source) && !large.contains(read))
        return {};
      if (isInBackward(read) && !isa<TangentOp>(source))
        head.insert(source);
      readsLarge |= !isInBackward(read) && large.contains(read);
    }
  }
  SmallVector<Operation *> ops(head.getArrayRef().take_front(readsLarge ? head.size() : 0));
  llvm::sort(ops, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return ops;
}

bool sumsPieces(CallOp call) {
  return llvm::any_of(call.describe().getFactors(),
                      [](FactorAttr factor) { return factor.getKind() == FactorKind::Reduced; });
}

} // namespace

void tide::advanceBackward(GraphOp graph, Limits limits) {
  DenseSet<Value> large = findStreamed(graph, limits).storages;
  Value tangent = findScalarTangent(graph);
  auto isLarge = [&](Value output) { return large.contains(getStorage(output)); };
  EndForwardOp end = graph.getEndForward();
  // Returned logits exist whole anyway, and can be saved.
  if (!tangent || llvm::any_of(end.getOutputs(), isLarge))
    return;
  SmallVector<Operation *> head = findHead(graph, large);
  Linearity flow(tangent);
  // A product adds to its sum over the tiles in place. A convolution or attention would hold more
  // than it does in backward, unless the region is long, and has those sums there too.
  auto canAdvance = [&](Operation *op) {
    auto call = dyn_cast<CallOp>(op);
    bool isLinear = succeeded(flow.add(op));
    if (!isLinear || !call)
      return isLinear;
    if (limits.held > 0)
      return call.canRunInPieces() || call.races();
    return call.isRepeatable() && flow.isLinear(call.getResult(0)) &&
           (call.describe().addsProducts() || (!isProduct(call) && sumsPieces(call)));
  };
  if (head.empty() || !llvm::all_of(head, canAdvance))
    return;

  Operation *position = end;
  while (isa_and_present<WriteOp, ViewOp>(position->getPrevNode()))
    position = position->getPrevNode();
  OpBuilder early(position);
  DenseMap<Value, Value> copies = {{tangent, buildOne(early, tangent)}};
  for (Operation *op : head) {
    IRMapping operands;
    for (Value operand : op->getOperands()) {
      Value storage = getStorage(operand);
      auto empty = operand.getDefiningOp<EmptyOp>();
      operands.map(operand, empty ? early.clone(*empty)->getResult(0)
                                  : viewLike(early, operand, copies.lookup_or(storage, storage)));
    }
    for (auto [result, copy] :
         llvm::zip_equal(op->getResults(), early.clone(*op, operands)->getResults()))
      copies[result] = copy;
  }
  for (Operation *op : head) {
    OpBuilder late(op);
    for (Value result : op->getResults())
      if (flow.isLinear(result))
        result.replaceAllUsesWith(
            buildScaled(late, copies.at(result), tangent, flow.isMasked(result)));
  }
  eraseDeadOps(graph);
}
