//===- Thread.cpp - What one GPU thread can do ----------------------------===//

#include "Thread.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

template <typename Op>
Value Thread::read() {
  return arith::IndexCastUIOp::create(b, body.getIndexType(), Op::create(b, gpu::Dimension::x));
}

Thread::Thread(ImplicitLocOpBuilder &builder, gpu::GPUFuncOp function, const Nest &nest,
               KernelArguments arguments, Type indexType)
    : b(builder), nest(nest), body(builder, nest, std::move(arguments), indexType),
      id(read<gpu::ThreadIdOp>()), function(function) {}

//===----------------------------------------------------------------------===//
// Indices and control
//===----------------------------------------------------------------------===//

Value Thread::add(Value x, Value y) { return b.createOrFold<arith::AddIOp>(x, y); }
Value Thread::multiply(Value x, int64_t y) {
  return b.createOrFold<arith::MulIOp>(x, body.constant(y));
}
Value Thread::divide(Value x, int64_t y) {
  return b.createOrFold<arith::DivUIOp>(x, body.constant(y));
}
Value Thread::remainder(Value x, int64_t y) {
  return b.createOrFold<arith::RemUIOp>(x, body.constant(y));
}
Value Thread::isBelow(Value x, Value y) {
  return b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, x, y);
}
Value Thread::both(Value x, Value y) {
  return x && y ? b.createOrFold<arith::AndIOp>(x, y) : x ? x : y;
}

SmallVector<Value> Thread::guard(Value condition, function_ref<SmallVector<Value>()> emit) {
  if (!condition)
    return emit();
  SmallVector<Value> results;
  auto taken = [&](OpBuilder &inner, Location) {
    OpBuilder::InsertionGuard restore(b);
    b.setInsertionPointToEnd(inner.getInsertionBlock());
    scf::YieldOp::create(b, results = emit());
  };
  auto skipped = [&](OpBuilder &inner, Location loc) {
    scf::YieldOp::create(inner, loc, llvm::map_to_vector(results, [&](Value result) -> Value {
                           return arith::ConstantOp::create(inner, loc,
                                                            inner.getZeroAttr(result.getType()));
                         }));
  };
  return scf::IfOp::create(b, condition, taken, skipped).getResults();
}

void Thread::strideByGrid(Value count, int64_t size, Value offset, function_ref<void(Value)> emit) {
  body.loop(add(multiply(read<gpu::BlockIdOp>(), size), offset), count,
            multiply(read<gpu::GridDimOp>(), size), {}, [&](Value position, ValueRange) {
              emit(position);
              return SmallVector<Value>();
            });
}

Chunk Thread::makeChunk(const Chunk &outer, DimSet dims, Value position, int64_t width) {
  unsigned last = nest.getRank() - 1;
  auto listed = llvm::filter_to_vector(llvm::seq(nest.getRank()),
                                       [&](unsigned dim) { return (dims >> dim & 1) != 0; });
  Point located(nest.getRank());
  body.unflatten(multiply(position, width), listed, located);
  Chunk chunk = outer;
  chunk.points.resize(std::max<size_t>(width, outer.points.size()), outer.points.front());
  for (auto [lane, point] : llvm::enumerate(chunk.points))
    for (unsigned dim : listed)
      point.indices[dim] = add(located.indices[dim], dim == last ? static_cast<int64_t>(lane) : 0);
  return chunk;
}

//===----------------------------------------------------------------------===//
// Global memory
//===----------------------------------------------------------------------===//

SmallVector<Value> Thread::loadPieces(const Nest::Node &node, const Chunk &chunk) {
  Linear at = turn(node.at, chunk.turned);
  int64_t points = at.coefficients.back() == 0 ? 1 : std::ssize(chunk.points);
  int64_t width = getAccessWidth(at, node.type, points);
  while (!node.step.divideExactly(width))
    width /= 2;
  SmallVector<Value> pieces;
  for (int64_t first = 0; first < points; first += width) {
    Value address = body.getAddress(node.id, node.at, node.type, chunk.points[first]);
    if (node.isGather()) { // Only points that share their position are loaded together.
      Point shared = chunk.points.front();
      address = body.shift(address, node, shared);
    }
    pieces.push_back(LLVM::LoadOp::create(b, withLanes(getMemoryType(node.type), width), address,
                                          width * getElementBytes(node.type)));
  }
  return pieces;
}

