//===- Rematerialize.cpp - Recompute values under a budget ----------------===//
//
// States the graph as a ScheduleProblem, has it solved and checked, and then
// writes the graph again in the order found.
//
//===----------------------------------------------------------------------===//

#include "Utils.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Planning/Budget.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_REMATERIALIZEPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using planning::ScheduleProblem;

namespace {

/// The part of `nest` that makes store `index`, given the nest's earlier results.
Nest slice(Nest nest, size_t index) {
  Nest::Store kept = nest.stores[index];
  for (const Nest::Store &other : nest.stores) {
    Nest::Node &node = nest.nodes[other.node];
    bool isComputed = node.kind != Nest::Node::Kind::Load && !node.operands.empty();
    // What is stored at every point cannot stand in for a value of the whole row.
    bool fits = nest.getVariation()[other.node] == Nest::getDims(other.at);
    if (other.node < kept.node && isComputed && fits)
      node = {
          .kind = Nest::Node::Kind::Load, .type = node.type, .id = other.buffer, .at = other.at};
  }
  nest.stores = {kept};
  nest.simplify();
  return nest;
}

class Rematerializer {
public:
  Rematerializer(GraphOp graph, const planning::Device &device) : graph(graph), device(device) {
    SmallVector<Operation *> gradients;
    for (Operation &op : *graph.getBody()) {
      if (!isa<ViewOp>(op))
        llvm::for_each(op.getResults(), [&](Value result) { addValue(result); });
      if (isa<GradientOp>(op))
        gradients.push_back(&op);
      else if (auto kernel = dyn_cast<KernelOp>(op))
        addKernel(kernel);
      else if (!isa<ViewOp>(op))
        addOps(&op);
    }
    // Gradients count until backward ends, whenever they are handed over.
    addOps(gradients);
  }

  const ScheduleProblem &getProblem() const { return problem; }

  void rewrite(const planning::Sequence &sequence) {
    auto old = llvm::to_vector(llvm::make_pointer_range(*graph.getBody()));
    OpBuilder builder = OpBuilder::atBlockEnd(graph.getBody());
    SmallVector<SmallVector<int>> unread = findUnreadOutputs(sequence);
    SmallVector<Value> current(storages.size());
    for (auto [task, dropped] : llvm::zip_equal(sequence, unread)) {
      if (const std::optional<Nest> &nest = sources[task].nest)
        emitKernel(builder, *nest, sources[task].ops[0]->getLoc(), dropped, current);
      else
        for (Operation *op : sources[task].ops)
          emitCopy(builder, op, current);
    }
    for (Operation *op : llvm::reverse(old))
      op->erase();
    eraseDeadOps(graph);
  }

private:
  /// What a task stands for: a nest, or else ops to copy.
  struct Source {
    SmallVector<Operation *, 1> ops;
    std::optional<Nest> nest;
  };

  void addValue(Value storage) {
    Operation *op = storage.getDefiningOp();
    ids[storage] = static_cast<int>(storages.size());
    storages.push_back(storage);
    problem.values.push_back({.bytes = isa<InputOp>(op) ? 0 : getPlannedBytes(graph, storage),
                              .overwritable = !isa<InputOp, TangentOp>(op)});
  }

  int addTask(ScheduleProblem::Task task, Source source) {
    problem.tasks.push_back(std::move(task));
    sources.push_back(std::move(source));
    return static_cast<int>(sources.size()) - 1;
  }

  /// Makes `task` the recipe of its outputs, unless it reads what only forward may.
  void offerAsRecipe(int task) {
    if (llvm::any_of(problem.tasks[task].inputs,
                     [&](int id) { return isForwardOnly(storages[id]); }))
      return;
    for (int output : problem.tasks[task].outputs)
      problem.values[output].recipe = task;
  }

  void addOps(ArrayRef<Operation *> ops) {
    ScheduleProblem::Task task;
    ComputeOpInterface compute;
    for (Operation *op : ops) {
      for (Value storage : getStoragesRead(op))
        task.inputs.push_back(ids.at(storage));
      for (Value result : op->getResults())
        task.outputs.push_back(ids.at(result));
      task.seconds += device.seconds(getWork(graph, op));
      task.workspace += getScratchBytes(graph, op);
      compute = dyn_cast<ComputeOpInterface>(op);
    }
    problem.order.push_back(addTask(std::move(task), {SmallVector<Operation *, 1>(ops), {}}));
    if (compute && compute.isRepeatable())
      offerAsRecipe(problem.order.back());
  }

