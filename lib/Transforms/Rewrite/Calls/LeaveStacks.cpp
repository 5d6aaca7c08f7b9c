//===- LeaveStacks.cpp - Move a stack of matrices one at a time -----------===//
//
// Which matrices a tile of rows meets depends on the data, so no schedule can
// fetch just those. The product itself can, since it reads the sizes of its
// groups. The plan then leaves the stack on the host, and counts two matrices.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_LEAVESTACKSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Whether `op` has `storage` for its stack and for nothing else, and can move each matrix as one
/// range of bytes.
bool canMove(Operation *op, Value storage) {
  auto call = dyn_cast<CallOp>(op);
  Value stack = call ? call.getStack() : Value();
  if (!stack || getStorage(stack) != storage || call.describe().isRemote() || call.getInPlace() ||
      llvm::count(llvm::map_to_vector(call.getTensors(), getStorage), storage) != 1)
    return false;
  const Layout &layout = getLayout(stack);
  return Layout{{layout.sizes[1], layout.sizes[2]}, {layout.strides[1], layout.strides[2]}, 0}
      .getDenseOrder()
      .has_value();
}

void makeRemote(CallOp call) {
  MLIRContext *context = call.getContext();
  RuleAttr rule = call.describe();
  GroupsAttr groups = rule.getGroups();
  auto grow = [&](const Size &bytes) {
    return SizeAttr::get(context, bytes + groups.getWorkspace().getValue());
  };
  // A sum over tiles would cross the link once for each.
  bool makesStack = call.getStack().getDefiningOp() == call;
  SmallVector<FactorAttr> factors;
  for (FactorAttr factor : rule.getFactors()) {
    PieceAttr piece = factor.getPiece();
    if (makesStack || !piece)
      continue;
    SizeAttr workspace = grow(piece.getWorkspace().getValue());
    factors.push_back(
        FactorAttr::get(context, factor.getKind(), factor.getDims(),
                        factor.getFixed() ? grow(factor.getFixed().getValue()) : SizeAttr(),
                        PieceAttr::get(context, groups.getRemote(), piece.getFlops(), workspace,
                                       piece.getRounds(), StringAttr())));
  }
  call.setRuleAttr(rule.resize(factors).withGroups(GroupsAttr::get(
      context, groups.getCount(), groups.getRemote(), groups.getWorkspace(), /*is_remote=*/true)));
  call.setCalleeAttr(groups.getRemote());
  call.setWorkspaceAttr(grow(call.getScratch()));
  if (makesStack)
    call.setOut("out");
}

/// Autograd would copy a gradient to the device, unless it is laid out as its weight is.
CallOp findMaker(GradientOp gradient, InputOp weight) {
  Value storage = getStorage(gradient.getValue());
  bool isPlain = getLayout(gradient.getValue()) == weight.getLayout() &&
                 getReaders(storage).size() == 1 && canMove(storage.getDefiningOp(), storage);
  return isPlain ? storage.getDefiningOp<CallOp>() : CallOp();
}

/// All of them or none, as the host's budget allows.
void sendGradients(GraphOp graph, const DenseMap<uint32_t, InputOp> &weights) {
  SmallVector<std::pair<CallOp, CallOp::Properties>> changed;
  for (GradientOp gradient : graph.getOps<GradientOp>()) {
    InputOp weight = weights.lookup(gradient.getIndex());
    if (CallOp call = weight ? findMaker(gradient, weight) : CallOp()) {
      changed.emplace_back(call, call.getProperties());
      makeRemote(call);
    }
  }
  if (std::cmp_greater(getRemoteGradientRoom(graph), graph.getHostBudget().value_or(0)))
    for (auto &[call, before] : changed)
      call.getProperties() = before;
}

struct LeaveStacksPass : tide::impl::LeaveStacksPassBase<LeaveStacksPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    const planning::Device *device = getDevice(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    DenseMap<uint32_t, InputOp> weights;
    for (InputOp input : graph.getOps<InputOp>()) {
      SmallVector<Operation *> readers = getReaders(input);
      if (!device->isGpu || !input.getHost() ||
          !llvm::all_of(readers, [&](Operation *op) { return canMove(op, input); }))
        continue;
      for (Operation *reader : readers)
        makeRemote(cast<CallOp>(reader));
      weights[input.getIndex()] = input;
    }
    sendGradients(graph, weights);
  }
};

} // namespace
