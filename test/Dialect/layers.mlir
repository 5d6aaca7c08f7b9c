// RUN: lowtide-opt %s --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s
// RUN: lowtide-opt %s --tide-plan | FileCheck %s --check-prefix=PLAN
// RUN: sed -e 's/loc("blocks.1")$/loc(#late)/' -e '$a #late = loc("blocks.1")' %s \
// RUN:   | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=LATE

// LATE: its location's alias must be above the graph

// CHECK-NOT: tide.layer
// CHECK: %[[X:.*]] = tide.input 0
// CHECK: %[[W0:.*]] = tide.input 1
// CHECK: %[[W1:.*]] = tide.input 2
// CHECK: %[[P0:.*]] = tide.call pure "aten::mm"(%[[X]], %[[W0]]) {{.*}} loc("blocks.0.linear"("model.py":7:0))
// CHECK: %[[H:.*]] = linalg.generic {{.*}} ins(%[[P0]] :
// CHECK: tide.random 1 at
// CHECK: } -> tensor<4x4xf32> loc("blocks.0")
// CHECK: %[[P1:.*]] = tide.call pure "aten::mm"(%[[H]], %[[W1]]) {{.*}} loc("blocks.1.linear"("model.py":7:0))
// CHECK: %[[Y:.*]] = linalg.generic {{.*}} ins(%[[P1]] :
// CHECK: tide.random 3 at
// CHECK: tide.end_forward %[[Y]], %[[P0]]

// PLAN: peak_bytes

#same = affine_map<(i, j) -> (i, j)>
!m = tensor<4x4xf32>
tide.graph version 2 {
  %x = tide.input 0 <[4, 4]> : !m
  %w0 = tide.input 1 <[4, 4]> : !m
  %w1 = tide.input 2 <[4, 4]> : !m
  %h, %p0 = tide.layer "block"(%x, %w0) : (!m, !m) -> (!m, !m) {
  ^bb0(%in: !m, %w: !m):
    %p = tide.call pure "aten::mm"(%in, %w) layouts [#tide.layout<[4, 4]>] : (!m, !m) -> !m
        loc(".linear"("model.py":7:0))
    %e = tide.empty <[4, 4]> : !m
    %noisy = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
        ins(%p : !m) outs(%e : !m) {
    ^bb0(%v: f32, %out: f32):
      %r = tide.random 1 at <[4, 1]>
      %sum = arith.addf %v, %r : f32
      linalg.yield %sum : f32
    } -> !m loc("")
    tide.yield %noisy, %p : !m, !m
  } loc("blocks.0")
  %y, %p1 = tide.layer "block"(%h, %w1) {first_stream = 2 : i32} : (!m, !m) -> (!m, !m) loc("blocks.1")
  tide.end_forward %y, %p0 : !m, !m
}
