// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels=target=cuda | FileCheck %s

// The seed is read on the device, and the sequence is an argument. One Philox of ten rounds gives
// the four numbers of a chunk.
// CHECK-LABEL: gpu.func @lowtide_0_random
// CHECK-SAME: %[[SEED:[a-z0-9]+]]: !llvm.ptr<1>, %{{[a-z0-9]+}}: i64)
// CHECK: llvm.load %[[SEED]] {{.*}} -> i64
// CHECK-COUNT-10: arith.constant 3528531795 : i64
// CHECK-NOT: arith.constant 3528531795 : i64
tide.graph version 2 {
  %x = tide.input 0 <[1048576]> : tensor<1048576xf32>
  %y = tide.kernel(%x) space <[1048576]> layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>) -> tensor<1048576xf32> {
    %u = tide.load 0 at <[1]> : f32
    %r = tide.random 7 at <[1]>
    %v = arith.mulf %u, %r : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<1048576xf32>
}
