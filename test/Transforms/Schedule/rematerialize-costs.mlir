// RUN: lowtide-opt %s --tide-search=budget=1024 | FileCheck %s
// RUN: lowtide-opt %s --tide-plan=budget=1024 | FileCheck %s --check-prefixes=CHECK,PLACED
// RUN: not lowtide-opt %s --tide-plan=budget=1023 2>&1 | FileCheck %s --check-prefix=OVER
// RUN: sed "s/{bytes = /{byte = /" %s | not lowtide-opt --tide-plan 2>&1 | FileCheck %s --check-prefix=RATE
// RUN: sed "s/1.0e30/0.0/" %s | not lowtide-opt --tide-plan 2>&1 | FileCheck %s --check-prefix=RATE

// The step takes 3 seconds at the given rates, and the library's bytes count in every budget.
// CHECK: budget_bytes = 768
// CHECK-SAME: frontier_bytes = array<i64: 1280, 1024>
// CHECK-SAME: frontier_seconds = array<f64: 3.0{{.*}}, 4.0{{.*}}>
// PLACED-SAME: peak_bytes = 768
// CHECK-SAME: seconds = 4.0

// Of two values that would each make room, the cheaper one is made again.
// CHECK: tide.tangent
// CHECK-NOT: aten::sin
// CHECK: aten::cos
// CHECK-NOT: aten::sin

// OVER: the budget of 1023 bytes cannot be met; the smallest that can is 1024 bytes
// RATE: invalid rate "byte{{s?}}"; give bytes, scalar_ops,
tide.graph version 2 attributes {rates = {bytes = 1.0e30, flops = 100.0}, library_bytes = 256} {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out", flops = #tide.size<200>, rule = #tide.rule<product>}
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.call pure "aten::cos"(%x) layouts [#tide.layout<[64]>] {out = "out", flops = #tide.size<100>, rule = #tide.rule<product>}
      : (tensor<64xf32>) -> tensor<64xf32>
  %y = tide.call opaque "aten::mul"(%a, %b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %h = tide.call opaque "aten::neg"(%g) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %da = tide.call opaque "aten::mul"(%h, %a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %db = tide.call pure "aten::mul"(%da, %b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %db : tensor<64xf32>
}
