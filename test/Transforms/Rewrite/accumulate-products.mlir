// RUN: lowtide-opt %s --split-input-file --tide-accumulate-products | FileCheck %s
// RUN: lowtide-opt %s --split-input-file --tide-plan | FileCheck %s --check-prefix=PLAN

// CHECK-LABEL: tide.graph
// CHECK: %[[FIRST:.*]] = tide.call pure "aten::mm"
// CHECK: tide.call pure "aten::addmm"(%[[FIRST]], {{.*}}in_place
// CHECK-NOT: tide.kernel
// PLAN-LABEL: tide.graph
// PLAN: "aten::mm"({{.*}}) into(%[[BUFFER:.*]]) layouts
// PLAN: "aten::addmm"({{.*}}) into(%[[BUFFER]]) layouts
tide.graph version 2 {
  %w = tide.input 0 <[8, 8]> : tensor<8x8xf32>
  %x = tide.input 1 <[8, 8]> : tensor<8x8xf32>
  tide.end_forward %w : tensor<8x8xf32>
  %g = tide.tangent 0 <[8, 8]> : tensor<8x8xf32>
  %a = tide.call pure "aten::mm"(%g, %w) layouts [#tide.layout<[8, 8]>] {out = "out", rule = #tide.rule<product linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %b = tide.call pure "aten::mm"(%g, %x) layouts [#tide.layout<[8, 8]>] {out = "out", rule = #tide.rule<product linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %sum = tide.kernel(%a, %b) space <[64]> layouts [#tide.layout<[8, 8]>]
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32> {
    %p = tide.load 0 at <[1]> : f32
    %q = tide.load 1 at <[1]> : f32
    %r = arith.addf %p, %q : f32
    tide.store %r to 0 at <[1]> : f32
  }
  tide.gradient 0 is %sum : tensor<8x8xf32>
}

// -----

// One term is transposed, so the sum is not element for element.
// CHECK-LABEL: tide.graph
// CHECK-NOT: aten::addmm"(
// CHECK: tide.kernel
tide.graph version 2 {
  %w = tide.input 0 <[8, 8]> : tensor<8x8xf32>
  %x = tide.input 1 <[8, 8]> : tensor<8x8xf32>
  tide.end_forward %w : tensor<8x8xf32>
  %g = tide.tangent 0 <[8, 8]> : tensor<8x8xf32>
  %a = tide.call pure "aten::mm"(%g, %w) layouts [#tide.layout<[8, 8]>] {out = "out", rule = #tide.rule<product linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %b = tide.call pure "aten::mm"(%g, %x) layouts [#tide.layout<[8, 8]>] {out = "out", rule = #tide.rule<product linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %sum = tide.kernel(%a, %b) space <[8, 8]> layouts [#tide.layout<[8, 8]>]
      : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32> {
    %p = tide.load 0 at <[8, 1]> : f32
    %q = tide.load 1 at <[1, 8]> : f32
    %r = arith.addf %p, %q : f32
    tide.store %r to 0 at <[8, 1]> : f32
  }
  tide.gradient 0 is %sum : tensor<8x8xf32>
}
