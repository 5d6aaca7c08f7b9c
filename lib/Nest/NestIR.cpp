//===- NestIR.cpp - Read a nest from the IR, and write one to it ----------===//

#include "lowtide/Dialect/Reach.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Node = Nest::Node;
using Kind = Node::Kind;

static Node makeIndexed(Kind kind, Type type, unsigned id, Linear at) {
  return {.kind = kind, .type = type, .id = static_cast<int>(id), .at = std::move(at)};
}

static Node makeReduce(Combiner combiner, Type type, int operand) {
  return {
      .kind = Kind::Reduce, .type = type, .operands = {operand}, .id = static_cast<int>(combiner)};
}

static void readScalarOp(Operation *op, Nest &nest, DenseMap<Value, int> &nodes) {
  Type type = op->getResult(0).getType();
  Node node =
      TypeSwitch<Operation *, Node>(op)
          .Case([&](IndexOp op) { return makeIndexed(Kind::Index, type, 0, op.getAt()); })
          .Case([&](RandomOp op) {
            Node random = makeIndexed(Kind::Random, type, op.getStream(), op.getAt());
            random.isCoarse = op.getCoarse();
            return random;
          })
          .Case([&](LoadOp op) { return makeIndexed(Kind::Load, type, op.getInput(), op.getAt()); })
          .Case([&](GatherOp op) {
            Node gather = makeIndexed(Kind::Load, type, op.getInput(), op.getAt());
            gather.step = op.getStep();
            return gather;
          })
          .Case([&](ReduceOp op) { return makeReduce(op.getCombiner(), type, 0); })
          .Default([&](Operation *op) {
            return Node{.type = type,
                        .name = op->getName().getIdentifier(),
                        .attributes = op->getAttrDictionary()};
          });
  node.operands =
      llvm::map_to_vector<3>(op->getOperands(), [&](Value operand) { return nodes.at(operand); });
  nodes[op->getResult(0)] = nest.append(std::move(node));
}

static Nest readKernel(KernelOp kernel) {
  Nest nest{.extents = kernel.getSpace()};
  for (int32_t dim : kernel.getReducing())
    nest.reduced |= DimSet{1} << dim;
  nest.stores.resize(kernel.getNumResults());
  DenseMap<Value, int> nodes;
  for (Operation &op : *kernel.getBody()) {
    if (auto store = dyn_cast<StoreOp>(op))
      nest.stores[store.getOutput()] = {static_cast<int>(store.getOutput()),
                                        nodes.at(store.getValue()), store.getAt()};
    else
      readScalarOp(&op, nest, nodes);
  }
  return nest;
}

static Nest readGeneric(linalg::GenericOp generic) {
  Nest nest{.extents = Sizes(generic.getNumLoops())};
  for (auto [dim, iterator] : llvm::enumerate(generic.getIteratorTypesArray()))
    nest.reduced |= DimSet{iterator == utils::IteratorType::reduction} << dim;
  auto locate = [&](OpOperand &operand) {
    const Layout &layout = getLayout(operand.get());
    Linear at{Sizes(nest.getRank(), 0), layout.offset};
    for (auto [dim, result] :
         llvm::enumerate(generic.getMatchingIndexingMap(&operand).getResults())) {
      if (auto loop = dyn_cast<AffineDimExpr>(result)) {
        at.coefficients[loop.getPosition()] = layout.strides[dim];
        nest.extents[loop.getPosition()] = layout.sizes[dim];
      }
    }
    return at;
  };
  DenseMap<Value, int> nodes;
  for (OpOperand *input : generic.getDpsInputOperands()) {
    Value element = generic.getMatchingBlockArgument(input);
    nodes[element] = nest.append(
        makeIndexed(Kind::Load, element.getType(), input->getOperandNumber(), locate(*input)));
  }
  for (Operation &op : generic.getBody()->without_terminator()) {
    auto isAccumulator = [&](Value operand) { return !nodes.contains(operand); };
    std::optional<Combiner> combiner = matchCombiner(&op);
    if (!combiner || llvm::none_of(op.getOperands(), isAccumulator)) {
      readScalarOp(&op, nest, nodes);
      continue;
    }
    int term = nodes.at(op.getOperand(isAccumulator(op.getOperand(0)) ? 1 : 0));
    nodes[op.getResult(0)] = nest.append(makeReduce(*combiner, op.getResult(0).getType(), term));
  }
  for (auto [index, init] : llvm::enumerate(generic.getDpsInitsMutable()))
    nest.stores.push_back({static_cast<int>(index),
                           nodes.at(generic.getMatchingYieldValue(&init)->get()), locate(init)});
  return nest;
}

