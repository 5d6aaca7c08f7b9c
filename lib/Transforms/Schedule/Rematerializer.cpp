//===- Rematerializer.cpp - A graph as a scheduling problem, and back -----===//

#include "Rematerializer.h"
#include "../Fusion/NestSlice.h"
#include "../Utils.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using planning::ScheduleProblem;

/// An op of backward may run ahead of this many of the impure ops that it
/// followed. So gradients are still finished one after another, as in eager.
static constexpr size_t kMaxOvertaken = 8;
/// A smaller value is not worth the calls that would move it.
static constexpr int64_t kLeastMoved = 1 << 16;

//===----------------------------------------------------------------------===//
// Stating the problem
//===----------------------------------------------------------------------===//

Rematerializer::Rematerializer(GraphOp graph, const planning::Device &device)
    : graph(graph), device(device) {
  SmallVector<Operation *> gradients;
  // A consumed gradient is handed over right after the op that uses it last.
  DenseMap<Operation *, SmallVector<Operation *>> consumed;
  for (GradientOp gradient : graph.getOps<GradientOp>()) {
    Value storage = getStorage(gradient.getValue());
    madeOnce.insert(storage);
    Operation *last = storage.getDefiningOp();
    for (Operation *reader : getReaders(storage))
      if (reader != gradient && last->isBeforeInBlock(reader))
        last = reader;
    (gradient.getConsumed() ? consumed[last] : gradients).push_back(gradient);
  }
  SmallVector<Value> kept = graph.getEndForward().getKeptStorages();
  madeOnce.insert_range(kept);
  for (Operation &op : *graph.getBody()) {
    if (isa<ViewOp, GradientOp>(op))
      continue;
    llvm::for_each(op.getResults(), [&](Value result) { addValue(result); });
    if (auto kernel = dyn_cast<KernelOp>(op))
      addKernel(kernel);
    else if (auto input = dyn_cast<InputOp>(op))
      addHostInput(input);
    else
      addOps(&op);
    if (auto finished = consumed.find(&op); finished != consumed.end())
      addOps(finished->second);
  }
  // Other gradients count until backward ends, whenever they are handed over. So do kept outputs.
  addOps(gradients);
  for (Value storage : kept)
    if (!llvm::is_contained(problem.tasks.back().inputs, ids.at(storage)))
      problem.tasks.back().inputs.push_back(ids.at(storage));

  DenseMap<uint32_t, int> inputs;
  for (InputOp input : graph.getOps<InputOp>())
    inputs[input.getIndex()] = ids.at(input);
  for (GradientOp gradient : graph.getOps<GradientOp>())
    if (gradient.getConsumed())
      weights[ids.at(getStorage(gradient.getValue()))] = inputs.at(gradient.getIndex());

  auto hostBudget = static_cast<int64_t>(device.isGpu ? graph.getHostBudget().value_or(0) : 0);
  problem.hostBudget = std::max<int64_t>(hostBudget - getRemoteGradientRoom(graph), 0);
  for (auto value = static_cast<int>(storages.size()); value-- > 0;)
    allowMoving(value);
}

/// Adds a task that copies one value to make another.
int Rematerializer::addTransfer(int from, int to, bool isToHost) {
  int64_t bytes = getPlannedBytes(graph, storages[to]);
  problem.tasks.push_back({.outputs = {to},
                           .seconds = getCopySeconds(device, bytes),
                           .copiedBytes = bytes,
                           .hostBytes = isToHost ? bytes : 0});
  if (!storages[from].getDefiningOp<InputOp>())
    problem.tasks.back().inputs = {from};
  sources.push_back({.transferred = from});
  return static_cast<int>(sources.size()) - 1;
}

/// What the caller holds anyway stays, and so does what a call is still writing.
void Rematerializer::allowMoving(int value) {
  Value storage = storages[value];
  int64_t bytes = problem.values[value].bytes;
  if (bytes < kLeastMoved || bytes > problem.hostBudget || madeOnce.contains(storage) ||
      !storage.getDefiningOp<ComputeOpInterface>() ||
      llvm::any_of(getReaders(storage), llvm::IsaPred<EndForwardOp>))
    return;
  if (auto call = storage.getDefiningOp<CallOp>(); call && call.getPending())
    return;
  int receipt = addValue(storage, {});
  problem.values[value].send = addTransfer(value, receipt, /*isToHost=*/true);
  problem.values[value].fetch = addTransfer(receipt, value, /*isToHost=*/false);
}

