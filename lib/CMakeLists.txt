# The targets hold the layering: Planning and Runtime never see MLIR or LLVM, only the bridge sees
# PyTorch, and the compiler never links PyTorch.

add_library(LowtideSupport STATIC Support/Size.cpp)

add_subdirectory(Planning)

add_library(LowtideRuntime STATIC
  Runtime/Binding.cpp
  Runtime/Cpu/Attention.cpp
  Runtime/Cpu/BfloatProduct.cpp
  Runtime/Cpu/HostCode.cpp
  Runtime/Cuda/CudaCode.cpp
  Runtime/Cuda/Driver.cpp
  Runtime/Cuda/Link.cpp
  Runtime/Cuda/Replay.cpp
  Runtime/Executable.cpp
  Runtime/Format/ProgramChecker.cpp
  Runtime/Format/ProgramFile.cpp
  Runtime/Frame.cpp
  Runtime/Uses.cpp)
target_link_libraries(LowtideRuntime PUBLIC LowtideSupport ${CMAKE_DL_LIBS})

if(LOWTIDE_BUILD_BRIDGE)
  add_subdirectory(Runtime/Torch)
endif()

if(NOT LOWTIDE_BUILD_COMPILER)
  return()
endif()

add_library(LowtideMLIR INTERFACE)
target_include_directories(LowtideMLIR SYSTEM INTERFACE
  ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS} $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(LowtideMLIR INTERFACE MLIR LLVM)
add_dependencies(LowtideMLIR LowtideGenerated)

add_library(LowtideDialect STATIC
  Dialect/DataSizes.cpp
  Dialect/GraphFile.cpp
  Dialect/GraphVerifier.cpp
  Dialect/Layers.cpp
  Dialect/Layout.cpp
  Dialect/Library.cpp
  Dialect/LoopVerifier.cpp
  Dialect/Outcome.cpp
  Dialect/Reach.cpp
  Dialect/Rule.cpp
  Dialect/StreamOp.cpp
  Dialect/TideDialect.cpp
  Dialect/TideOps.cpp
  Dialect/Upgrade.cpp)
target_link_libraries(LowtideDialect PUBLIC LowtideMLIR LowtideSupport)

add_library(LowtideNest STATIC
  Nest/Nest.cpp
  Nest/NestBuilder.cpp
  Nest/NestIR.cpp)
target_link_libraries(LowtideNest PUBLIC LowtideDialect LowtidePlanning)

add_library(LowtideAnalysis STATIC
  Analysis/Cost.cpp
  Analysis/Liveness.cpp)
target_link_libraries(LowtideAnalysis PUBLIC LowtideNest)

