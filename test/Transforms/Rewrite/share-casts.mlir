// RUN: lowtide-opt %s --tide-share-casts | FileCheck %s

!h = tensor<8x8xbf16>
#l = #tide.layout<[8, 8]>

// A transposed cast is another, and an output keeps its own memory.
// CHECK: %[[FIRST:.*]] = tide.kernel
// CHECK: %[[TURNED:.*]] = tide.kernel
// CHECK: %[[OUTPUT:.*]] = tide.kernel
// CHECK: %[[Y:.*]] = tide.call pure "example::f"(%[[FIRST]], %[[FIRST]], %[[TURNED]])
// CHECK: tide.end_forward %[[Y]], %[[OUTPUT]]
tide.graph version 2 {
  %x = tide.input 0 <[8, 8]> : tensor<8x8xf32>
  %first = tide.kernel(%x) space <[8, 8]> layouts [#l] : (tensor<8x8xf32>) -> tensor<8x8xbf16> {
    %u = tide.load 0 at <[8, 1]> : f32
    %v = arith.truncf %u : f32 to bf16
    tide.store %v to 0 at <[8, 1]> : bf16
  }
  %second = tide.kernel(%x) space <[8, 8]> layouts [#l] : (tensor<8x8xf32>) -> tensor<8x8xbf16> {
    %u = tide.load 0 at <[8, 1]> : f32
    %v = arith.truncf %u : f32 to bf16
    tide.store %v to 0 at <[8, 1]> : bf16
  }
  %turned = tide.kernel(%x) space <[8, 8]> layouts [#l] : (tensor<8x8xf32>) -> tensor<8x8xbf16> {
    %u = tide.load 0 at <[1, 8]> : f32
    %v = arith.truncf %u : f32 to bf16
    tide.store %v to 0 at <[8, 1]> : bf16
  }
  %output = tide.kernel(%x) space <[8, 8]> layouts [#l] : (tensor<8x8xf32>) -> tensor<8x8xbf16> {
    %u = tide.load 0 at <[8, 1]> : f32
    %v = arith.truncf %u : f32 to bf16
    tide.store %v to 0 at <[8, 1]> : bf16
  }
  %y = tide.call pure "example::f"(%first, %second, %turned) layouts [#l] : (!h, !h, !h) -> !h
  tide.end_forward %y, %output : !h, !h
}
