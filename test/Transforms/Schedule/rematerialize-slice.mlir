// RUN: lowtide-opt %s --tide-search=budget=min | FileCheck %s

// One result of a kernel is made again from another, without the work before it.
// CHECK: tide.tangent
// CHECK: tide.kernel
// CHECK-NEXT: tide.load
// CHECK-NEXT: arith.negf
// CHECK-NEXT: tide.store
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %n = tide.call random "aten::randn_like"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %a, %b = tide.kernel(%n) space <[64]> layouts [#tide.layout<[64]>, #tide.layout<[64]>]
      : (tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
    %u = tide.load 0 at <[1]> : f32
    %v = math.exp %u : f32
    %w = arith.negf %v : f32
    tide.store %v to 0 at <[1]> : f32
    tide.store %w to 1 at <[1]> : f32
  }
  %y = tide.call pure "aten::sin"(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %wide = tide.call opaque "aten::repeat"(%g) layouts [#tide.layout<[256]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<256xf32>
  %h = tide.call opaque "aten::narrow"(%wide) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<256xf32>) -> tensor<64xf32>
  %d = tide.call pure "aten::addcmul"(%h, %a, %b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}
