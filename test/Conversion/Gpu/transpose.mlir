// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels=target=cuda | FileCheck %s

// A tile of 32 by 32 passes through shared memory, whose rows are padded to 33.
// CHECK-LABEL: gpu.func @lowtide_0_map
// CHECK-SAME: workgroup(%[[TILE:[a-z0-9]+]] : memref<1056xf32
// CHECK: llvm.load
// CHECK: memref.store %{{.*}}, %[[TILE]]
// CHECK: barrier
// CHECK: memref.load %[[TILE]]
// CHECK: llvm.store
tide.graph version 2 {
  %x = tide.input 0 <[1024, 512]> : tensor<1024x512xf32>
  %y = tide.kernel(%x) space <[512, 1024]> layouts [#tide.layout<[512, 1024]>]
      : (tensor<1024x512xf32>) -> tensor<512x1024xf32> {
    %u = tide.load 0 at <[1, 512]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1024, 1]> : f32
  }
  tide.end_forward %y : tensor<512x1024xf32>
}
