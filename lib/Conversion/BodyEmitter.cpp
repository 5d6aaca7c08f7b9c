//===- BodyEmitter.cpp - The scalar program of a kernel, for any target ---===//

#include "BodyEmitter.h"
#include "Host/Interleaving.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

Type tide::withLanes(Type type, int64_t lanes) {
  return lanes == 1 ? type : VectorType::get({lanes}, type);
}

static int64_t getLanes(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.getNumElements() : 1;
}

SmallVector<int> tide::getNodes(ArrayRef<Nest::Store> stores) {
  return llvm::map_to_vector(stores, [](const Nest::Store &store) { return store.node; });
}

Type tide::getMemoryType(Type element) {
  int64_t bytes = getElementBytes(element);
  return bytes > 2 ? element : IntegerType::get(element.getContext(), bytes * 8);
}

BodyEmitter::BodyEmitter(ImplicitLocOpBuilder &builder, const Nest &nest, KernelArguments arguments,
                         Type indexType)
    : b(builder), nest(nest), arguments(std::move(arguments)), indexType(indexType),
      variation(nest.getVariation()) {
  SmallVector<size_t> depth;
  for (auto [index, node] : llvm::enumerate(nest.nodes)) {
    size_t before = 0;
    for (int operand : node.operands)
      before = std::max(before, depth[operand]);
    depth.push_back(before + (node.kind == Kind::Reduce ? 1 : 0));
    if (node.kind == Kind::Reduce) {
      passes.resize(std::max(passes.size(), before + 1));
      passes[before].push_back(static_cast<int>(index));
    }
  }
}

SmallVector<int> BodyEmitter::getTerms(ArrayRef<int> reduces) const {
  return llvm::map_to_vector(reduces, [&](int reduce) { return nest.nodes[reduce].operands[0]; });
}

SmallVector<Nest::Store> BodyEmitter::getStores(bool perRow) const {
  SmallVector<Nest::Store> stores;
  for (const Nest::Store &store : nest.stores)
    if (perRow == (nest.reduced != 0 && (Nest::getDims(store.at) & nest.reduced) == 0))
      stores.push_back(store);
  return stores;
}

//===----------------------------------------------------------------------===//
// Indices and loops
//===----------------------------------------------------------------------===//

Value BodyEmitter::constant(int64_t value) {
  return arith::ConstantIntOp::create(b, indexType,
                                      llvm::SignExtend64(value, indexType.getIntOrFloatBitWidth()));
}

Value BodyEmitter::resize(Value value, unsigned bits) {
  unsigned had = value.getType().getIntOrFloatBitWidth();
  if (bits < had)
    return b.createOrFold<arith::TruncIOp>(b.getIntegerType(bits), value);
  return bits == had ? value : b.createOrFold<arith::ExtUIOp>(b.getIntegerType(bits), value);
}

Value BodyEmitter::evaluate(const Size &size) {
  Value sum = constant(size.getConstant());
  for (const Size::Term &term : size.getTerms()) {
    Value product = constant(term.coefficient);
    for (uint32_t symbol : term.symbols)
      product = b.createOrFold<arith::MulIOp>(
          resize(arguments.symbols[symbol], indexType.getIntOrFloatBitWidth()), product);
    sum = b.createOrFold<arith::AddIOp>(product, sum);
  }
  return sum;
}

Value BodyEmitter::evaluate(const Linear &at, const Point &point) {
  Value sum = evaluate(at.offset);
  for (auto [coefficient, index] : llvm::zip_equal(at.coefficients, point.indices))
    if (coefficient != 0)
      sum = b.createOrFold<arith::AddIOp>(
          b.createOrFold<arith::MulIOp>(index, evaluate(coefficient)), sum);
  return sum;
}

Value BodyEmitter::evaluateLanes(const Linear &at, const Point &point, int64_t lanes) {
  Value first = evaluate(at, point);
  if (lanes == 1)
    return first;
  Value steps = arith::ConstantOp::create(b, b.getI64VectorAttr(llvm::to_vector(llvm::seq(lanes))));
  Value stride = widen(evaluate(at.coefficients.back()), lanes);
  return arith::AddIOp::create(b, widen(first, lanes),
                               b.createOrFold<arith::MulIOp>(steps, stride));
}

Value BodyEmitter::evaluateWide(const Linear &at, const Point &point, int64_t lanes) {
  Value value = evaluateLanes(at, point, lanes);
  return indexType.isInteger(64) ? value : b.createOrFold<arith::ExtSIOp>(b.getI64Type(), value);
}

