//===- GpuKernel.cpp - Loops over a GPU's threads -------------------------===//
//
// Neighbouring threads take neighbouring points of the last dimension, so that
// their accesses coalesce. If that dimension is reduced, a block shares each
// row and combines it through shuffles and shared memory. Otherwise each thread
// has a column to itself. Both loops stride by the grid, so any grid is right.
//
//===----------------------------------------------------------------------===//

#include "BodyEmitter.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

constexpr int64_t kWarp = 32, kColumnThreads = 256, kMaxRowThreads = 512, kElementsPerThread = 4;
/// An f32 accumulator takes at most this many terms.
constexpr int64_t kLongSum = 4096;

class GpuEmitter {
public:
  GpuEmitter(ImplicitLocOpBuilder &builder, gpu::GPUFuncOp function, const Nest &nest,
             ArrayRef<int64_t> bounds, KernelArguments arguments)
      : b(builder), body(builder, nest, std::move(arguments)), function(function), nest(nest),
        length(nest.count(nest.reduced).upperBound(bounds)) {
    for (unsigned dim : llvm::seq(nest.getRank()))
      (nest.isReduced(dim) ? reducedDims : parallelDims).push_back(dim);
    sharesRows = nest.isReduced(nest.getRank() - 1);
    threads = sharesRows ? std::clamp<int64_t>(std::bit_ceil<uint64_t>(length / kElementsPerThread),
                                               kWarp, kMaxRowThreads)
                         : kColumnThreads;
    team = sharesRows ? threads : 1;
  }

  void emit(LoweredKernel &kernel) {
    kernel.blockThreads = threads;
    kernel.tasks = nest.count(~nest.reduced) * team;
    kernel.taskElements = nest.count(nest.reduced);
    Value thread = read<gpu::ThreadIdOp>(), first = read<gpu::BlockIdOp>(),
          step = read<gpu::GridDimOp>();
    member = sharesRows ? thread : body.constant(0);
    if (!sharesRows) {
      first =
          arith::AddIOp::create(b, arith::MulIOp::create(b, first, body.constant(threads)), thread);
      step = arith::MulIOp::create(b, step, body.constant(threads));
    }
    body.loop(first, body.evaluate(nest.count(~nest.reduced)), step, {},
              [&](Value row, ValueRange) {
                Point point(nest.getRank());
                body.unflatten(row, parallelDims, point);
                for (ArrayRef<int> reduces : body.getPasses())
                  emitPass(reduces, point);
                emitStores(point);
                return SmallVector<Value>();
              });
  }

private:
  template <typename Op>
  Value read() {
    return arith::IndexCastUIOp::create(b, b.getI64Type(), Op::create(b, gpu::Dimension::x));
  }

  void onlyIfZero(Value value, function_ref<void()> emitThen) {
    Value isZero = arith::CmpIOp::create(b, arith::CmpIPredicate::eq, value, body.constant(0));
    auto branch = scf::IfOp::create(b, isZero, /*withElseRegion=*/false);
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(branch.thenBlock());
    emitThen();
  }

  /// Visits this thread's share of the row.
  SmallVector<Value> alongRow(Point outer, ArrayRef<int> roots, ValueRange carried,
                              function_ref<SmallVector<Value>(Point &, ValueRange)> visit) {
    body.hoist(roots, nest.reduced, outer);
    return body.loop(member, body.evaluate(nest.count(nest.reduced)), body.constant(team), carried,
                     [&](Value position, ValueRange values) {
                       Point point = outer;
                       body.unflatten(position, reducedDims, point);
                       return visit(point, values);
                     });
  }

