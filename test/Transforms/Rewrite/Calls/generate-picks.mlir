// RUN: lowtide-opt %s --tide-generate-picks | FileCheck %s

!i = tensor<4xi64>
!m = tensor<4x8xbf16>
!v = tensor<4xbf16>
#read = #tide.rule<other indexed <read [1, 2]>>

tide.graph version 2 {
  // CHECK: %[[X:.*]] = tide.input 0
  %x = tide.input 0 <[4, 8]> : !m
  %columns = tide.input 1 <[4]> : !i
  %rows = tide.kernel() space <[4]> layouts [#tide.layout<[4]>] : () -> !i {
    %row = tide.index <[1]>
    tide.store %row to 0 at <[1]> : i64
  }
  %shifted = tide.kernel() space <[4]> layouts [#tide.layout<[4]>] : () -> !i {
    %row = tide.index <[1] offset -1>
    tide.store %row to 0 at <[1]> : i64
  }

  // Negative indices count from the end, and all are checked. Halves are picked in fp32.
  // CHECK: arith.cmpi slt
  // CHECK: tide.call ordered "aten::_assert_async.msg"
  // CHECK: tide.kernel(%[[X]], %{{.*}}) space <[4, 8]> reducing [1] {{.*}} -> tensor<4xf32>
  // CHECK: arith.truncf
  %own = tide.call pure "example::read"(%x, %rows, %columns) layouts [#tide.layout<[4]>]
      {rule = #read} : (!m, !i, !i) -> !v

  // Other rows than its own leave the call as it is.
  // CHECK: tide.call pure "example::read"
  // CHECK-NOT: example::
  %others = tide.call pure "example::read"(%x, %shifted, %columns) layouts [#tide.layout<[4]>]
      {rule = #read} : (!m, !i, !i) -> !v

  // CHECK: tide.kernel(%[[X]], %{{.*}}, %{{.*}}) space <[4, 8]> layouts
  // CHECK: %[[SUM:.*]] = arith.addf %[[OLD:.*]], %{{.*}} : f32
  // CHECK-NEXT: arith.select %{{.*}}, %[[SUM]], %[[OLD]]
  %added = tide.call opaque "example::add"(%x, %rows, %columns, %own) layouts [#tide.layout<[4, 8]>]
      {rule = #tide.rule<other indexed <add [1, 2]>>} : (!m, !i, !i, !v) -> !m
  tide.end_forward %others, %added : !v, !m
}
