// RUN: lowtide-opt %s --tide-delay-waits | FileCheck %s

// A third transfer makes the first wait. The second waits for its reader, and the third for the end.
// CHECK:      "test::first"
// CHECK-NEXT: "test::second"
// CHECK-NEXT: "test::wait_first"
// CHECK-NEXT: "test::third"
// CHECK-NEXT: "test::work"
// CHECK-NEXT: "test::wait_second"
// CHECK-NEXT: tide.view
// CHECK-NEXT: "test::read"
// CHECK-NEXT: "test::wait_third"
// CHECK-NEXT: tide.end_forward
!t = tensor<4xf32>
#l = #tide.layout<[4]>
tide.graph version 2 {
  %x = tide.input 0 <[4]> : !t
  %a = tide.call ordered "test::first"(%x) layouts [#l] {pending} : (!t) -> !t
  %ra = tide.call ordered "test::wait_first"(%a, %x) layouts [#l] : (!t, !t) -> !t
  %b = tide.call ordered "test::second"(%x) layouts [#l] {pending} : (!t) -> !t
  %rb = tide.call ordered "test::wait_second"(%b, %x) layouts [#l] : (!t, !t) -> !t
  %view = tide.view %rb <[4]> : !t to !t
  %c = tide.call ordered "test::third"(%x) layouts [#l] {pending} : (!t) -> !t
  %rc = tide.call ordered "test::wait_third"(%c, %x) layouts [#l] : (!t, !t) -> !t
  %w = tide.call pure "test::work"(%x) layouts [#l] : (!t) -> !t
  %y = tide.call pure "test::read"(%w, %view) layouts [#l] : (!t, !t) -> !t
  tide.end_forward %y : !t
}