  /// Gives every thread of the block the combination of all their values.
  Value combineBlock(int reduce, Value value) {
    for (int32_t distance = kWarp / 2; distance > 0; distance /= 2)
      value = body.combine(reduce, value,
                           gpu::ShuffleOp::create(b, value, distance, kWarp, gpu::ShuffleMode::XOR)
                               .getShuffleResult());
    int64_t warps = threads / kWarp;
    if (warps == 1)
      return value;
    auto space = gpu::AddressSpaceAttr::get(b.getContext(), gpu::AddressSpace::Workgroup);
    Value shared = function.addWorkgroupAttribution(
        MemRefType::get({warps}, value.getType(), AffineMap(), space), b.getLoc());
    auto asIndex = [&](Value index) -> Value {
      return b.createOrFold<arith::IndexCastUIOp>(b.getIndexType(), index);
    };
    onlyIfZero(arith::RemUIOp::create(b, member, body.constant(kWarp)), [&] {
      memref::StoreOp::create(b, value, shared,
                              asIndex(arith::DivUIOp::create(b, member, body.constant(kWarp))));
    });
    gpu::BarrierOp::create(b);
    value = memref::LoadOp::create(b, shared, asIndex(body.constant(0)));
    for (int64_t warp = 1; warp < warps; ++warp)
      value = body.combine(reduce, value,
                           memref::LoadOp::create(b, shared, asIndex(body.constant(warp))));
    // The block's next row writes the same memory.
    gpu::BarrierOp::create(b);
    return value;
  }

  void emitPass(ArrayRef<int> reduces, Point &point) {
    auto accumulators = llvm::map_to_vector(reduces, [&](int reduce) {
      return body.getIdentity(reduce, body.getAccumulatorType(reduce, length > kLongSum * team));
    });
    accumulators =
        alongRow(point, body.getTerms(reduces), accumulators, [&](Point &inner, ValueRange values) {
          SmallVector<Value> next;
          for (auto [reduce, value] : llvm::zip_equal(reduces, values))
            next.push_back(body.accumulate(reduce, value, inner));
          return next;
        });
    for (auto [reduce, value] : llvm::zip_equal(reduces, accumulators))
      point.values[reduce] = body.narrow(reduce, sharesRows ? combineBlock(reduce, value) : value);
  }

  void emitStores(Point &point) {
    SmallVector<Nest::Store> full = body.getStores(/*perRow=*/false);
    auto roots = llvm::map_to_vector(full, [](const Nest::Store &store) { return store.node; });
    if (!full.empty())
      alongRow(point, roots, {}, [&](Point &inner, ValueRange) {
        body.emitStores(full, inner);
        return SmallVector<Value>();
      });
    if (SmallVector<Nest::Store> perRow = body.getStores(/*perRow=*/true); !perRow.empty())
      onlyIfZero(member, [&] { body.emitStores(perRow, point); });
  }

  ImplicitLocOpBuilder &b;
  BodyEmitter body;
  gpu::GPUFuncOp function;
  const Nest &nest;
  int64_t length; // Of a row, at the bounds.
  SmallVector<unsigned> parallelDims, reducedDims;
  bool sharesRows = false;
  int64_t threads = 0, team = 1; // In a block, and on one row.
  Value member;                  // This thread's place in its team.
};

} // namespace

void tide::emitGpuKernel(const Nest &nest, ArrayRef<int64_t> bounds, LoweredKernel &kernel) {
  auto b = ImplicitLocOpBuilder::atBlockEnd(kernel.module.getLoc(), kernel.module.getBody());
  b.setInsertionPointToStart(gpu::GPUModuleOp::create(b, "device").getBody());
  SmallVector<Type> types(kernel.numBuffers,
                          LLVM::LLVMPointerType::get(b.getContext(), /*global*/ 1));
  types.append(1 + bounds.size() + kernel.numStreams, b.getI64Type());
  auto function = gpu::GPUFuncOp::create(b, kernel.name, b.getFunctionType(types, {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), b.getUnitAttr());
  b.setInsertionPointToStart(&function.front());
  ValueRange all = function.getArguments(), scalars = all.drop_front(kernel.numBuffers);
  KernelArguments arguments{.buffers = all.take_front(kernel.numBuffers),
                            .symbols = scalars.slice(1, bounds.size()),
                            .streams = scalars.take_back(kernel.numStreams),
                            .seed = scalars.front()};
  GpuEmitter(b, function, nest, bounds, std::move(arguments)).emit(kernel);
  gpu::ReturnOp::create(b);
  function.setKnownBlockSizeAttr(
      b.getDenseI32ArrayAttr({static_cast<int32_t>(kernel.blockThreads), 1, 1}));
}
