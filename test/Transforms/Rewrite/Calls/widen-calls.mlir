// RUN: lowtide-opt %s --tide-widen-calls | FileCheck %s

!t = tensor<64x64xbf16>
#l = #tide.layout<[64, 64]>
#mask = #tide.layout<[64, 64] strides [0, 1]>
#wide = #tide.rule<other forms [<wide [#l, #mask, #l] flops <10000000> workspace <0> rule <other>>]>

tide.graph version 2 {
  %x = tide.input 0 <[64, 64]> : !t
  %mask = tide.input 1 <[64, 64] strides [0, 1]> : !t

  // A broadcast operand stays one.
  // CHECK: tide.kernel{{.*}} space <[64, 64]> {{.*}} {tide.widened} {{.*}} -> tensor<64x64xf32>
  // CHECK: tide.kernel{{.*}} space <[1, 64]> {{.*}} {tide.widened} {{.*}} -> tensor<1x64xf32>
  // CHECK: %[[WIDE:.*]] = tide.call pure "example::slow"{{.*}} -> tensor<64x64xf32>
  // CHECK-NEXT: tide.kernel(%[[WIDE]]) {{.*}} {tide.widened} {{.*}} -> tensor<64x64xbf16>
  %a = tide.call pure "example::slow"(%x, %mask) layouts [#l]
      {flops = #tide.size<40000000>, rule = #wide} : (!t, !t) -> !t

  // CHECK: tide.call pure "example::close"{{.*}} -> tensor<64x64xbf16>
  %b = tide.call pure "example::close"(%x, %mask) layouts [#l]
      {flops = #tide.size<12000000>, rule = #wide} : (!t, !t) -> !t

  // CHECK: tide.call pure "example::wasteful"{{.*}} -> tensor<64x64xf32>
  %c = tide.call pure "example::wasteful"(%x, %mask) layouts [#l]
      {flops = #tide.size<10000000>, workspace = #tide.size<100000>, rule = #wide} : (!t, !t) -> !t

  // CHECK: tide.call pure "example::wasteful_and_fast"{{.*}} -> tensor<64x64xbf16>
  %d = tide.call pure "example::wasteful_and_fast"(%x, %mask) layouts [#l]
      {flops = #tide.size<1000000>, workspace = #tide.size<100000>, rule = #wide} : (!t, !t) -> !t
  tide.end_forward %a, %b, %c, %d : !t, !t, !t, !t
}
