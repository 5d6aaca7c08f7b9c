// RUN: lowtide-opt %s --tide-stream=limit=4096 | FileCheck %s
// RUN: sed 's/rounds = false/rounds = true/' %s | lowtide-opt --tide-stream=limit=4096 \
// RUN:   | FileCheck %s --check-prefix=ROUNDS
// RUN: sed 's/<window/<parallel/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=LOOP

// The piece stands in for the call, and is told the row at which its tile starts.
// CHECK: tide.stream(%{{.*}}) over <64> by 16
// CHECK:   tide.call pure "example::band_piece"{{.*}}arguments = [#tide.operand<0>, #tide.size<16 * s0 - 16>]

// Forward's outputs must not depend on the plan.
// ROUNDS-NOT: tide.call pure "example::band_piece"

// LOOP: error: {{.*}} needs a piece for each window, and for no other factor
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
  %band = tide.call pure "example::band"(%h) layouts [#tide.layout<[64, 256]>]
      {arguments = [#tide.operand<0>],
       rule = #tide.rule<other factors [<window [0, 0] piece <callee = "example::band_piece", flops = <16384>, workspace = <0>, rounds = false>>]>}
      : (tensor<64x256xf32>) -> tensor<64x256xf32>
  %y = tide.kernel(%band) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
      : (tensor<64x256xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %m = tide.reduce max %u : f32
    tide.store %m to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<64xf32>
}
