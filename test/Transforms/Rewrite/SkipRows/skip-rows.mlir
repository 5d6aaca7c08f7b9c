// RUN: lowtide-opt %s --tide-skip-rows | FileCheck %s

// Each of these makes the ignored rows matter, so the head keeps them all.
// RUN: sed 's/arith.constant -100/arith.constant -1/' %s | lowtide-opt --tide-skip-rows | FileCheck %s --check-prefix=ALL
// RUN: sed 's/end_forward %%losses : !v/end_forward %%losses, %%logits : !v, !z/' %s \
// RUN:   | lowtide-opt --tide-skip-rows | FileCheck %s --check-prefix=ALL
// RUN: sed 's/arith.mulf %%share, %%logit/arith.addf %%share, %%logit/' %s \
// RUN:   | lowtide-opt --tide-skip-rows | FileCheck %s --check-prefix=ALL
// RUN: sed 's/tide.index <.0, 1.>/tide.index <[1, 1]>/' %s | lowtide-opt --tide-skip-rows | FileCheck %s --check-prefix=ALL
// ALL-NOT: tide.ignored_rows
// ALL-NOT: s0

!x = tensor<64x8xf32>
!w = tensor<8x256xf32>
!z = tensor<64x256xf32>
!v = tensor<64xf32>
!i = tensor<64xi64>
#mm = #tide.rule<product factors [<parallel [0, -1, 0]>, <reduced [1, 0, -1]>] linear [[0], [1]]>

tide.graph version 2 bounds [64] {
  // CHECK: %[[X:.*]] = tide.input 0
  %x = tide.input 0 <[64, 8]> : !x
  %w = tide.input 1 <[8, 256]> : !w
  %given = tide.input 2 <[64]> : !i

  // The labels are made after the logits, and move ahead of them.
  // CHECK: tide.call pure "example::shift"
  // CHECK: %[[ORDER:.*]] = tide.call pure "aten::sort.stable"
  // CHECK: %[[KEPT:.*]] = tide.view %[[ORDER]] <[s0]>
  // CHECK: %[[ROWS:.*]] = tide.call pure "aten::index_select"(%[[X]], %[[KEPT]])
  // CHECK: tide.call pure "example::mm"(%[[ROWS]], {{.*}} layouts [#tide.layout<[s0, 256]>] {flops = #tide.size<4096 * s0>
  %logits = tide.call pure "example::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {flops = #tide.size<262144>, rule = #mm} : (!x, !w) -> !z
  %labels = tide.call pure "example::shift"(%given) layouts [#tide.layout<[64]>] : (!i) -> !i

  // CHECK: space <[s0, 256]> reducing [1]
  // CHECK: tide.call pure "aten::index_select"{{.*}} -> tensor<64x1xf32>
  %losses = tide.kernel(%logits, %labels) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
      : (!z, !i) -> !v {
    %logit = tide.load 0 at <[256, 1]> : f32
    %label = tide.load 1 at <[1, 0]> : i64
    %ignored = arith.constant -100 : i64
    %column = tide.index <[0, 1]>
    %counts = arith.cmpi ne, %label, %ignored : i64
    %matches = arith.cmpi eq, %label, %column : i64
    %chosen = arith.andi %counts, %matches : i1
    %zero = arith.constant 0.0 : f32
    %term = arith.select %chosen, %logit, %zero : f32
    %sum = tide.reduce add %term : f32
    tide.store %sum to 0 at <[1, 0]> : f32
  }
  tide.ignored_rows %labels equal -100 but <s0> : !i
  tide.end_forward %losses : !v

  %g = tide.tangent 0 <[64]> : !v
  %dz = tide.kernel(%logits, %labels, %g) space <[64, 256]> layouts [#tide.layout<[64, 256]>]
      : (!z, !i, !v) -> !z {
    %logit = tide.load 0 at <[256, 1]> : f32
    %label = tide.load 1 at <[1, 0]> : i64
    %own = tide.load 2 at <[1, 0]> : f32
    %ignored = arith.constant -100 : i64
    %counts = arith.cmpi ne, %label, %ignored : i64
    %zero = arith.constant 0.0 : f32
    %share = arith.select %counts, %own, %zero : f32
    %d = arith.mulf %share, %logit : f32
    tide.store %d to 0 at <[256, 1]> : f32
  }

  // The weight's gradient sums over the kept rows, and the input's is spread among zeros.
  // CHECK: tide.view %[[ROWS]] <[8, s0] strides [1, 8]>
  // CHECK: tide.call pure "example::mm"{{.*}} : (tensor<8x?xf32>, tensor<?x256xf32>) -> tensor<8x256xf32>
  // CHECK: tide.call pure "example::mm"{{.*}} -> tensor<?x8xf32>
  // CHECK: tide.call pure "aten::index_select"{{.*}} -> tensor<64x8xf32>
  // CHECK: arith.select
  %xt = tide.view %x <[8, 64] strides [1, 8]> : !x to tensor<8x64xf32>
  %dw = tide.call pure "example::mm"(%xt, %dz) layouts [#tide.layout<[8, 256]>]
      {flops = #tide.size<262144>, rule = #mm} : (tensor<8x64xf32>, !z) -> !w
  %wt = tide.view %w <[256, 8] strides [1, 256]> : !w to tensor<256x8xf32>
  %dx = tide.call pure "example::mm"(%dz, %wt) layouts [#tide.layout<[64, 8]>]
      {flops = #tide.size<262144>, rule = #mm} : (!z, tensor<256x8xf32>) -> !x
  tide.gradient 0 is %dx : !x
  tide.gradient 1 is %dw : !w
}
