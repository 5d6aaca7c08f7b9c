// RUN: lowtide-opt %s --split-input-file --tide-assign-buffers | FileCheck %s

// A saved value is donated to backward, and the buffer escapes as a gradient.
// CHECK-LABEL: tide.graph
// CHECK: %[[B:.*]] = tide.buffer owned <256>
// CHECK: "aten::sin"(%{{.*}}) into(%[[B]])
// CHECK: tide.kernel(%{{.*}}) into(%[[B]])
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %x : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %d = tide.kernel(%a) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.gradient 0 is %d : tensor<64xf32>
}

// -----

// Not while the operand is still needed, nor if it is read at other points.
// CHECK-LABEL: tide.graph
// CHECK: tide.buffer adopted
// CHECK: tide.buffer arena
// CHECK: tide.buffer owned
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.kernel(%a) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  %c = tide.kernel(%b) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[0]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %a, %c : tensor<64xf32>, tensor<64xf32>
}

// -----

// Of two inputs, only the donated one is overwritten.
// CHECK-LABEL: tide.graph
// CHECK: %[[Y:.*]] = tide.input 1
// CHECK: tide.buffer owned
// CHECK: tide.donate %[[Y]]
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %y = tide.input 1 donated <[64]> : tensor<64xf32>
  %a = tide.kernel(%x) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  %b = tide.kernel(%y) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %a, %b : tensor<64xf32>, tensor<64xf32>
}

// -----

// An update of an input happens in place.
// CHECK-LABEL: tide.graph
// CHECK: tide.donate
// CHECK-NOT: tide.buffer
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.kernel(%x) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.write %a to %x : tensor<64xf32>
  tide.end_forward
}
