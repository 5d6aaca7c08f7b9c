// RUN: lowtide-opt %s --tide-merge-recomputation | FileCheck %s
// RUN: sed "s/pure .aten::mul/ordered \"aten::mul/" %s | lowtide-opt --tide-merge-recomputation \
// RUN:   | FileCheck %s --check-prefix=KEPT
// RUN: sed "s/(%%dy, %%h)/(%%dw, %%h)/" %s | lowtide-opt --tide-merge-recomputation \
// RUN:   | FileCheck %s --check-prefix=KEPT
// RUN: sed "s/(%%dy, %%h)/(%%dy, %%w)/" %s | lowtide-opt --tide-merge-recomputation \
// RUN:   | FileCheck %s --check-prefix=KEPT
// RUN: lowtide-opt %s --tide-plan=budget=1GiB | FileCheck %s --check-prefix=FASTEST
// RUN: lowtide-opt %s --tide-plan=budget=256KiB | FileCheck %s --check-prefix=TIGHT

// Backward's kernel computes the exponential anyway, so it stores it for the call.
// CHECK: tide.tangent
// CHECK-NEXT: aten::neg
// CHECK-NEXT: %[[BOTH:.*]]:2 = tide.kernel
// CHECK: %[[EXP:.*]] = math.exp
// CHECK-NOT: math.exp
// CHECK: tide.store %[[EXP]] to 1
// CHECK: %[[VIEW:.*]] = tide.view %[[BOTH]]#1
// CHECK-NEXT: "aten::mul"(%{{.*}}, %[[VIEW]])
// CHECK: tide.gradient 0 is %[[BOTH]]#0

// Not if the call has an effect, if the kernel needs its result, or if more would be saved.
// KEPT: tide.tangent
// KEPT-NEXT: aten::mul
// KEPT-NOT: :2 = tide.kernel

// The pipeline merges only where the budget asks for it.
// FASTEST-NOT: :2 = tide.kernel
// TIGHT: :2 = tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[16384]> : tensor<16384xf32>
  %w = tide.input 1 <[16384]> : tensor<16384xf32>
  %h = tide.call opaque "aten::add"(%x, %w) layouts [#tide.layout<[16384]>] {out = "out"}
      : (tensor<16384xf32>, tensor<16384xf32>) -> tensor<16384xf32>
  %y = tide.kernel(%h) space <[16384]> layouts [#tide.layout<[16384]>]
      : (tensor<16384xf32>) -> tensor<16384xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = math.exp %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  %flat = tide.view %y <[16384]> : tensor<16384xf32> to tensor<16384xf32>
  %z = tide.call opaque "aten::sum"(%flat) layouts [#tide.layout<[]>]
      : (tensor<16384xf32>) -> tensor<f32>
  // Its workspace makes the peak, if both %h and %y are saved.
  %loss = tide.call opaque "aten::median"(%z) layouts [#tide.layout<[]>]
      {workspace = #tide.size<163840>} : (tensor<f32>) -> tensor<f32>
  tide.end_forward %loss : tensor<f32>
  %g = tide.tangent 0 <[]> : tensor<f32>
  %dw = tide.call pure "aten::mul"(%g, %flat) layouts [#tide.layout<[16384]>] {out = "out"}
      : (tensor<f32>, tensor<16384xf32>) -> tensor<16384xf32>
  %dy = tide.call pure "aten::neg"(%g) layouts [#tide.layout<[16384]>] {out = "out"}
      : (tensor<f32>) -> tensor<16384xf32>
  %dx = tide.kernel(%dy, %h) space <[16384]> layouts [#tide.layout<[16384]>]
      : (tensor<16384xf32>, tensor<16384xf32>) -> tensor<16384xf32> {
    %t = tide.load 0 at <[1]> : f32
    %u = tide.load 1 at <[1]> : f32
    %v = math.exp %u : f32
    %p = arith.mulf %t, %v : f32
    tide.store %p to 0 at <[1]> : f32
  }
  tide.gradient 0 is %dx : tensor<16384xf32>
  tide.gradient 1 is %dw : tensor<16384xf32>
}