add_library(LowtideTransforms STATIC
  Transforms/Cleanups.cpp
  Transforms/Fusion/Fuse.cpp
  Transforms/Fusion/FusionGraph.cpp
  Transforms/Fusion/NestFusion.cpp
  Transforms/Fusion/Variance.cpp
  Transforms/Memory/AssignBuffers.cpp
  Transforms/Memory/AssignOffsets.cpp
  Transforms/Memory/InsertReleases.cpp
  Transforms/Memory/PrintLiveness.cpp
  Transforms/Memory/VerifyPlan.cpp
  Transforms/FrontierFile.cpp
  Transforms/Pipeline.cpp
  Transforms/Remarks.cpp
  Transforms/Rewrite/AccumulateProducts.cpp
  Transforms/Rewrite/Calls/ChooseLayouts.cpp
  Transforms/Rewrite/Calls/GenerateGathers.cpp
  Transforms/Rewrite/Calls/GeneratePicks.cpp
  Transforms/Rewrite/Calls/LeaveStacks.cpp
  Transforms/Rewrite/Calls/UnfoldConvolutions.cpp
  Transforms/Rewrite/Calls/WidenCalls.cpp
  Transforms/Rewrite/DelayWaits.cpp
  Transforms/Rewrite/DropAbsent.cpp
  Transforms/Rewrite/HoistComparisons.cpp
  Transforms/Rewrite/Linearity.cpp
  Transforms/Rewrite/NarrowSaved.cpp
  Transforms/Rewrite/SequenceSteps.cpp
  Transforms/Rewrite/ShareCasts.cpp
  Transforms/Rewrite/SkipRows/IgnoredValues.cpp
  Transforms/Rewrite/SkipRows/SkipRows.cpp
  Transforms/Rewrite/Streaming/Advance.cpp
  Transforms/Rewrite/Streaming/Cut.cpp
  Transforms/Rewrite/Streaming/Halos.cpp
  Transforms/Rewrite/Streaming/Inflated.cpp
  Transforms/Rewrite/Streaming/JoinRows.cpp
  Transforms/Rewrite/Streaming/Large.cpp
  Transforms/Rewrite/Streaming/Long.cpp
  Transforms/Rewrite/Streaming/LoopBuilder.cpp
  Transforms/Rewrite/Streaming/Outline.cpp
  Transforms/Rewrite/Streaming/OutlineStrips.cpp
  Transforms/Rewrite/Streaming/PlanTiles.cpp
  Transforms/Rewrite/Streaming/Preparations.cpp
  Transforms/Rewrite/Streaming/Recast.cpp
  Transforms/Rewrite/Streaming/Rows.cpp
  Transforms/Rewrite/Streaming/Ties.cpp
  Transforms/Rewrite/Streaming/Tile.cpp
  Transforms/Rewrite/Streaming/TileSize.cpp
  Transforms/Rewrite/Streaming/Tiling.cpp
  Transforms/Rewrite/Streaming/WidenRows.cpp
  Transforms/Schedule/MergeRecomputation.cpp
  Transforms/Schedule/OverlapCopies.cpp
  Transforms/Schedule/ProblemFile.cpp
  Transforms/Schedule/RecomputeFusible.cpp
  Transforms/Schedule/Rematerialize.cpp
  Transforms/Schedule/Rematerializer.cpp
  Transforms/Schedule/StageBackward.cpp
  Transforms/Search.cpp
  Transforms/Utils.cpp
  Transforms/Variants.cpp)
target_link_libraries(LowtideTransforms PUBLIC LowtideAnalysis)

add_library(LowtideConversion STATIC
  Conversion/BodyEmitter.cpp
  Conversion/ConvertToLLVM.cpp
  Conversion/CoverAllNumbers.cpp
  Conversion/ExpandMath.cpp
  Conversion/Gpu/GpuKernel.cpp
  Conversion/Gpu/Map.cpp
  Conversion/Gpu/Mapping.cpp
  Conversion/Gpu/Reduction.cpp
  Conversion/Gpu/Thread.cpp
  Conversion/Gpu/Transpose.cpp
  Conversion/Host/HostKernel.cpp
  Conversion/Host/HostTranspose.cpp
  Conversion/Host/Interleaving.cpp
  Conversion/LowerKernels.cpp
  Conversion/Philox.cpp
  Conversion/Polynomials.cpp
  Conversion/QuarterTurns.cpp)
target_link_libraries(LowtideConversion PUBLIC LowtideAnalysis)

add_library(LowtideTarget STATIC
  Target/CodeGen.cpp
  Target/EmitProgram.cpp
  Target/ExportSteps.cpp
  Target/Libdevice.cpp
  Target/Linker.cpp
  Target/Ptxas.cpp
  Target/Report.cpp)
target_link_libraries(LowtideTarget PUBLIC LowtideConversion LowtideRuntime)

# Parsing MLIR's headers is half the time of each source.
target_precompile_headers(LowtideDialect PRIVATE
  <mlir/Dialect/Arith/IR/Arith.h> <mlir/Dialect/Linalg/IR/Linalg.h> <mlir/Dialect/Math/IR/Math.h>
  <mlir/IR/TypeUtilities.h> <mlir/Pass/Pass.h> <mlir/Pass/PassManager.h>)
foreach(part Nest Analysis Transforms Target)
  target_precompile_headers(Lowtide${part} REUSE_FROM LowtideDialect)
endforeach()
target_precompile_headers(LowtideConversion PRIVATE
  <mlir/Dialect/GPU/IR/GPUDialect.h> <mlir/Dialect/LLVMIR/NVVMDialect.h>
  <mlir/Dialect/Math/IR/Math.h> <mlir/Dialect/MemRef/IR/MemRef.h> <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/Dialect/Vector/IR/VectorOps.h> <mlir/Pass/Pass.h>)