void BodyEmitter::unflatten(Value position, ArrayRef<unsigned> dims, Point &point) {
  for (unsigned dim : llvm::reverse(dims)) {
    Value extent = evaluate(nest.extents[dim] == 0 ? 1 : nest.extents[dim]);
    point.indices[dim] =
        dim == dims.front() ? position : b.createOrFold<arith::RemUIOp>(position, extent);
    position = b.createOrFold<arith::DivUIOp>(position, extent);
  }
}

Value BodyEmitter::widen(Value value, int64_t lanes) {
  if (getLanes(value.getType()) == lanes)
    return value;
  return b.createOrFold<vector::BroadcastOp>(withLanes(value.getType(), lanes), value);
}

SmallVector<Value> BodyEmitter::loop(Value begin, Value end, Value step, ValueRange carried,
                                     LoopBody body) {
  auto build = [&](OpBuilder &inner, Location, Value index, ValueRange values) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(inner.getInsertionBlock());
    scf::YieldOp::create(b, body(index, values));
  };
  return scf::ForOp::create(b, begin, end, step, carried, build).getResults();
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Value BodyEmitter::getAddress(Value base, Type element, Value index) {
  return LLVM::GEPOp::create(b, withLanes(getElementTypeOrSelf(base), getLanes(index.getType())),
                             element, base, ValueRange(index));
}

Value BodyEmitter::getAddress(int buffer, const Linear &at, Type type, const Point &point) {
  return getAddress(arguments.buffers[buffer], getMemoryType(type), evaluate(at, point));
}

Value BodyEmitter::shift(Value address, const Nest::Node &gather, Point &point) {
  Value position = emit(gather.operands[1], point);
  Value step = widen(resize(evaluate(gather.step), 64), getLanes(position.getType()));
  return getAddress(address, getMemoryType(gather.type),
                    b.createOrFold<arith::MulIOp>(position, step));
}

void BodyEmitter::prefetch(Point point, unsigned dim, int64_t ahead) {
  constexpr int kRead = 0, kSecondLevel = 2, kData = 1, kLine = 64;
  point.indices[dim] = arith::AddIOp::create(b, point.indices[dim], constant(ahead));
  auto fetch = [&](int buffer, const Linear &at, Type type) {
    if (at.coefficients.back() != 1 || at.coefficients[dim] == 0)
      return;
    Value first = getAddress(buffer, at, type, point);
    for (int64_t byte = 0; byte < point.lanes * getElementBytes(type); byte += kLine)
      LLVM::Prefetch::create(b, byte ? getAddress(first, b.getI8Type(), constant(byte)) : first,
                             kRead, kSecondLevel, kData);
  };
  for (const Nest::Node &node : nest.nodes)
    if (node.kind == Kind::Load && !node.isGather())
      fetch(node.id, node.at, node.type);
  for (const Nest::Store &store : nest.stores)
    fetch(store.buffer, store.at, nest.nodes[store.node].type);
}

Value BodyEmitter::getAllLanes(int64_t lanes) {
  return widen(arith::ConstantIntOp::create(b, 1, 1), lanes);
}

Value BodyEmitter::toMemory(Value value) {
  Type element = getElementTypeOrSelf(value);
  Type type = withLanes(getMemoryType(element), getLanes(value.getType()));
  if (element.isInteger(1))
    return arith::ExtUIOp::create(b, type, value);
  return b.createOrFold<arith::BitcastOp>(type, value);
}

Value BodyEmitter::fromMemory(Value value, Type element) {
  if (!element.isInteger(1))
    return b.createOrFold<arith::BitcastOp>(withLanes(element, getLanes(value.getType())), value);
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(value.getType()));
  return arith::CmpIOp::create(b, arith::CmpIPredicate::ne, value, zero);
}