SmallVector<Value> Thread::unpack(ValueRange pieces) {
  SmallVector<Value> elements;
  for (Value piece : pieces) {
    auto vector = dyn_cast<VectorType>(piece.getType());
    if (!vector)
      elements.push_back(piece);
    for (int64_t lane = 0; vector && lane < vector.getNumElements(); ++lane)
      elements.push_back(LLVM::ExtractElementOp::create(b, piece, body.constant(lane)));
  }
  return elements;
}

void Thread::distribute(int index, ValueRange pieces, Chunk &chunk) {
  SmallVector<Value> elements = unpack(pieces);
  for (auto [lane, point] : llvm::enumerate(chunk.points))
    point.values[index] = body.fromMemory(elements[lane % elements.size()], nest.nodes[index].type);
}

/// A chunk seldom straddles the edge of a mask, so it is tried as a whole first.
void Thread::loadMasked(int index, Chunk &chunk) {
  const Nest::Node &node = nest.nodes[index];
  auto varies = [&](int each) { return body.variesAlong(each, DimSet{1} << (nest.getRank() - 1)); };
  if (llvm::none_of(node.operands, varies)) {
    Value wanted = both(chunk.inRange, body.emit(node.operands[0], chunk.points.front()));
    return distribute(index, guard(wanted, [&] { return loadPieces(node, chunk); }), chunk);
  }
  SmallVector<Value> masks;
  Value all = chunk.inRange;
  for (Point &point : chunk.points) {
    masks.push_back(body.emit(node.operands[0], point));
    all = both(all, masks.back());
  }
  auto loadEach = [&] {
    SmallVector<Value> elements;
    for (auto [point, mask] : llvm::zip_equal(chunk.points, masks))
      elements.append(
          guard(both(chunk.inRange, mask), [&] { return loadPieces(node, {{point}}); }));
    return elements;
  };
  SmallVector<Value> elements;
  if (node.isGather() || getAccessWidth(node.at, node.type, std::ssize(chunk.points)) == 1) {
    elements = loadEach();
  } else {
    auto branch = scf::IfOp::create(b, SmallVector<Type>(masks.size(), getMemoryType(node.type)),
                                    all, /*withElseRegion=*/true);
    OpBuilder::InsertionGuard restore(b);
    b.setInsertionPointToStart(branch.thenBlock());
    scf::YieldOp::create(b, unpack(loadPieces(node, chunk)));
    b.setInsertionPointToStart(branch.elseBlock());
    scf::YieldOp::create(b, loadEach());
    elements = branch.getResults();
  }
  for (auto [point, element] : llvm::zip_equal(chunk.points, elements))
    point.values[index] = body.fromMemory(element, node.type);
}

/// An aligned group of neighbours shares one Philox. Any other point draws on its own.
void Thread::draw(int index, Chunk &chunk) {
  const Nest::Node &node = nest.nodes[index];
  int64_t group = getRandomGroupSize(node);
  if (getAccessWidth(node.at, getRandomBitsType(node), std::ssize(chunk.points)) < group)
    return;
  for (size_t first = 0; first < chunk.points.size(); first += group)
    for (auto [lane, number] : llvm::enumerate(body.emitRandomGroup(node, chunk.points[first])))
      chunk.points[first + lane].values[index] = number;
}

