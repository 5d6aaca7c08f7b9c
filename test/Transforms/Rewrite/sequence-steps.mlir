// RUN: lowtide-opt %s --tide-sequence-steps | FileCheck %s
// RUN: lowtide-opt %s --tide-plan --remarks-filter=tide-search 2>&1 | FileCheck %s --check-prefix=PICKED

// A backward that is not known to be linear stays where it is.
// RUN: sed 's/linear \[\[0, 1\]\]/linear [[0], [1]]/' %s | lowtide-opt --tide-sequence-steps \
// RUN:   | FileCheck %s --check-prefix=STAYS

// So does one whose calls draw, unless they may do so in any order.
// RUN: sed 's/pure "test::loss"/random "test::loss"/' %s > %t
// RUN: lowtide-opt %t --tide-sequence-steps=drawing | FileCheck %s --check-prefix=STAYS
// RUN: sed 's/version 2/& attributes {free_draws}/' %t > %t.free
// RUN: lowtide-opt %t.free --tide-sequence-steps | FileCheck %s --check-prefix=STAYS
// RUN: lowtide-opt %t.free --tide-sequence-steps=drawing | FileCheck %s

// CHECK:     training_steps = 2
// CHECK:     "test::product"(%2, %0)
// CHECK:     "test::slope"
// CHECK:     "test::product"(%1, %0)
// CHECK:     "test::slope"
// CHECK:     tide.tangent
// CHECK-NOT: tide.call

// PICKED: the variant 'form 1'

// STAYS: training_steps = 2
// STAYS: tide.tangent
// STAYS: "test::slope"
!w = tensor<8x8xf32>
!h = tensor<4096x8xf32>
!s = tensor<f32>
#w = #tide.layout<[8, 8]>
#h = #tide.layout<[4096, 8]>
#s = #tide.layout<[]>
#each = #tide.rule<product linear [[0], [1]]>
#sum = #tide.rule<other linear [[0, 1]]>
#work = #tide.size<1000000000>
tide.graph version 2 {
  %w = tide.input 0 <[8, 8]> : !w
  %x1 = tide.input 1 <[4096, 8]> : !h
  %x2 = tide.input 2 <[4096, 8]> : !h
  %h1 = tide.call pure "test::product"(%x1, %w) layouts [#h] {flops = #work, rule = #each} : (!h, !w) -> !h
  %l1 = tide.call pure "test::loss"(%h1) layouts [#s] : (!h) -> !s
  %h2 = tide.call pure "test::product"(%x2, %w) layouts [#h] {flops = #work, rule = #each} : (!h, !w) -> !h
  %l2 = tide.call pure "test::loss"(%h2) layouts [#s] : (!h) -> !s
  %y = tide.call pure "test::add"(%l1, %l2) layouts [#s] : (!s, !s) -> !s
  tide.end_forward %y : !s
  %g = tide.tangent 0 <[]> : !s
  %d2 = tide.call pure "test::slope"(%g, %h2) layouts [#w] {rule = #each} : (!s, !h) -> !w
  %d1 = tide.call pure "test::slope"(%g, %h1) layouts [#w] {rule = #each} : (!s, !h) -> !w
  %dw = tide.call pure "test::add"(%d2, %d1) layouts [#w] {rule = #sum} : (!w, !w) -> !w
  tide.gradient 0 is %dw : !w
}
