// RUN: lowtide-opt %s --tide-choose-layouts | FileCheck %s

!t = tensor<2x4x?xf32>
#l = #tide.layout<[2, 4, s0]>
#last = #tide.layout<[2, 4, s0] strides [4 * s0, 1, 4]>
#prefers = #tide.rule<other forms [<preferred [#last, #last] flops <7> workspace <0> rule <other>>]>
#accepts = #tide.rule<other forms [<accepted [#last, #last] flops <0> workspace <9> rule <other>>]>
#same = affine_map<(a, b, c) -> (a, b, c)>
#map = {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel"]}

tide.graph version 2 bounds [8] {
  // CHECK: %[[X:.*]] = tide.input 0
  %x = tide.input 0 <[2, 4, s0]> : !t

  // An accepted form is not worth a copy.
  // CHECK-NEXT: tide.call pure "example::pool"(%[[X]]) layouts [#tide.layout<[2, 4, s0]>]
  %early = tide.call pure "example::pool"(%x) layouts [#l] {rule = #accepts} : (!t) -> !t

  // A preferred one is, and two calls share the copy.
  // CHECK-NEXT: %[[COPY:.*]] = tide.kernel(%[[X]]) {{.*}} strides [4 * s0, 1, 4]
  // CHECK:      %[[A:.*]] = tide.call pure "example::filter"(%[[COPY]]) {{.*}} {flops = #tide.size<7>,
  // CHECK-NEXT: %[[B:.*]] = tide.call pure "example::other_filter"(%[[COPY]])
  %a = tide.call pure "example::filter"(%x) layouts [#l] {rule = #prefers} : (!t) -> !t
  %b = tide.call pure "example::other_filter"(%x) layouts [#l] {rule = #prefers} : (!t) -> !t

  // Generated code follows, and a mask numbers its draws by its new memory.
  // CHECK: tide.random 0 at <[4 * s0, 1, 4]>
  // CHECK: tide.empty <[2, 4, s0] strides [4 * s0, 1, 4]>
  // CHECK: %[[Y:.*]] = linalg.generic {{.*}} ins(%[[A]],
  %blank = tide.empty <[2, 4, s0]> : !t
  %noise = linalg.generic {indexing_maps = [#same], iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%blank : !t) {
  ^bb0(%out: f32):
    %draw = tide.random 0 at <[4 * s0, s0, 1]>
    linalg.yield %draw : f32
  } -> !t
  %y = linalg.generic #map ins(%a, %noise : !t, !t) outs(%blank : !t) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %w = arith.mulf %u, %v : f32
    linalg.yield %w : f32
  } -> !t

  // An output gets its own layout back at once.
  // CHECK: %[[LATE:.*]] = tide.call pure "example::pool"(%[[Y]]) {{.*}} workspace = #tide.size<9>
  // CHECK-NEXT: tide.kernel(%[[LATE]]) space <[2, 4, s0]> layouts [#tide.layout<[2, 4, s0]>]
  %late = tide.call pure "example::pool"(%y) layouts [#l] {rule = #accepts} : (!t) -> !t

  // Some of the channels are a view of the new layout.
  // CHECK: tide.view %[[B]] <[2, 2, s0] strides [4 * s0, 1, 4] offset 2>
  // CHECK: tide.pad
  %half = tide.view %b <[2, 2, s0] strides [4 * s0, s0, 1] offset 2 * s0> : !t to tensor<2x2x?xf32>
  %wide = tide.pad %half low <[0, 1, 0]> in <[2, 4, s0]> : tensor<2x2x?xf32> to !t

  // Flattening is none, so it reads a copy, as any other call does.
  // CHECK: %[[BACK:.*]] = tide.kernel(%[[B]]) space <[2, 4, s0]> layouts [#tide.layout<[2, 4, s0]>]
  // CHECK: tide.view %[[BACK]] <[2, 4 * s0]>
  // CHECK: tide.call pure "example::any"(%[[BACK]])
  %flat = tide.view %b <[2, 4 * s0]> : !t to tensor<2x?xf32>
  %long = tide.pad %flat low <[1, 0]> in <[3, 4 * s0]> : tensor<2x?xf32> to tensor<3x?xf32>
  %any = tide.call pure "example::any"(%b) layouts [#l] : (!t) -> !t
  tide.end_forward %early, %late, %wide, %long, %any : !t, !t, !t, tensor<3x?xf32>, !t
}
