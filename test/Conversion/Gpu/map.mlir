// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels=target=cuda | FileCheck %s

// A thread moves 128 bits at a time, and strides by the grid with indices of 32 bits.
// CHECK-LABEL: gpu.func @lowtide_0_map
// CHECK: gpu.grid_dim x
// CHECK: scf.for {{.*}} : i32 {
// CHECK: llvm.load {{.*}} {alignment = 16 : i64} {{.*}} -> vector<4xf32>
// CHECK: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xf32>
tide.graph version 2 {
  %x = tide.input 0 <[1048576]> : tensor<1048576xf32>
  %y = tide.kernel(%x) space <[1048576]> layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>) -> tensor<1048576xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<1048576xf32>
}

// -----

// An odd offset cannot be aligned, so those elements are loaded one by one.
// CHECK-LABEL: gpu.func @lowtide_0_map
// CHECK-NOT: llvm.load {{.*}} -> vector
// CHECK: llvm.load {{.*}} {alignment = 4 : i64} {{.*}} -> f32
// CHECK-NOT: llvm.load {{.*}} -> vector
// CHECK: gpu.return
tide.graph version 2 {
  %x = tide.input 0 <[1048577]> : tensor<1048577xf32>
  %y = tide.kernel(%x) space <[1048576]> layouts [#tide.layout<[1048576]>]
      : (tensor<1048577xf32>) -> tensor<1048576xf32> {
    %u = tide.load 0 at <[1] offset 1> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<1048576xf32>
}

// -----

// Indices have 64 bits only where 32 may not hold them.
// CHECK-LABEL: gpu.func @lowtide_0_map
// CHECK: scf.for {{.*}} : i64 {
tide.graph version 2 {
  %x = tide.input 0 <[4294967296]> : tensor<4294967296xf32>
  %y = tide.kernel(%x) space <[4294967296]> layouts [#tide.layout<[4294967296]>]
      : (tensor<4294967296xf32>) -> tensor<4294967296xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<4294967296xf32>
}
