// RUN: lowtide-opt %s --split-input-file --tide-print-liveness --verify-diagnostics

// A read through a view keeps the whole storage alive, and a view alone does not.
tide.graph version 2 {
  // expected-remark @+1 {{256 bytes, live [-1, 0]}}
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-remark @+1 {{256 bytes, live [0, 4], saved}}
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %half = tide.view %a <[32] strides [2]> : tensor<64xf32> to tensor<32xf32>
  // expected-remark @+1 {{256 bytes, live [1, 2], output}}
  %y = tide.call pure "aten::cos"(%a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  // expected-remark @+1 {{256 bytes, live [3, 4]}}
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  // expected-remark @+1 {{256 bytes, live [4, 5], gradient}}
  %d = tide.call pure "aten::f"(%g, %half) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<32xf32>) -> tensor<64xf32>
  %late = tide.view %y <[64]> : tensor<64xf32> to tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}
