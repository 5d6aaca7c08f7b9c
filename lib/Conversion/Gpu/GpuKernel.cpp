//===- GpuKernel.cpp - A nest as a gpu.func -------------------------------===//
//
// The parameters are the buffers, a pointer to the seed, the symbols and the
// random sequences. The seed stays on the device so that drawing it never waits
// for the GPU. Every kernel strides by its grid, so any grid is right.
//
//===----------------------------------------------------------------------===//

#include "Thread.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

void tide::emitGpuKernel(const Nest &nest, ArrayRef<int64_t> bounds, LoweredKernel &kernel) {
  Mapping mapping = chooseMapping(nest, bounds);
  auto b = ImplicitLocOpBuilder::atBlockEnd(kernel.module.getLoc(), kernel.module.getBody());
  b.setInsertionPointToStart(gpu::GPUModuleOp::create(b, "device").getBody());
  SmallVector<Type> types(kernel.numBuffers + 1,
                          LLVM::LLVMPointerType::get(b.getContext(), /*global*/ 1));
  types.append(bounds.size() + kernel.numStreams, b.getI64Type());
  auto function = gpu::GPUFuncOp::create(b, kernel.name, b.getFunctionType(types, {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), b.getUnitAttr());
  function.setKnownBlockSizeAttr(
      b.getDenseI32ArrayAttr({static_cast<int32_t>(mapping.threads), 1, 1}));
  // Left to guess how many blocks should share a multiprocessor, ptxas may spill for it.
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(), b.getI32IntegerAttr(1));
  b.setInsertionPointToStart(&function.front());

  ValueRange all = function.getArguments();
  KernelArguments arguments{.buffers = all.take_front(kernel.numBuffers),
                            .symbols = all.slice(kernel.numBuffers + 1, bounds.size()),
                            .sequences = all.take_back(kernel.numStreams)};
  if (kernel.numStreams > 0)
    arguments.seed = LLVM::LoadOp::create(b, b.getI64Type(), all[kernel.numBuffers], 8);
  arguments.isOnGpu = true;
  Thread thread(b, function, nest, std::move(arguments),
                b.getIntegerType(mapping.needsWideIndices ? 64 : 32));
  if (mapping.family == Mapping::Family::Map)
    emitMap(thread, mapping, kernel);
  else if (mapping.family == Mapping::Family::Transpose)
    emitTranspose(thread, mapping, kernel);
  else
    emitReduction(thread, mapping, bounds, kernel);
  gpu::ReturnOp::create(b);

  kernel.blockThreads = mapping.threads;
  kernel.family = getFamilyName(mapping.family);
  kernel.movedBytes = estimateTraffic(nest, mapping, bounds);
}