/// Whether `storage` is the stack of a remote product, which may be in a loop.
static bool isReadInPlace(Value storage) {
  return llvm::any_of(getReaders(storage), [&](Operation *reader) {
    if (auto call = dyn_cast<CallOp>(reader))
      return call.describe().isRemote() && getStorage(call.getStack()) == storage;
    auto stream = dyn_cast<StreamOp>(reader);
    return stream && llvm::any_of(stream.getGraph().getOps<InputOp>(), [&](InputOp input) {
             return getStorage(stream.getEdge(input.getIndex())) == storage && isReadInPlace(input);
           });
  });
}

/// Its readers get a value of their own, which is made by fetching it.
void Rematerializer::addHostInput(InputOp input) {
  int64_t bytes = getPlannedBytes(graph, input);
  if (!input.getHost() || !device.isGpu || bytes == 0 || isForwardOnly(input) ||
      isReadInPlace(input) || llvm::any_of(getReaders(input), llvm::IsaPred<EndForwardOp>))
    return;
  int fetched = addValue(input, {.bytes = bytes});
  problem.values[fetched].recipe = addTransfer(ids.at(input), fetched, /*isToHost=*/false);
  ids[input] = fetched;
  isUnfetched[fetched] = true;
}

int Rematerializer::addValue(Value storage, ScheduleProblem::Value facts) {
  storages.push_back(storage);
  problem.values.push_back(facts);
  return static_cast<int>(storages.size()) - 1;
}

void Rematerializer::addValue(Value storage) {
  int id = addValue(storage, {.bytes = getDeviceBytes(graph, storage),
                              .overwritable = !storage.getDefiningOp<TangentOp>()});
  ids[storage] = id;
  if (isForwardOnly(storage))
    forwardOnly.insert(id);
}

/// Adds `task`, as the recipe of the `repeatable` among its outputs, unless it
/// reads something that only forward may, or finishes a gradient.
int Rematerializer::addTask(ScheduleProblem::Task task, Source source,
                            const std::vector<int> &repeatable) {
  auto id = static_cast<int>(sources.size());
  if (llvm::none_of(task.inputs, [&](int in) { return forwardOnly.contains(in); }) &&
      llvm::none_of(task.outputs, [&](int out) { return madeOnce.contains(storages[out]); }))
    for (int output : repeatable)
      problem.values[output].recipe = id;
  // The graph's inputs are always there, and count for nothing.
  auto isInput = [&](int value) {
    return storages[value] && storages[value].getDefiningOp<InputOp>() &&
           !isUnfetched.contains(value);
  };
  llvm::copy_if(task.inputs, std::back_inserter(source.inputs), isInput);
  llvm::erase_if(task.inputs, isInput);
  llvm::erase_if(task.inPlace, [&](auto pair) { return isInput(pair.input); });
  if (!milestones.empty())
    task.inputs.push_back(milestones.front());
  problem.tasks.push_back(std::move(task));
  sources.push_back(std::move(source));
  return id;
}

/// Appends `task` to the order. In backward, an impure one makes a milestone:
/// an empty value that the tasks some way after it read.
void Rematerializer::appendToOrder(int task, bool startsBackward) {
  for (int input : problem.tasks[task].inputs)
    if (auto found = isUnfetched.find(input);
        found != isUnfetched.end() && std::exchange(found->second, false))
      problem.order.push_back(problem.values[input].recipe);
  problem.order.push_back(task);
  if (startsBackward)
    llvm::fill(llvm::make_second_range(isUnfetched), true);
  if (startsBackward)
    milestones.clear();
  else if (milestones.empty() || problem.isPure(task))
    return;
  milestones.push_back(addValue(Value(), {}));
  problem.tasks[task].outputs.push_back(milestones.back());
  if (milestones.size() > kMaxOvertaken + 1)
    milestones.erase(milestones.begin());
}

void Rematerializer::awaitSizes(Operation *op, ScheduleProblem::Task &task) const {
  for (CallOp call : dataSizes.findAwaited(op))
    if (int value = sizeValues.at(call); !llvm::is_contained(task.inputs, value))
      task.inputs.push_back(value);
}

