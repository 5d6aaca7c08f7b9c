// RUN: lowtide-opt %s --tide-lower-kernels | FileCheck %s

// The host computes each exponential once: in whole vectors, and in a masked tail.
// CHECK: func.func @lowtide_0_exp_rows
// CHECK: math.exp %{{.*}} : vector<16xf32>
// CHECK: vector.create_mask
// CHECK: math.exp
// CHECK-NOT: math.exp
// CHECK: llvm.intr.masked.store
tide.graph version 2 bounds [64] {
  %x = tide.input 0 <[s0, 1000]> : tensor<?x1000xf32>
  %y = tide.kernel(%x) space <[s0, 1000]> reducing [1] layouts [#tide.layout<[s0, 1000]>]
      : (tensor<?x1000xf32>) -> tensor<?x1000xf32> {
    %u = tide.load 0 at <[1000, 1]> : f32
    %e = math.exp %u : f32
    %s = tide.reduce add %e : f32
    %p = arith.divf %e, %s : f32
    tide.store %p to 0 at <[1000, 1]> : f32
  }
  tide.end_forward %y : tensor<?x1000xf32>
}
