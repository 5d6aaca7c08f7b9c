// RUN: lowtide-opt --tide-generate-gathers --tide-fuse %s | FileCheck %s
// RUN: lowtide-opt --tide-generate-gathers %s | not lowtide-opt --tide-plan 2>&1 | FileCheck %s --check-prefix=LATE

// Two gathers by the same indices have one check, and are read where they are multiplied.
// CHECK: tide.call ordered "aten::_assert_async.msg"
// CHECK-NOT: tide.call
// CHECK: tide.kernel({{.*}}) space <[4096, 32]>
// CHECK: tide.gather {{.*}} at <[0, 1]> plus %{{.*}} times <64> if
// CHECK: tide.gather {{.*}} at <[0, 1] offset 32> plus %{{.*}} times <64> if
// CHECK: arith.mulf

// The caller needs the last one in memory.
// CHECK: tide.call pure "aten::index_select"

// LATE: must run before tide-generate-gathers

!half = tensor<100x32xf32>
!indices = tensor<4096xi64>
!rows = tensor<4096x32xf32>
#rows = #tide.layout<[4096, 32]>
#take = #tide.rule<other indexed <take [1]>>
tide.graph version 2 {
  %x = tide.input 0 <[100, 64]> : tensor<100x64xf32>
  %i = tide.input 1 <[4096]> : !indices
  %left = tide.view %x <[100, 32] strides [64, 1]> : tensor<100x64xf32> to !half
  %right = tide.view %x <[100, 32] strides [64, 1] offset 32> : tensor<100x64xf32> to !half
  %a = tide.call pure "aten::index_select"(%left, %i) layouts [#rows] {rule = #take}
      : (!half, !indices) -> !rows
  %b = tide.call pure "aten::index_select"(%right, %i) layouts [#rows] {rule = #take}
      : (!half, !indices) -> !rows
  %y = tide.kernel(%a, %b) space <[4096, 32]> layouts [#rows] : (!rows, !rows) -> !rows {
    %u = tide.load 0 at <[32, 1]> : f32
    %v = tide.load 1 at <[32, 1]> : f32
    %w = arith.mulf %u, %v : f32
    tide.store %w to 0 at <[32, 1]> : f32
  }
  %c = tide.call pure "aten::index_select"(%left, %i) layouts [#rows] {rule = #take}
      : (!half, !indices) -> !rows
  tide.end_forward %y, %c : !rows, !rows
}