/// A pad is one masked load: outside the source the mask is false, and the element is zero.
static Nest readPad(PadOp pad) {
  const Layout &source = getLayout(pad.getSource());
  Nest nest{.extents = pad.getLayout().sizes};
  NestBuilder b(pad.getContext(), nest);
  Linear at{source.strides, source.offset};
  std::optional<int> inside;
  for (auto [dim, low] : llvm::enumerate(pad.getLow())) {
    at.offset = at.offset - low * source.strides[dim];
    if (source.sizes[dim] != nest.extents[dim])
      inside = b.conjoin(inside, b.isWithin(dim, low, source.sizes[dim]));
  }
  int element = b.load(0, getElementTypeOrSelf(pad.getType()), std::move(at), inside);
  b.store(0, element, {pad.getLayout().strides, 0});
  return nest;
}

bool Nest::describes(Operation *op) { return isa<linalg::GenericOp, PadOp, KernelOp>(op); }

Nest Nest::read(Operation *op) {
  if (auto kernel = dyn_cast<KernelOp>(op))
    return readKernel(kernel);
  if (auto pad = dyn_cast<PadOp>(op))
    return readPad(pad);
  return readGeneric(cast<linalg::GenericOp>(op));
}

static Value buildNode(OpBuilder &builder, Location loc, const Node &node, ValueRange operands,
                       ArrayRef<int> buffers) {
  switch (node.kind) {
  case Kind::Index:
    return IndexOp::create(builder, loc, node.at);
  case Kind::Random:
    return RandomOp::create(builder, loc, node.id, node.at, node.isCoarse);
  case Kind::Load: {
    auto input = llvm::find(buffers, node.id) - buffers.begin();
    if (node.isGather())
      return GatherOp::create(builder, loc, node.type, input, node.at, operands[0], operands[1],
                              node.step);
    return LoadOp::create(builder, loc, node.type, input, node.at,
                          operands.empty() ? Value() : operands[0]);
  }
  case Kind::Reduce:
    return ReduceOp::create(builder, loc, static_cast<Combiner>(node.id), operands[0]);
  case Kind::Arithmetic:
    break;
  }
  return builder.create(loc, node.name, operands, node.type, node.attributes.getValue())
      ->getResult(0);
}

KernelOp Nest::build(OpBuilder &builder, Location loc, function_ref<Value(int)> getInput,
                     function_ref<Layout(int)> getResultLayout) const {
  SmallVector<int> buffers = getLoadedBuffers();
  SmallVector<Type> types;
  SmallVector<Attribute> layouts;
  for (const Store &store : stores) {
    Layout layout = getResultLayout(store.buffer);
    types.push_back(getTensorType(layout, nodes[store.node].type));
    layouts.push_back(LayoutAttr::get(builder.getContext(), layout));
  }
  SmallVector<int32_t> reducing;
  for (unsigned dim : llvm::seq(getRank()))
    if (isReduced(dim))
      reducing.push_back(static_cast<int32_t>(dim));
  auto kernel = KernelOp::create(builder, loc, types, llvm::map_to_vector(buffers, getInput),
                                 ValueRange(), extents, reducing, builder.getArrayAttr(layouts));
  OpBuilder body = OpBuilder::atBlockEnd(&kernel.getRegion().emplaceBlock());
  SmallVector<Value> values;
  for (const Node &node : nodes) {
    auto operands =
        llvm::map_to_vector(node.operands, [&](int operand) { return values[operand]; });
    values.push_back(buildNode(body, loc, node, operands, buffers));
  }
  for (auto [index, store] : llvm::enumerate(stores))
    StoreOp::create(body, loc, values[store.node], index, store.at);
  // A view may fit its storage only at the sizes that the caller gives, and its loads inherit that.
  if (llvm::any_of(kernel.getOps<LoadOp>(),
                   [](LoadOp load) { return findSizesOutside(load).has_value(); }))
    kernel->setAttr(kGuarded, builder.getUnitAttr());
  return kernel;
}
