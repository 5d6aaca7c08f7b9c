// RUN: lowtide-opt %s --tide-plan | FileCheck %s

// Either side may be 512, but the result never has more than 1,024 elements.
// CHECK: peak_bytes = 4096
!t = tensor<?x?xf32>
tide.graph version 2 bounds [512, 512]
    attributes {products = [#tide.size<s0 * s1>], product_bounds = array<i64: 1024>} {
  %x = tide.input 0 <[s0, s1]> : !t
  %y = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[s0, s1]>] {out = "out"} : (!t) -> !t
  tide.end_forward %y : !t
}
