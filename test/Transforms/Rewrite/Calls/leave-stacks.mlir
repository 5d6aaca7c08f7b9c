// RUN: lowtide-opt %s --split-input-file --tide-leave-stacks | FileCheck %s
// RUN: lowtide-opt %s --split-input-file --tide-plan=budget=min | FileCheck %s --check-prefix=PLAN

!x = tensor<64x256xf32>
!w = tensor<8x256x256xf32>
#x = #tide.layout<[64, 256]>
#w = #tide.layout<[8, 256, 256]>
#product = #tide.rule<product groups <count = 8, remote = "example::fetching", workspace = <524288>>>
#outer = #tide.rule<product groups <count = 8, remote = "example::sending", workspace = <524288>>>

// The gradient is made on the host, so the device never holds a whole stack.
// PLAN: host_bytes = 2097152
// PLAN-SAME: peak_bytes = {{[0-9]{6} }}
// PLAN-NOT: tide.copy
// PLAN: tide.buffer host
tide.graph version 2 attributes {device = "t4", host_budget = 4194304} {
  %x = tide.input 0 <[64, 256]> : !x
  %w = tide.input 1 host <[8, 256, 256]> : !w
  // CHECK: tide.call pure "example::fetching"{{.*}}is_remote = true{{.*}}workspace = #tide.size<524288>
  %y = tide.call pure "example::grouped"(%x, %w) layouts [#x] {rule = #product} : (!x, !w) -> !x
  tide.end_forward %y : !x
  %g = tide.tangent 0 <[64, 256]> : !x
  // CHECK: tide.call pure "example::sending"{{.*}}out = "out"
  %dw = tide.call pure "example::outer"(%x, %g) layouts [#w] {rule = #outer} : (!x, !x) -> !w
  tide.gradient 1 consumed is %dw : !w
}

// -----

!x = tensor<64x256xf32>
!w = tensor<8x256x256xf32>
#x = #tide.layout<[64, 256]>
#w = #tide.layout<[8, 256, 256]>
#product = #tide.rule<product groups <count = 8, remote = "example::fetching", workspace = <524288>>>
#outer = #tide.rule<product groups <count = 8, remote = "example::sending", workspace = <524288>>>

tide.graph version 2 attributes {device = "t4", host_budget = 1048576} {
  %x = tide.input 0 <[64, 256]> : !x
  %w = tide.input 1 host <[8, 256, 256]> : !w
  %shared = tide.input 2 host <[8, 256, 256]> : !w
  // CHECK: tide.call pure "example::fetching"
  %y = tide.call pure "example::grouped"(%x, %w) layouts [#x] {rule = #product} : (!x, !w) -> !x
  // Another call needs all of this one.
  // CHECK: tide.call pure "example::grouped"
  %z = tide.call pure "example::grouped"(%y, %shared) layouts [#x] {rule = #product} : (!x, !w) -> !x
  %n = tide.call pure "example::other"(%z, %shared) layouts [#x] : (!x, !w) -> !x
  tide.end_forward %n : !x
  %g = tide.tangent 0 <[64, 256]> : !x
  // The host has no room for the gradient.
  // CHECK: tide.call pure "example::outer"
  %dw = tide.call pure "example::outer"(%x, %g) layouts [#w] {rule = #outer} : (!x, !x) -> !w
  tide.gradient 1 consumed is %dw : !w
}