void Rematerializer::addOps(ArrayRef<Operation *> ops) {
  ScheduleProblem::Task task;
  bool repeatable = false, startsBackward = false;
  for (Operation *op : ops) {
    for (Value storage : getStoragesRead(op))
      task.inputs.push_back(ids.at(storage));
    for (Value result : op->getResults())
      task.outputs.push_back(ids.at(result));
    if (Value addend = findAddend(op))
      task.inPlace.push_back({task.outputs.back(), ids.at(addend)});
    awaitSizes(op, task);
    if (definesSize(op))
      task.outputs.push_back(sizeValues[op] = addValue(Value(), {}));
    task.seconds += getSeconds(graph, device, op);
    task.workspace = std::max(task.workspace, getScratchBytes(graph, op));
    task.immediate = isa<TangentOp>(op);
    auto compute = dyn_cast<ComputeOpInterface>(op);
    repeatable = compute && compute.isRepeatable();
    startsBackward = isa<EndForwardOp, TangentOp>(op);
    if (isa<EndForwardOp>(op))
      endOfForward = static_cast<int>(sources.size());
  }
  appendToOrder(addTask(task, {SmallVector<Operation *, 1>(ops), {}},
                        repeatable ? task.outputs : std::vector<int>()),
                startsBackward);
}

int Rematerializer::addNest(KernelOp kernel, Nest nest, const std::vector<int> &repeatable,
                            bool staysWhole) {
  ScheduleProblem::Task task{.seconds = device.seconds(getWork(graph, nest, device)),
                             .skipsUnreadOutputs = !staysWhole};
  llvm::append_range(task.inputs, nest.getLoadedBuffers());
  awaitSizes(kernel, task);
  for (const Nest::Store &store : nest.stores)
    task.outputs.push_back(store.buffer);
  for (auto [store, input] :
       findInPlacePairs(nest, [&](int id) { return getStorageBytes(storages[id]); }))
    task.inPlace.push_back({task.outputs[store], input});
  return addTask(std::move(task), {{kernel}, std::move(nest)}, repeatable);
}

/// A value must have the same bits each time that it is made, since backward may compare it with
/// one that was picked from it before. So a sum keeps its order. On the host that follows from
/// the loops, which a slice keeps. On a GPU it follows from the whole body, which is then not
/// sliced.
void Rematerializer::addKernel(KernelOp kernel) {
  Nest nest = Nest::read(kernel);
  nest.renameBuffers([&](int operand) { return ids.at(kernel.getOperand(operand)); },
                     [&](int result) { return ids.at(kernel.getResult(result)); });
  if (sumsFloats(nest)) {
    nest.simplify();
    nest.arrange(graph.getBounds());
  }
  bool isSliced = nest.stores.size() > 1;
  std::vector<int> unsliced;
  for (auto [index, store] : llvm::enumerate(nest.stores)) {
    if (madeOnce.contains(storages[store.buffer]))
      continue;
    Nest slice = isSliced ? sliceNest(nest, index, [](int) { return true; }) : Nest();
    if (isSliced && !(device.isGpu && sumsFloats(slice)))
      addNest(kernel, std::move(slice), {store.buffer});
    else
      unsliced.push_back(store.buffer);
  }
  appendToOrder(addNest(kernel, std::move(nest), unsliced, isSliced && !unsliced.empty()));

  // Narrowing a saved value after forward would often give the same peak, and hold the wide
  // one while the caller runs. So a task that does nothing reads the narrow one here.
  for (Value result : kernel.getResults())
    if (milestones.empty() && isa<IntegerType>(getElementTypeOrSelf(result)) &&
        graph.bound(product(kernel.getSpace())) >= kLeastNarrowed &&
        !getElementTypeOrSelf(result).isInteger(1) && !getElementTypeOrSelf(result).isInteger(64))
      appendToOrder(addTask({.inputs = {ids.at(result)}}, {}, /*repeatable=*/{}));
}

//===----------------------------------------------------------------------===//
// Writing a schedule
//===----------------------------------------------------------------------===//

/// The most bytes of consumed gradients that have been made while their weights are still in use.
int64_t Rematerializer::countWaitingGradients(const planning::Sequence &sequence) const {
  DenseMap<int, size_t> lastReads;
  for (auto [step, task] : llvm::enumerate(sequence))
    for (int value : llvm::concat<const int>(sources[task].inputs, problem.tasks[task].inputs))
      lastReads[value] = step;
  std::vector<int64_t> leaving(sequence.size());
  int64_t waiting = 0, most = 0;
  for (auto [step, task] : llvm::enumerate(sequence)) {
    for (int output : problem.tasks[task].outputs) {
      if (auto weight = weights.find(output); weight != weights.end()) {
        waiting += problem.values[output].bytes;
        leaving[std::max(step, lastReads.lookup(weight->second))] += problem.values[output].bytes;
      }
    }
    most = std::max(most, waiting);
    waiting -= leaving[step];
  }
  return most;
}

