// RUN: lowtide-opt %s --mlir-print-local-scope | FileCheck %s
// RUN: lowtide-opt %s | lowtide-opt --mlir-print-local-scope | FileCheck %s

// Version 1 spread a rule over several attributes, and over the callee's name.
// CHECK: tide.graph version 2
!t = tensor<8x8xf32>
#l = #tide.layout<[8, 8]>
tide.graph version 1 {
  %x = tide.input 0 <[8, 8]> : !t
  %w = tide.input 1 <[8, 8]> : !t

  // CHECK: "aten::mm"{{.*}}rule = #tide.rule<product with tf32 factors [<parallel [0, -1, 0]>, <reduced [1, 0, -1]>] linear {{\[}}[0], [1]] adding "aten::addmm">}
  %a = tide.call pure "aten::mm"(%x, %w) layouts [#l]
      {out = "out", flops = #tide.size<1024>, rate = "tf32_flops", adding = "aten::addmm",
       loops = [array<i32: 0, -1, 0>, array<i32: 1, 0, -1>]} : (!t, !t) -> !t

  // CHECK: rule = #tide.rule<attention with "backward|flash" factors [<parallel [0, 0] fixed <0>>, <window [1, 1] fixed <16> piece <callee = "lowtide::piece"{{.*}}>>] dense [0]>
  %b = tide.call pure "lowtide::flash_attention_backward"(%a) layouts [#l]
      {arguments = [#tide.operand<0>], flops = #tide.size<64>, rate = "attention_flops",
       loops = [array<i32: 0, 0>, array<i32: 1, 1>], dense = array<i32: 0>,
       fixed_workspace = [#tide.size<0>, #tide.size<16>],
       piece = #tide.piece<callee = "lowtide::piece", flops = <32>, workspace = <0>, rounds = false>}
      : (!t) -> !t

  // CHECK: "aten::convolution"{{.*}}rule = #tide.rule<convolution with tf32>}
  %c = tide.call pure "aten::convolution"(%b) layouts [#l] {flops = #tide.size<64>, rate = "tf32_flops"}
      : (!t) -> !t

  // CHECK: "aten::sort"{{.*}} {flops = #tide.size<64>} :
  %d = tide.call pure "aten::sort"(%c) layouts [#l] {flops = #tide.size<64>, rate = "scalar_ops"}
      : (!t) -> !t
  tide.end_forward %d : !t
}
