// RUN: lowtide-opt %s --split-input-file --tide-stream=limit=1024 | FileCheck %s

// A slice of each sample would let the loop go only by samples. So all 64 rows are reduced, and
// the slice is taken from the small result.
// CHECK-LABEL: module
// CHECK:       %[[ALL:.*]] = tide.stream{{.*}} over <64> by 4
// CHECK:       %[[KEPT:.*]] = tide.kernel(%[[ALL]]) space <[2, 31, 1]>
// CHECK:       tide.end_forward %[[KEPT]]
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", flops = #tide.size<262144>,
       rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
  %y = tide.kernel(%h) space <[2, 31, 256]> reducing [2] layouts [#tide.layout<[2, 31]>]
      : (tensor<64x256xf32>) -> tensor<2x31xf32> {
    %u = tide.load 0 at <[8192, 256, 1]> : f32
    %m = tide.reduce max %u : f32
    tide.store %m to 0 at <[31, 1, 0]> : f32
  }
  tide.end_forward %y : tensor<2x31xf32>
}

// -----

// Each row needs the maxima of the columns. A first pass builds those up, and a second makes the
// same tiles again.
// CHECK-LABEL: module
// CHECK:       %[[MAXIMA:.*]] = tide.stream{{.*}} over <64> by 4
// CHECK:           "aten::mm"
// CHECK:           arith.maximumf
// CHECK:       tide.stream({{.*}}%[[MAXIMA]]{{.*}}) over <64> by 4
// CHECK:           "aten::mm"
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
  %top = tide.kernel(%h) space <[64, 256]> reducing [0] layouts [#tide.layout<[256]>]
      : (tensor<64x256xf32>) -> tensor<256xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %m = tide.reduce max %u : f32
    tide.store %m to 0 at <[0, 1]> : f32
  }
  %y = tide.kernel(%h, %top) space <[64, 256]> reducing [1] layouts [#tide.layout<[64]>]
      : (tensor<64x256xf32>, tensor<256xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %m = tide.load 1 at <[0, 1]> : f32
    %d = arith.subf %u, %m : f32
    %s = tide.reduce add %d : f32
    tide.store %s to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<64xf32>
}

// -----

// Two products read one matrix that is generated from a vector. Each loop makes its own tiles of it.
// CHECK-LABEL: module
// CHECK-NOT:   tensor<128x128xf32>
// CHECK-COUNT-2: tide.stream
// CHECK-NOT:   tensor<128x128xf32>
tide.graph version 2 {
  %v = tide.input 0 <[128]> : tensor<128xf32>
  %x = tide.input 1 <[128, 2]> : tensor<128x2xf32>
  %mask = tide.kernel(%v) space <[128, 128]> layouts [#tide.layout<[128, 128]>]
      : (tensor<128xf32>) -> tensor<128x128xf32> {
    %row = tide.load 0 at <[1, 0]> : f32
    %column = tide.load 0 at <[0, 1]> : f32
    %d = arith.subf %row, %column : f32
    tide.store %d to 0 at <[128, 1]> : f32
  }
  %once = tide.call pure "aten::mm"(%mask, %x) layouts [#tide.layout<[128, 2]>]
      {out = "out", flops = #tide.size<65536>,
       rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
      : (tensor<128x128xf32>, tensor<128x2xf32>) -> tensor<128x2xf32>
  %twice = tide.call pure "aten::mm"(%mask, %once) layouts [#tide.layout<[128, 2]>]
      {out = "out", flops = #tide.size<65536>,
       rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
      : (tensor<128x128xf32>, tensor<128x2xf32>) -> tensor<128x2xf32>
  tide.end_forward %twice : tensor<128x2xf32>
}

// -----

// An operand that depends on the position alone is copied for each row. That copy is over the limit
// itself, and must not be copied in turn.
// CHECK-LABEL: module
// CHECK:       tide.stream{{.*}} over <64> by
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xf32>
  %angles = tide.input 2 <[32, 32]> : tensor<32x32xf32>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", flops = #tide.size<262144>,
       rule = #tide.rule<product factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xf32>, tensor<8x256xf32>) -> tensor<64x256xf32>
  %y = tide.kernel(%h, %angles) space <[2, 32, 8, 32]> reducing [2, 3] layouts [#tide.layout<[2, 32]>]
      : (tensor<64x256xf32>, tensor<32x32xf32>) -> tensor<2x32xf32> {
    %u = tide.load 0 at <[8192, 256, 32, 1]> : f32
    %a = tide.load 1 at <[0, 32, 0, 1]> : f32
    %p = arith.mulf %u, %a : f32
    %m = tide.reduce max %p : f32
    tide.store %m to 0 at <[32, 1, 0, 0]> : f32
  }
  tide.end_forward %y : tensor<2x32xf32>
}
