// RUN: lowtide-opt %s --tide-hoist-comparisons | FileCheck %s

// Backward only tests the sign of the first value. It multiplies by the second, too.
// CHECK:      %[[MASK:.*]] = tide.kernel({{.*}} -> tensor<32768xi1>
// CHECK:        arith.cmpf ogt
// CHECK:      %[[USED:.*]] = tide.call opaque "test::used"
// CHECK-NEXT: tide.end_forward
// CHECK:      tide.kernel(%{{[0-9]+}}, %[[MASK]])
// CHECK-NOT:    arith.cmpf
// CHECK:      tide.kernel(%[[USED]], %{{[0-9]+}})
// CHECK:        arith.cmpf
tide.graph version 2 {
  %x = tide.input 0 <[32768]> : tensor<32768xf32>
  %tested = tide.call opaque "test::tested"() layouts [#tide.layout<[32768]>] : () -> tensor<32768xf32>
  %used = tide.call opaque "test::used"() layouts [#tide.layout<[32768]>] : () -> tensor<32768xf32>
  tide.end_forward %x : tensor<32768xf32>
  %g = tide.tangent 0 <[32768]> : tensor<32768xf32>
  %a = tide.kernel(%tested, %g) space <[32768]> layouts [#tide.layout<[32768]>]
      : (tensor<32768xf32>, tensor<32768xf32>) -> tensor<32768xf32> {
    %u = tide.load 0 at <[1]> : f32
    %t = tide.load 1 at <[1]> : f32
    %zero = arith.constant 0.0 : f32
    %positive = arith.cmpf ogt, %u, %zero : f32
    %v = arith.select %positive, %t, %zero : f32
    tide.store %v to 0 at <[1]> : f32
  }
  %b = tide.kernel(%used, %a) space <[32768]> layouts [#tide.layout<[32768]>]
      : (tensor<32768xf32>, tensor<32768xf32>) -> tensor<32768xf32> {
    %u = tide.load 0 at <[1]> : f32
    %t = tide.load 1 at <[1]> : f32
    %zero = arith.constant 0.0 : f32
    %positive = arith.cmpf ogt, %u, %zero : f32
    %product = arith.mulf %u, %t : f32
    %v = arith.select %positive, %product, %zero : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.gradient 0 is %b : tensor<32768xf32>
}
