// RUN: lowtide-opt %s --tide-merge-recomputation | FileCheck %s
// RUN: sed '/^  %%seen/,/^  }/d' %s | lowtide-opt --tide-merge-recomputation | FileCheck %s --check-prefix=ALONE

// A stream reads the value before the call does, so it cannot be made again after that.
// CHECK: tide.tangent
// CHECK-NOT: :2 = tide.kernel
// ALONE: :2 = tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[1048576]> : tensor<1048576xf32>
  %y = tide.kernel(%x) space <[1048576]> layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>) -> tensor<1048576xf32> {
    %u = tide.load 0 at <[1]> : f32
    %e = math.exp %u : f32
    tide.store %e to 0 at <[1]> : f32
  }
  tide.end_forward %x : tensor<1048576xf32>
  %g = tide.tangent 0 <[1048576]> : tensor<1048576xf32>
  %seen = tide.stream(%y) over <2> by 1 dims [0, 0] layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>) -> tensor<1048576xf32> {
    tide.graph version 2 bounds [2, 1] {
      %from = tide.input 0 <[524288]> : tensor<524288xf32>
      %to = tide.input 1 <[524288]> : tensor<524288xf32>
      tide.write %from to %to : tensor<524288xf32>
      tide.end_forward
    }
  }
  %dx = tide.kernel(%x, %g) space <[1048576]> layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>, tensor<1048576xf32>) -> tensor<1048576xf32> {
    %u = tide.load 0 at <[1]> : f32
    %t = tide.load 1 at <[1]> : f32
    %e = math.exp %u : f32
    %v = arith.mulf %e, %t : f32
    tide.store %v to 0 at <[1]> : f32
  }
  %dw = tide.call pure "test::use"(%y, %dx) layouts [#tide.layout<[1048576]>]
      : (tensor<1048576xf32>, tensor<1048576xf32>) -> tensor<1048576xf32>
  tide.gradient 0 is %dw : tensor<1048576xf32>
}
