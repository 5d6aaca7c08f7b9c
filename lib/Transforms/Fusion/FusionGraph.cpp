//===- FusionGraph.cpp - The nests of a graph while they are fused --------===//

#include "FusionGraph.h"
#include "../Utils.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

FusionGraph::FusionGraph(GraphOp graph) : graph(graph) {
  DenseMap<Value, int> ids;
  for (Operation &op : *graph.getBody()) {
    auto position = static_cast<double>(ops.size());
    ops.push_back(&op);
    if (isa<ViewOp, EmptyOp>(op))
      continue;
    for (Value result : op.getResults())
      ids[result] = addStorage({.value = result,
                                .layout = getLayout(result),
                                .bytes = graph.bound(getStorageBytes(result)),
                                .definedAt = position});
    if (Nest::describes(&op)) {
      Nest nest = Nest::read(&op);
      nest.renameBuffers([&](int operand) { return ids.at(getStorage(op.getOperand(operand))); },
                         [&](int result) { return ids.at(op.getResult(result)); });
      nest.simplify();
      addGroup({std::move(nest), position, op.getLoc()});
      continue;
    }
    for (Value storage : getStoragesRead(&op))
      storages[ids.at(storage)].otherReads.push_back(position);
    if (isa<CallOp, StreamOp>(op))
      calls.insert(position);
    if (auto call = dyn_cast<CallOp>(op); call && call.getDefinesAttr())
      symbolDefinitions[call.getDefinesAttr().getInt()] = position;
    if (isa<EndForwardOp, TangentOp, WriteOp>(op))
      barriers.insert(position);
  }
}

int FusionGraph::addStorage(Storage storage) {
  storages.push_back(std::move(storage));
  return static_cast<int>(storages.size()) - 1;
}

int FusionGraph::addGroup(Group group) {
  groups.push_back({{}, group.position, group.loc});
  int id = static_cast<int>(groups.size()) - 1;
  replace(id, std::move(group.nest));
  return id;
}

void FusionGraph::replace(int group, Nest nest) {
  for (int storage : groups[group].nest.getLoadedBuffers())
    storages[storage].readers.erase({groups[group].position, group});
  for (int storage : nest.getLoadedBuffers())
    storages[storage].readers.emplace(groups[group].position, group);
  for (const Nest::Store &store : nest.stores)
    storages[store.buffer].producer = group;
  groups[group].nest = std::move(nest);
}

void FusionGraph::move(int group, double position) {
  for (int storage : groups[group].nest.getLoadedBuffers()) {
    storages[storage].readers.erase({groups[group].position, group});
    storages[storage].readers.emplace(position, group);
  }
  groups[group].position = position;
}

void FusionGraph::prune(int group) {
  auto isUnread = [&](const Nest::Store &store) {
    return storages[store.buffer].readers.empty() && storages[store.buffer].otherReads.empty();
  };
  if (llvm::none_of(groups[group].nest.stores, isUnread))
    return;
  Nest nest = groups[group].nest;
  llvm::erase_if(nest.stores, isUnread);
  nest.simplify();
  replace(group, std::move(nest));
}

double FusionGraph::getDefinition(int storage) const {
  int producer = storages[storage].producer;
  return producer < 0 ? storages[storage].definedAt : groups[producer].position;
}

double FusionGraph::getSizesKnown(int group) const {
  double known = -1;
  if (!symbolDefinitions.empty())
    Nest(groups[group].nest).forEachSize([&](const Size &size) {
      for (const Size::Term &term : size.getTerms())
        for (uint32_t symbol : term.symbols)
          known = std::max(known, symbolDefinitions.lookup_or(symbol, -1));
    });
  return known;
}

double FusionGraph::getLastRead(int storage) const {
  const Storage &read = storages[storage];
  return std::max(read.otherReads.empty() ? -1 : read.otherReads.back(),
                  read.readers.empty() ? -1 : read.readers.rbegin()->first);
}

static bool hasBetween(const std::set<double> &positions, double from, double to) {
  auto next = positions.upper_bound(from);
  return next != positions.end() && *next < to;
}

bool FusionGraph::hasCallBetween(double from, double to) const {
  return hasBetween(calls, from, to);
}

bool FusionGraph::hasBarrierBetween(double from, double to) const {
  return hasBetween(barriers, from, to);
}

void FusionGraph::rewrite() {
  for (int group = static_cast<int>(groups.size()) - 1; group >= 0; --group)
    prune(group);
  SmallVector<Group *> order;
  for (Group &group : groups)
    if (!group.isDead())
      order.push_back(&group);
  std::ranges::stable_sort(order, {}, &Group::position);

  OpBuilder builder(graph.getContext());
  for (Group *group : order) {
    builder.setInsertionPointAfter(ops[static_cast<size_t>(group->position)]);
    if (auto next = static_cast<size_t>(group->position) + 1; next < ops.size())
      builder.setInsertionPoint(ops[next]);
    group->nest.arrange(graph.getBounds());
    KernelOp kernel = group->nest.build(
        builder, group->loc, [&](int storage) { return storages[storage].value; },
        [&](int storage) { return storages[storage].layout; });
    for (auto [store, result] : llvm::zip_equal(group->nest.stores, kernel.getResults()))
      if (Value old = std::exchange(storages[store.buffer].value, result))
        old.replaceAllUsesWith(result);
  }
  // A kernel may now stand after views of its results, so each reader gets its
  // own. That leaves the old views and nests dead.
  for (Operation *op : ops) {
    if (Nest::describes(op) || isa<ViewOp>(op))
      continue;
    builder.setInsertionPoint(op);
    for (OpOperand &operand : op->getOpOperands())
      operand.set(viewLike(builder, operand.get(), getStorage(operand.get())));
  }
  for (Operation *op : llvm::reverse(ops))
    if (Nest::describes(op) || isa<ViewOp, EmptyOp>(op))
      op->erase();
  eraseDeadOps(graph);
}