  int addNest(KernelOp kernel, Nest nest) {
    ScheduleProblem::Task task{.seconds = device.seconds(nest.getWork(graph.getBounds())),
                               .skipsUnreadOutputs = true};
    llvm::append_range(task.inputs, nest.getLoadedBuffers());
    for (const Nest::Store &store : nest.stores)
      task.outputs.push_back(store.buffer);
    for (auto [store, input] :
         findInPlacePairs(nest, [&](int id) { return getStorageBytes(storages[id]); }))
      task.inPlace.push_back({task.outputs[store], input});
    return addTask(std::move(task), {{kernel}, std::move(nest)});
  }

  void addKernel(KernelOp kernel) {
    Nest nest = Nest::read(kernel);
    nest.renameBuffers([&](int operand) { return ids.at(kernel.getOperand(operand)); },
                       [&](int result) { return ids.at(kernel.getResult(result)); });
    problem.order.push_back(addNest(kernel, nest));
    if (nest.stores.size() == 1)
      return offerAsRecipe(problem.order.back());
    for (size_t store = 0; store < nest.stores.size(); ++store)
      offerAsRecipe(addNest(kernel, slice(nest, store)));
  }

  SmallVector<SmallVector<int>> findUnreadOutputs(const planning::Sequence &sequence) const {
    SmallVector<SmallVector<int>> unread(sequence.size());
    DenseSet<int> wanted;
    for (size_t step = sequence.size(); step-- > 0;) {
      const ScheduleProblem::Task &task = problem.tasks[sequence[step]];
      for (int output : task.outputs)
        if (!wanted.erase(output))
          unread[step].push_back(output);
      wanted.insert_range(task.inputs);
    }
    return unread;
  }

  void emitKernel(OpBuilder &builder, Nest nest, Location loc, ArrayRef<int> dropped,
                  MutableArrayRef<Value> current) {
    llvm::erase_if(nest.stores, [&](const Nest::Store &store) {
      return llvm::is_contained(dropped, store.buffer);
    });
    if (nest.stores.empty())
      return;
    nest.simplify();
    nest.arrange(graph.getBounds());
    KernelOp kernel = nest.build(
        builder, loc, [&](int id) { return current[id]; },
        [&](int id) { return getLayout(storages[id]); });
    for (auto [store, result] : llvm::zip_equal(nest.stores, kernel.getResults()))
      current[store.buffer] = result;
  }

  void emitCopy(OpBuilder &builder, Operation *op, MutableArrayRef<Value> current) {
    Operation *copy = op->clone();
    for (OpOperand &operand : copy->getOpOperands())
      operand.set(viewLike(builder, operand.get(), current[ids.at(getStorage(operand.get()))]));
    builder.insert(copy);
    for (auto [result, copied] : llvm::zip_equal(op->getResults(), copy->getResults()))
      current[ids.at(result)] = copied;
  }

  GraphOp graph;
  const planning::Device &device;
  ScheduleProblem problem;
  std::vector<Source> sources; // By task.
  SmallVector<Value> storages; // By value.
  DenseMap<Value, int> ids;
};

struct RematerializePass : tide::impl::RematerializePassBase<RematerializePass> {
  using Base::Base;

  LogicalResult plan(GraphOp graph) {
    std::optional<planning::Budget> goal = planning::Budget::parse(budget);
    if (!goal)
      return emitError(graph.getLoc(), "invalid budget \"")
             << budget << "\"; give auto, lean, min, or a size such as 1048576, 800MB or 12GiB";
    const planning::Device *device = getDevice(graph);
    if (!device || failed(requireValues(graph, getArgument())) ||
        failed(requireFused(graph, getArgument())))
      return failure();
    planning::EagerStep eager{.seconds = getEagerSeconds(graph, *device)};
    if (SizeAttr peak = graph.getEagerPeakAttr())
      eager.peakBytes = graph.bound(peak.getValue());

    Rematerializer rematerializer(graph, *device);
    planning::Schedule schedule = planning::solveBudget(rematerializer.getProblem(), *goal, eager);
    if (auto fault = planning::checkSchedule(rematerializer.getProblem(), schedule))
      return emitError(graph.getLoc(), "the schedule is wrong: ") << *fault;
    if (goal->kind == planning::Budget::Kind::Bytes) {
      if (schedule.peakBytes > goal->bytes)
        return emitError(graph.getLoc(), "the budget of ")
               << goal->bytes << " bytes cannot be met; the smallest that can is "
               << schedule.peakBytes << " bytes";
      graph.setBudgetBytes(goal->bytes);
    }
    rematerializer.rewrite(schedule.sequence);
    graph.setSeconds(APFloat(schedule.seconds));
    return success();
  }

  void runOnOperation() override {
    if (failed(plan(getOperation())))
      signalPassFailure();
  }
};

} // namespace
