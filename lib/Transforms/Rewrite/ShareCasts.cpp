//===- ShareCasts.cpp - Cast a value once for all its readers -------------===//
//
// Autocast casts anew at every use: an activation for the queries, the keys and the
// values, and even a weight. Each copy would be saved for backward.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_SHARECASTSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// What a cast reads, and what it makes of that.
using Cast = std::tuple<Value, LayoutAttr, Type, LinearAttr, Type>;

/// A wider copy of an activation is left to each of its readers, since it fuses with them.
std::optional<Cast> describeCast(Operation *op) {
  if (!Nest::describes(op) || op->getNumResults() != 1)
    return std::nullopt;
  Nest nest = Nest::read(op);
  const Nest::Node &first = nest.nodes.front(), &last = nest.nodes.back();
  if (nest.nodes.size() != 2 || first.kind != Nest::Node::Kind::Load || nest.stores[0].node != 1 ||
      !last.is<arith::ExtFOp, arith::TruncFOp>())
    return std::nullopt;
  Value source = getStorage(op->getOperand(first.id));
  if (!source.getDefiningOp<InputOp>() && getElementBytes(last.type) > 2)
    return std::nullopt;
  Layout read{nest.extents, first.at.coefficients, first.at.offset};
  return Cast(source, LayoutAttr::get(op->getContext(), read), first.type,
              LinearAttr::get(op->getContext(), nest.stores[0].at), last.type);
}

struct ShareCastsPass : tide::impl::ShareCastsPassBase<ShareCastsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    DenseMap<Cast, Value> firsts;
    for (Operation &op :
         llvm::make_range(graph.getBody()->begin(), graph.getEndForward()->getIterator())) {
      std::optional<Cast> cast = describeCast(&op);
      if (!cast || llvm::any_of(getReaders(op.getResult(0)), llvm::IsaPred<EndForwardOp, WriteOp>))
        continue;
      OpBuilder builder(&op);
      if (auto [first, isNew] = firsts.try_emplace(*cast, op.getResult(0)); !isNew)
        replaceStorage(builder, op.getResult(0), first->second);
    }
    eraseDeadOps(graph);
  }
};

} // namespace