Value BodyEmitter::emitLoad(const Nest::Node &node, Point &point, int64_t lanes) {
  Type element = getMemoryType(node.type), type = withLanes(element, lanes);
  auto alignment = static_cast<unsigned>(getElementBytes(element));
  Value mask = lanes > 1 ? point.laneMask : Value();
  if (!node.operands.empty()) {
    Value wanted = widen(emit(node.operands[0], point), lanes);
    mask = mask ? arith::AndIOp::create(b, mask, wanted) : wanted;
  }
  Value base = arguments.buffers[node.id], zero = arith::ConstantOp::create(b, b.getZeroAttr(type));
  if (node.isGather())
    base = shift(base, node, point);
  bool isScattered = getLanes(base.getType()) > 1;
  if (int64_t ways = countWays(node.at); lanes > 1 && ways > 1 && !mask && !isScattered)
    return loadOneWay(b, getAddress(base, element, evaluate(node.at, point)),
                      cast<VectorType>(type), ways);
  if (lanes > 1 && (node.at.coefficients.back() != 1 || isScattered)) {
    Value addresses = getAddress(base, element, evaluateLanes(node.at, point, lanes));
    return LLVM::masked_gather::create(b, type, addresses, mask ? mask : getAllLanes(lanes), zero,
                                       alignment);
  }
  Value address = getAddress(base, element, evaluate(node.at, point));
  if (!mask)
    return LLVM::LoadOp::create(b, type, address, alignment);
  if (lanes > 1)
    return LLVM::MaskedLoadOp::create(b, type, address, mask, zero, alignment);
  auto load = [&](OpBuilder &inner, Location loc) {
    scf::YieldOp::create(inner, loc,
                         Value(LLVM::LoadOp::create(inner, loc, type, address, alignment)));
  };
  auto skip = [&](OpBuilder &inner, Location loc) { scf::YieldOp::create(inner, loc, zero); };
  return scf::IfOp::create(b, mask, load, skip).getResult(0);
}

void BodyEmitter::emitStores(ArrayRef<Nest::Store> stores, Point &point) {
  auto values = llvm::map_to_vector(stores, [&](const Nest::Store &store) {
    return toMemory(widen(emit(store.node, point), point.lanes));
  });
  SmallVector<bool> isDone(stores.size(), false);
  for (const Nest::Store &store : stores) {
    SmallVector<size_t> ways = findWays(stores, store);
    if (ways.empty() || point.lanes == 1 || point.laneMask)
      continue;
    Value whole = interleave(b, llvm::map_to_vector(ways, [&](size_t at) { return values[at]; }));
    Type element = getElementTypeOrSelf(whole);
    LLVM::StoreOp::create(b, whole, getAddress(store.buffer, store.at, element, point),
                          getElementBytes(element));
    for (size_t at : ways)
      isDone[at] = true;
  }
  for (auto [store, value, isStored] : llvm::zip_equal(stores, values, isDone)) {
    if (isStored)
      continue;
    Type element = getElementTypeOrSelf(value);
    auto alignment = static_cast<unsigned>(getElementBytes(element));
    Value base = arguments.buffers[store.buffer];
    if (point.lanes > 1 && store.at.coefficients.back() != 1)
      LLVM::masked_scatter::create(
          b, value, getAddress(base, element, evaluateLanes(store.at, point, point.lanes)),
          point.laneMask ? point.laneMask : getAllLanes(point.lanes), alignment);
    else if (Value address = getAddress(base, element, evaluate(store.at, point)); point.laneMask)
      LLVM::MaskedStoreOp::create(b, value, address, point.laneMask, alignment);
    else
      LLVM::StoreOp::create(b, value, address, alignment);
  }
}

void BodyEmitter::readFromScratch(int node, Value memory, Type type) {
  scratch[node] = {memory, type};
}

Value BodyEmitter::loadScratch(Value memory, Type type, const Point &point) {
  Type element = getMemoryType(type);
  return fromMemory(LLVM::LoadOp::create(b, withLanes(element, point.lanes),
                                         getAddress(memory, element, point.scratchIndex),
                                         getElementBytes(element)),
                    type);
}

