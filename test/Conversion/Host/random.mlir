// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels | FileCheck %s

// Philox has ten rounds, each with two multiplications, and the host keeps its words in i64s.
// CHECK-LABEL: func.func @lowtide_0_random
// CHECK-COUNT-10: arith.constant dense<3528531795> : vector<{{[0-9]+}}xi64>
// CHECK: arith.{{[su]}}itofp
tide.graph version 2 {
  %x = tide.input 0 <[4096]> : tensor<4096xf32>
  %y = tide.kernel(%x) space <[4096]> layouts [#tide.layout<[4096]>]
      : (tensor<4096xf32>) -> tensor<4096xf32> {
    %u = tide.load 0 at <[1]> : f32
    %r = tide.random 7 at <[1]>
    %v = arith.mulf %u, %r : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<4096xf32>
}
