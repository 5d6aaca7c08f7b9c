// RUN: lowtide-opt %s --split-input-file --tide-drop-absent | FileCheck %s

!t = tensor<4x8xbf16>
#l = #tide.layout<[4, 8]>

// A sum of halves is taken between casts. The zeros may lie in any order.
// CHECK-LABEL: tide.graph
// CHECK:      %[[G:.*]] = tide.tangent 0
// CHECK-NEXT: %[[D:.*]] = tide.call pure "example::back"(%[[G]])
// CHECK-NEXT: tide.gradient 0 is %[[D]]
tide.graph version 2 {
  %x = tide.input 0 <[4, 8]> : !t
  tide.end_forward %x : !t
  %g = tide.tangent 0 <[4, 8]> : !t
  %none = tide.call pure "example::zeros"() layouts [#tide.layout<[4, 8] strides [1, 4]>] {tide.absent} : () -> !t
  %sum = tide.kernel(%none, %g) space <[4, 8]> layouts [#l] : (!t, !t) -> !t {
    %u = tide.load 0 at <[1, 4]> : bf16
    %v = tide.load 1 at <[8, 1]> : bf16
    %a = arith.extf %u : bf16 to f32
    %b = arith.extf %v : bf16 to f32
    %c = arith.addf %a, %b : f32
    %w = arith.truncf %c : f32 to bf16
    tide.store %w to 0 at <[8, 1]> : bf16
  }
  %d = tide.call pure "example::back"(%sum) layouts [#l] : (!t) -> !t
  tide.gradient 0 is %d : !t
}

// -----

!t = tensor<8x8xf32>
#l = #tide.layout<[8, 8]>

// One sum transposes its term, and the other is a gradient, which a tangent cannot be.
// CHECK-LABEL: tide.graph
// CHECK-NOT: tide.absent
// CHECK-COUNT-2: arith.addf
tide.graph version 2 {
  %x = tide.input 0 <[8, 8]> : !t
  %y = tide.input 1 <[8, 8]> : !t
  tide.end_forward %x : !t
  %g = tide.tangent 0 <[8, 8]> : !t
  %none = tide.call pure "example::zeros"() layouts [#l] {tide.absent} : () -> !t
  %turned = tide.kernel(%g, %none) space <[8, 8]> layouts [#l] : (!t, !t) -> !t {
    %u = tide.load 0 at <[1, 8]> : f32
    %v = tide.load 1 at <[8, 1]> : f32
    %w = arith.addf %u, %v : f32
    tide.store %w to 0 at <[8, 1]> : f32
  }
  %dx = tide.call pure "example::back"(%turned) layouts [#l] : (!t) -> !t
  %dy = tide.kernel(%g, %none) space <[64]> layouts [#l] : (!t, !t) -> !t {
    %u = tide.load 0 at <[1]> : f32
    %v = tide.load 1 at <[1]> : f32
    %w = arith.addf %u, %v : f32
    tide.store %w to 0 at <[1]> : f32
  }
  tide.gradient 0 is %dx : !t
  tide.gradient 1 is %dy : !t
}
