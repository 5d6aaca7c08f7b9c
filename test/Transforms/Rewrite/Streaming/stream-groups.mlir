// RUN: lowtide-opt %s --tide-stream=limit=65536 | FileCheck %s

!x = tensor<1024x8xf32>
!h = tensor<1024x256xf32>
!w = tensor<16x8x256xf32>
#groups = #tide.groups<count = 16, remote = "example::remote", workspace = <0>>
#both = [#tide.operand<0>, #tide.operand<1>]

tide.graph version 2 {
  %x = tide.input 0 <[1024, 8]> : !x
  %w = tide.input 1 <[16, 8, 256]> : !w
  tide.end_forward %x : !x
  %g = tide.tangent 0 <[1024, 8]> : !x

  // A quarter of the rows meets a quarter of the matrices, and one more.
  // CHECK: tide.stream{{.*}} over <1024> by 256
  // CHECK: tide.call pure "example::grouped_piece"{{.*}}#tide.size<256 * s0 - 256>]{{.*}}count = 5
  %h = tide.call pure "example::grouped"(%g, %w) layouts [#tide.layout<[1024, 256]>]
      {arguments = #both, flops = #tide.size<4194304>,
       rule = #tide.rule<product factors [<window [0, -1, 0] piece <callee = "example::grouped_piece",
           flops = <4194304>, workspace = <0>, rounds = false>>] groups #groups>} : (!x, !w) -> !h

  // Each piece adds to the sum in place, and still learns where it starts.
  // CHECK: tide.call pure "example::outer_add"
  // CHECK-SAME: [#tide.operand<0>, #tide.operand<1>, #tide.operand<2>, #tide.size<256 * s0 - 256>]
  // CHECK-SAME: in_place
  %dw = tide.call pure "example::outer"(%x, %h) layouts [#tide.layout<[16, 8, 256]>]
      {arguments = #both, flops = #tide.size<4194304>,
       rule = #tide.rule<product factors [<window [0, 0, -1] piece <callee = "example::outer_piece",
           flops = <4194304>, workspace = <0>, rounds = true, adding = "example::outer_add">>]
           groups #groups>} : (!x, !h) -> !w
  tide.gradient 1 is %dw : !w
}
