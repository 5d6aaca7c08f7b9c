// RUN: lowtide-opt %s --split-input-file --tide-stream=limit=4096 | FileCheck %s
// RUN: lowtide-opt %s --split-input-file --tide-stream=limit=65536 | FileCheck %s --check-prefix=SMALL
// RUN: lowtide-opt %s --split-input-file --tide-plan=stream-limit=4096 | lowtide-opt --split-input-file \
// RUN:   --tide-verify-plan -o /dev/null

// SMALL-NOT: tide.stream

// The wide value is made twice, 16 rows at a time, and never saved. Its random numbers count from
// the start of the whole, and the weight's gradient is summed in place.
// CHECK:      %[[Y:.*]] = tide.stream(%{{.*}}) over <64> by 16 dims [0, -1, 0]
// CHECK:        tide.graph version 2 bounds [4, 16]
// CHECK:          tide.random 0 at <[256, 1] offset 4096 * s0 - 4096>
// CHECK:      tide.end_forward
// CHECK:      %[[DW:.*]] = tide.stream
// CHECK:          tide.call pure "aten::mm"{{.*}} -> tensor<16x256xf32>
// CHECK:          %[[SUM:.*]] = tide.donate %[[OLD:[0-9]+]]
// CHECK:          tide.call pure "aten::addmm"(%[[OLD]], {{.*}}) into(%[[SUM]]) {{.*}}in_place
// CHECK:      tide.gradient 1 is %[[DW]]
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
  %y = tide.kernel(%h) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
      : (tensor<64x256xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %r = tide.random 0 at <[256, 1]>
    %v = arith.mulf %u, %r : f32
    %m = tide.reduce max %v : f32
    tide.store %m to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %dh = tide.kernel(%h, %g) space <[64, 256]> layouts [#tide.layout<[64, 256]>]
      : (tensor<64x256xf32>, tensor<64xf32>) -> tensor<64x256xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %t = tide.load 1 at <[1, 0]> : f32
    %v = arith.mulf %u, %t : f32
    tide.store %v to 0 at <[256, 1]> : f32
  }
  %xt = tide.view %x <[8, 64] strides [1, 8]> : tensor<64x8xf32> to tensor<8x64xf32>
  %dw = tide.call pure "aten::mm"(%xt, %dh) layouts [#tide.layout<[8, 256]>]
      {out = "out",
       rule = #tide.rule<product factors [<reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x64xf32>, tensor<64x256xf32>) -> tensor<8x256xf32>
  tide.gradient 1 is %dw : tensor<8x256xf32>
}

// -----

// A symbolic number of rows ends in a smaller tile, whose size is the last symbol.
// CHECK: tide.stream(%{{.*}}) over <s0> by 16
// CHECK:   tide.graph version 2 bounds [64, 4, 16]
// CHECK:     tide.call pure "aten::mm"{{.*}}#tide.layout<[s2, 256]>
tide.graph version 2 bounds [64] {
  %x = tide.input 0 <[s0, 8]> : tensor<?x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[s0, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<?x8xf32>, tensor<8x256xf32>) -> tensor<?x256xf32>
  %y = tide.kernel(%h) space <[s0, 256]> reducing [1] layouts [#tide.layout<[s0]>]
      : (tensor<?x256xf32>) -> tensor<?xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %m = tide.reduce max %u : f32
    tide.store %m to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<?xf32>
}