void Thread::fetch(ArrayRef<int> roots, Chunk &chunk, DimSet skipped) {
  SmallVector<bool> needed(nest.nodes.size(), false);
  for (int root : roots)
    needed[root] = true;
  SmallVector<int> plain, others;
  for (int index = static_cast<int>(needed.size()) - 1; index >= 0; --index) {
    const Nest::Node &node = nest.nodes[index];
    if (!needed[index] || chunk.points.front().values.contains(index))
      continue;
    for (int operand : node.operands)
      needed[operand] = true;
    if (!body.variesAlong(index, skipped) && (node.kind == Kind::Load || node.kind == Kind::Random))
      (node.kind == Kind::Load && node.operands.empty() ? plain : others).push_back(index);
  }
  SmallVector<size_t> counts;
  SmallVector<Value> loaded = guard(plain.empty() ? Value() : chunk.inRange, [&] {
    SmallVector<Value> pieces;
    for (int index : plain) {
      SmallVector<Value> more = loadPieces(nest.nodes[index], chunk);
      counts.push_back(more.size());
      pieces.append(more);
    }
    return pieces;
  });
  ValueRange rest = loaded;
  for (auto [index, count] : llvm::zip_equal(plain, counts)) {
    distribute(index, rest.take_front(count), chunk);
    rest = rest.drop_front(count);
  }
  for (int index : llvm::reverse(others))
    nest.nodes[index].kind == Kind::Load ? loadMasked(index, chunk) : draw(index, chunk);
}

void Thread::store(ArrayRef<Nest::Store> stores, Chunk &chunk) {
  SmallVector<SmallVector<Value>> values;
  for (const Nest::Store &store : stores)
    values.push_back(llvm::map_to_vector(
        chunk.points, [&](Point &point) { return body.toMemory(body.emit(store.node, point)); }));
  guard(chunk.inRange, [&] {
    for (auto [store, elements] : llvm::zip_equal(stores, values)) {
      Type type = nest.nodes[store.node].type;
      int64_t width = getAccessWidth(turn(store.at, chunk.turned), type, std::ssize(elements));
      for (int64_t first = 0; first < std::ssize(elements); first += width) {
        Value piece = elements[first];
        if (width > 1)
          piece = LLVM::PoisonOp::create(b, withLanes(piece.getType(), width));
        for (int64_t lane = 0; width > 1 && lane < width; ++lane)
          piece =
              LLVM::InsertElementOp::create(b, piece, elements[first + lane], body.constant(lane));
        LLVM::StoreOp::create(b, piece,
                              body.getAddress(store.buffer, store.at, type, chunk.points[first]),
                              width * getElementBytes(type));
      }
    }
    return SmallVector<Value>();
  });
}

//===----------------------------------------------------------------------===//
// Between threads
//===----------------------------------------------------------------------===//

Value Thread::shuffle(Value value, int64_t distance, Value members) {
  auto word = [&](int64_t number) -> Value { return arith::ConstantIntOp::create(b, number, 32); };
  auto exchange = [&](Value bits) -> Value {
    return NVVM::ShflOp::create(b, b.getI32Type(), members, body.resize(bits, 32), word(distance),
                                word(kWarp - 1), NVVM::ShflKind::bfly, UnitAttr());
  };
  Type type = value.getType(), raw = b.getIntegerType(type.getIntOrFloatBitWidth());
  Value bits = b.createOrFold<arith::BitcastOp>(raw, value), wide = body.resize(bits, 64);
  Value result = body.resize(exchange(wide), 64);
  if (raw.isInteger(64)) {
    Value shift = arith::ConstantIntOp::create(b, 32, 64);
    Value high = body.resize(exchange(arith::ShRUIOp::create(b, wide, shift)), 64);
    result = arith::OrIOp::create(b, result, arith::ShLIOp::create(b, high, shift));
  }
  return b.createOrFold<arith::BitcastOp>(type, body.resize(result, raw.getIntOrFloatBitWidth()));
}

void Thread::barrier() { gpu::BarrierOp::create(b); }

Value Thread::allocateShared(Type type, int64_t count) {
  auto space = gpu::AddressSpaceAttr::get(b.getContext(), gpu::AddressSpace::Workgroup);
  return function.addWorkgroupAttribution(MemRefType::get({count}, type, AffineMap(), space),
                                          b.getLoc());
}

Value Thread::readShared(Value memory, Value index) {
  return memref::LoadOp::create(b, memory,
                                b.createOrFold<arith::IndexCastUIOp>(b.getIndexType(), index));
}

void Thread::writeShared(Value memory, Value index, Value value) {
  memref::StoreOp::create(b, value, memory,
                          b.createOrFold<arith::IndexCastUIOp>(b.getIndexType(), index));
}
