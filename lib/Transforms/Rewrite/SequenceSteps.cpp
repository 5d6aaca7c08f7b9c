//===- SequenceSteps.cpp - Run summed steps one after another -------------===//
//
// A sum of losses runs every forward before any backward, so all the steps'
// activations meet. But backward is linear in the loss's tangent. So forward can
// run each step's backward as soon as it has run that step.
//
// Backward starts with the last step, and so the steps run last first. That keeps
// the order in which their gradients are summed.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "Linearity.h"
#include "Streaming/Large.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/SetVector.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_SEQUENCESTEPSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The ops of forward, in the passes that activations connect.
class Passes {
public:
  explicit Passes(GraphOp graph) {
    DenseSet<uint32_t> trained;
    for (GradientOp gradient : graph.getOps<GradientOp>())
      trained.insert(gradient.getIndex());
    for (InputOp input : graph.getOps<InputOp>())
      if (trained.contains(input.getIndex()))
        weights[input] = input;
    for (Operation &op :
         llvm::make_range(graph.getBody()->begin(), graph.getEndForward()->getIterator()))
      if (Liveness::isStep(&op) && !isa<WriteOp>(op))
        add(&op);
  }

  /// Steps are the passes that multiply by all the weights that any does.
  size_t countSteps() const {
    DenseMap<Operation *, DenseSet<Value>> used;
    DenseSet<Value> all;
    for (auto [product, weight] : factors) {
      used[passes.getLeaderValue(product)].insert(weight);
      all.insert(weight);
    }
    return llvm::count_if(used, [&](const auto &pass) { return pass.second.size() == all.size(); });
  }

  /// Empty for an op that only prepares a weight, or is not of forward.
  auto getMembers(Operation *op) const { return passes.members(op); }

private:
  void add(Operation *op) {
    SmallVector<Value> reads = getStoragesRead(op);
    if (Value weight = reads.size() == 1 ? weights.lookup(reads[0]) : Value()) {
      for (Value result : op->getResults()) // Such as autocast's copy.
        weights[result] = weight;
      return;
    }
    passes.insert(op);
    for (Value read : reads) {
      if (Value weight = weights.lookup(read); weight && isProduct(op))
        factors.emplace_back(op, weight);
      // A loss, or a number for each sample, joins no steps.
      const Layout &layout = getLayout(read);
      if (passes.contains(read.getDefiningOp()) && layout.sizes.size() > 1 && layout.getSpan() != 1)
        passes.unionSets(op, read.getDefiningOp());
    }
  }

  DenseMap<Value, Value> weights; // The input that each is, or is a copy of.
  SmallVector<std::pair<Operation *, Value>> factors;
  llvm::EquivalenceClasses<Operation *> passes;
};

/// With the optimizer in the graph, each step multiplies by a new version of a weight.
size_t countUpdates(GraphOp graph) {
  DenseMap<Value, Value> versions;
  for (WriteOp write : graph.getOps<WriteOp>())
    versions[write.getTarget()] = write.getTarget();
  DenseMap<Value, DenseSet<Value>> multiplied;
  size_t most = 0;
  for (Operation &op :
       llvm::make_range(graph.getBody()->begin(), graph.getEndForward()->getIterator())) {
    for (Value read : getStoragesRead(&op)) {
      Value weight = versions.lookup(read);
      if (weight && isProduct(&op)) {
        multiplied[weight].insert(read);
        most = std::max<size_t>(most, multiplied[weight].size());
      } else if (weight && op.getNumResults() == 1 &&
                 op.getResult(0).getType() == weight.getType()) {
        versions.try_emplace(op.getResult(0), weight);
      }
    }
  }
  return most;
}

bool draws(CallOp call) { return call.getEffect() == Effect::Random; }

/// Whether all of backward may run within forward, and in another order than forward's calls had.
bool canSequence(GraphOp graph, Value tangent) {
  if (!llvm::all_of(graph.getOps<CallOp>(),
                    [](CallOp call) { return call.isRepeatable() || draws(call); }))
    return false;
  Linearity flow(tangent);
  for (Operation *op = tangent.getDefiningOp()->getNextNode(); op; op = op->getNextNode()) {
    auto gradient = dyn_cast<GradientOp>(op);
    if (gradient ? !flow.isLinear(gradient.getValue())
                 : Liveness::isStep(op) && failed(flow.add(op)))
      return false;
  }
  return true;
}

/// Moves each op of backward into forward, right after the passes that it needs.
void sequence(GraphOp graph, Value tangent, const Passes &passes) {
  EndForwardOp end = graph.getEndForward();
  DenseMap<Operation *, size_t> waiting; // With the position of each.
  SmallVector<Operation *> forward, backward;
  for (Operation &op : *graph.getBody()) {
    if (isa<InputOp, EndForwardOp, TangentOp, GradientOp>(op))
      continue;
    waiting.try_emplace(&op, waiting.size());
    (op.isBeforeInBlock(end) ? forward : backward).push_back(&op);
  }
  OpBuilder early(end);
  tangent.replaceAllUsesWith(buildOne(early, tangent));
  DenseSet<Operation *> gathered;
  auto place = [&](Operation *root) {
    SmallVector<std::pair<size_t, Operation *>> found;
    for (SmallVector<Operation *> wanted = {root}; !wanted.empty();) {
      auto entry = waiting.find(wanted.pop_back_val());
      if (entry == waiting.end())
        continue;
      Operation *op = found.emplace_back(entry->second, entry->first).second;
      waiting.erase(entry);
      if (!gathered.contains(op)) {
        gathered.insert_range(passes.getMembers(op));
        llvm::append_range(wanted, passes.getMembers(op));
      }
      for (Value operand : op->getOperands())
        wanted.push_back(operand.getDefiningOp());
    }
    llvm::sort(found, llvm::less_first());
    for (Operation *op : llvm::make_second_range(found))
      op->moveBefore(end);
  };
  llvm::for_each(backward, place);
  llvm::for_each(forward, place);

  for (GradientOp gradient : graph.getOps<GradientOp>()) {
    OpBuilder late(gradient);
    Value scaled = buildScaled(late, getStorage(gradient.getValue()), tangent, /*masked=*/true);
    gradient.getValueMutable().set(viewLike(late, gradient.getValue(), scaled));
  }
  eraseDeadOps(graph);
}

struct SequenceStepsPass : tide::impl::SequenceStepsPassBase<SequenceStepsPass> {
  using Base::Base;

  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    Passes passes(graph);
    size_t summed = passes.countSteps();
    if (size_t steps = std::max(summed, countUpdates(graph));
        steps > graph.getTrainingSteps().value_or(1))
      graph.setTrainingSteps(steps);
    bool hasDraws = llvm::any_of(graph.getOps<CallOp>(), draws);
    if (summed < 2 || hasDraws != drawing || (hasDraws && !graph.getFreeDraws()))
      return;
    if (Value tangent = findScalarTangent(graph); tangent && canSequence(graph, tangent))
      sequence(graph, tangent, passes);
  }
};

} // namespace
