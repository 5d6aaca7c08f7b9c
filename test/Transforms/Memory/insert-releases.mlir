// RUN: lowtide-opt %s --tide-insert-releases | FileCheck %s

// CHECK: %[[X:.*]] = tide.input 0
// CHECK: %[[W:.*]] = tide.input 1
// CHECK: %[[UNUSED:.*]] = tide.input 2
// CHECK-NEXT: tide.release %[[UNUSED]]
// CHECK: %[[B:.*]] = tide.buffer
// CHECK-NEXT: aten::mul
// CHECK-NEXT: tide.release %[[X]]
// CHECK-NEXT: tide.end_forward
// CHECK-NEXT: tide.release %[[B]]
// CHECK-NEXT: %[[G:.*]] = tide.tangent
// CHECK-NEXT: aten::sin
// CHECK-NEXT: tide.release %[[G]]
// CHECK-NEXT: aten::mul
// CHECK-NEXT: tide.release %[[W]]
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %w = tide.input 1 <[64]> : tensor<64xf32>
  %unused = tide.input 2 <[64]> : tensor<64xf32>
  %b = tide.buffer owned <256>
  %y = tide.call pure "aten::mul"(%x, %w) into(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %h = tide.call pure "aten::sin"(%g) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %d = tide.call pure "aten::mul"(%h, %w) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}