void BodyEmitter::storeScratch(Value memory, Value value, const Point &point) {
  value = toMemory(widen(value, point.lanes));
  Type element = getElementTypeOrSelf(value);
  LLVM::StoreOp::create(b, value, getAddress(memory, element, point.scratchIndex),
                        getElementBytes(element));
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

Value BodyEmitter::create(int index, Point &point) {
  const Nest::Node &node = nest.nodes[index];
  int64_t lanes = variesAlong(index, DimSet{1} << (nest.getRank() - 1)) ? point.lanes : 1;
  if (auto found = scratch.find(index); found != scratch.end())
    return narrow(index, loadScratch(found->second.first, found->second.second, point));
  switch (node.kind) {
  case Kind::Index:
    return evaluateWide(node.at, point, lanes);
  case Kind::Random:
    return emitRandom(node, point, lanes);
  case Kind::Load:
    return fromMemory(emitLoad(node, point, lanes), node.type);
  case Kind::Reduce:
    llvm_unreachable("a pass reads only the reductions of earlier passes");
  case Kind::Arithmetic:
    break;
  }
  auto operands = llvm::map_to_vector(
      node.operands, [&](int operand) { return widen(emit(operand, point), lanes); });
  OperationState state(b.getLoc(), node.name.getValue(), operands, withLanes(node.type, lanes),
                       node.attributes.getValue());
  return static_cast<OpBuilder &>(b).create(state)->getResult(0);
}

Value BodyEmitter::emit(int node, Point &point) {
  if (Value known = point.values.lookup(node))
    return known;
  Value value = create(node, point);
  return point.values[node] = value;
}

void BodyEmitter::hoist(ArrayRef<int> roots, DimSet dims, Point &point) {
  SmallVector<bool> needed(nest.nodes.size(), false);
  for (int root : roots)
    needed[root] = true;
  for (int node = static_cast<int>(needed.size()) - 1; node >= 0; --node) {
    if (!needed[node] || scratch.contains(node))
      continue;
    if (!variesAlong(node, dims))
      emit(node, point);
    else
      for (int operand : nest.nodes[node].operands)
        needed[operand] = true;
  }
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

Type BodyEmitter::getAccumulatorType(int reduce, bool isLong) const {
  const Nest::Node &node = nest.nodes[reduce];
  bool sums = static_cast<Combiner>(node.id) == Combiner::Add;
  return isLong && sums && node.type.isF32() ? b.getF64Type() : node.type;
}

Value BodyEmitter::getIdentity(int reduce, Type type) {
  using arith::AtomicRMWKind;
  static constexpr AtomicRMWKind kFloats[] = {AtomicRMWKind::addf, AtomicRMWKind::maximumf,
                                              AtomicRMWKind::minimumf};
  static constexpr AtomicRMWKind kIntegers[] = {AtomicRMWKind::addi, AtomicRMWKind::maxs,
                                                AtomicRMWKind::mins};
  AtomicRMWKind kind = (isa<FloatType>(type) ? kFloats : kIntegers)[nest.nodes[reduce].id];
  return arith::getIdentityValue(kind, type, b, b.getLoc());
}

Value BodyEmitter::combine(int reduce, Value x, Value y) {
  auto combiner = static_cast<Combiner>(nest.nodes[reduce].id);
  if (!isa<FloatType>(nest.nodes[reduce].type)) {
    if (combiner == Combiner::Add)
      return arith::AddIOp::create(b, x, y);
    return combiner == Combiner::Max ? Value(arith::MaxSIOp::create(b, x, y))
                                     : arith::MinSIOp::create(b, x, y);
  }
  if (combiner == Combiner::Add)
    return arith::AddFOp::create(b, x, y);
  if (arguments.isOnGpu)
    return combiner == Combiner::Max ? Value(arith::MaximumFOp::create(b, x, y))
                                     : arith::MinimumFOp::create(b, x, y);
  // On a CPU this is cheaper than arith.maximumf, which also orders the two zeros.
  using arith::CmpFPredicate;
  Value better = arith::CmpFOp::create(
      b, combiner == Combiner::Max ? CmpFPredicate::OGT : CmpFPredicate::OLT, y, x);
  Value isNaN = arith::CmpFOp::create(b, CmpFPredicate::UNO, y, y);
  return arith::SelectOp::create(b, arith::OrIOp::create(b, better, isNaN), y, x);
}

Value BodyEmitter::accumulate(int reduce, Value accumulator, Point &point) {
  Value term = widen(emit(nest.nodes[reduce].operands[0], point), point.lanes);
  int64_t lanes = getLanes(accumulator.getType());
  for (int64_t first = 0; first < point.lanes; first += lanes) {
    auto cut = [&](Value whole) -> Value {
      if (lanes == point.lanes)
        return whole;
      return vector::ShuffleOp::create(b, whole, whole,
                                       llvm::to_vector(llvm::seq(first, first + lanes)));
    };
    Value part = cut(term);
    if (part.getType() != accumulator.getType())
      part = arith::ExtFOp::create(b, accumulator.getType(), part);
    Value combined = combine(reduce, accumulator, part);
    accumulator = point.laneMask
                      ? arith::SelectOp::create(b, cut(point.laneMask), combined, accumulator)
                      : combined;
  }
  return accumulator;
}

Value BodyEmitter::narrow(int reduce, Value accumulator) {
  Type type = withLanes(nest.nodes[reduce].type, getLanes(accumulator.getType()));
  return type == accumulator.getType() ? accumulator
                                       : arith::TruncFOp::create(b, type, accumulator);
}
