// RUN: lowtide-opt %s --tide-stage-backward=stage-bytes=256 | FileCheck %s

// The gradient of %w is ready first, but waits until backward has read %w.
// CHECK: aten::sin
// CHECK-NEXT: aten::mul
// CHECK-NEXT: tide.gradient 1
// CHECK-NEXT: tide.end_stage
// CHECK-NEXT: aten::cos
// CHECK-NEXT: tide.gradient 0
// CHECK-NOT: tide.end_stage
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %w = tide.input 1 <[64]> : tensor<64xf32>
  tide.end_forward %x : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %dw = tide.call pure "aten::sin"(%g) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %h = tide.call pure "aten::mul"(%g, %w) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %dx = tide.call pure "aten::cos"(%h) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %dx : tensor<64xf32>
  tide.gradient 1 is %dw : tensor<64xf32>
}