int64_t Rematerializer::countGradientsHeldBack(const planning::Sequence &sequence) const {
  if (weights.empty())
    return 0;
  return std::max<int64_t>(countWaitingGradients(sequence) - countWaitingGradients(problem.order),
                           0);
}

/// For each step, the outputs that nothing reads before they are made again.
SmallVector<SmallVector<int>>
Rematerializer::findUnreadOutputs(const planning::Sequence &sequence) const {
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

void Rematerializer::emitKernel(OpBuilder &builder, Nest nest, Location loc, ArrayRef<int> dropped,
                                MutableArrayRef<Value> current) {
  llvm::erase_if(nest.stores, [&](const Nest::Store &store) {
    return llvm::is_contained(dropped, store.buffer);
  });
  if (nest.stores.empty())
    return;
  nest.simplify();
  if (!sumsFloats(nest))
    nest.arrange(graph.getBounds());
  KernelOp kernel = nest.build(
      builder, loc, [&](int id) { return current[id]; },
      [&](int id) { return getLayout(storages[id]); });
  for (auto [store, result] : llvm::zip_equal(nest.stores, kernel.getResults()))
    current[store.buffer] = result;
}

void Rematerializer::emitTransfer(OpBuilder &builder, int task, MutableArrayRef<Value> current) {
  Value source = current[sources[task].transferred];
  Direction direction = isOnHost(source) ? Direction::ToDevice : Direction::ToHost;
  ArrayAttr layouts = builder.getArrayAttr(LayoutAttr::get(graph.getContext(), getLayout(source)));
  Value copied = CopyOp::create(builder, source.getLoc(), source.getType(), direction, source,
                                ValueRange(), layouts);
  WaitOp::create(builder, source.getLoc(), copied, source);
  current[problem.tasks[task].outputs.front()] = copied;
}

void Rematerializer::emitCopy(OpBuilder &builder, Operation *op, MutableArrayRef<Value> current) {
  Operation *copy = op->clone();
  for (OpOperand &operand : copy->getOpOperands())
    operand.set(viewLike(builder, operand.get(), current[ids.at(getStorage(operand.get()))]));
  builder.insert(copy);
  for (auto [result, copied] : llvm::zip_equal(op->getResults(), copy->getResults()))
    current[ids.at(result)] = copied;
}

void Rematerializer::apply(const planning::Sequence &sequence) {
  assert(statedBody.empty() && "the last schedule has not been undone");
  statedBody.takeBody(graph.getRegion());
  OpBuilder builder = OpBuilder::atBlockEnd(&graph.getRegion().emplaceBlock());
  SmallVector<SmallVector<int>> unread = findUnreadOutputs(sequence);
  SmallVector<Value> current(storages.size());
  for (InputOp input : statedBody.getOps<InputOp>()) {
    emitCopy(builder, input, current);
    if (int id = ids.at(input); isUnfetched.contains(id))
      current[sources[problem.values[id].recipe].transferred] = current[id];
  }
  for (auto [task, dropped] : llvm::zip_equal(sequence, unread)) {
    if (sources[task].transferred >= 0)
      emitTransfer(builder, task, current);
    else if (const std::optional<Nest> &nest = sources[task].nest)
      emitKernel(builder, *nest, sources[task].ops[0]->getLoc(),
                 problem.tasks[task].skipsUnreadOutputs ? ArrayRef(dropped) : ArrayRef<int>(),
                 current);
    else
      for (Operation *op : sources[task].ops)
        emitCopy(builder, op, current);
  }
  eraseDeadOps(graph);
}

void Rematerializer::undo() {
  if (!statedBody.empty())
    graph.getRegion().takeBody(statedBody);
}

SmallVector<Rematerializer::Eviction>
Rematerializer::findEvictions(const planning::Sequence &sequence) const {
  SmallVector<SmallVector<int>> unread = findUnreadOutputs(sequence);
  SmallVector<int> timesMade(storages.size(), 0);
  for (auto [task, dropped] : llvm::zip_equal(sequence, unread))
    for (int output : problem.tasks[task].outputs)
      timesMade[output] += !llvm::is_contained(dropped, output);
  SmallVector<Eviction> evictions;
  for (auto [storage, value, times] : llvm::zip_equal(storages, problem.values, timesMade))
    if (times > 1)
      evictions.push_back({storage.getLoc(), value.bytes, times - 1});
  return evictions;
}
