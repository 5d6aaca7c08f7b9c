// RUN: lowtide-compile %s --save-kernels=%t -o %t.program
// RUN: FileCheck %s --check-prefix=TABLE < %t/kernels.csv
// RUN: lowtide-opt %s --tide-fuse | FileCheck %s

tide.graph version 2 bounds [4096, 8] attributes {device = "h100"} {
  %logits = tide.input 0 <[256, 131072]> : tensor<256x131072xf32>
  %x = tide.input 1 <[s0, 1024]> : tensor<?x1024xf32>
  %y = tide.input 2 <[s1, s0, 4096]> : tensor<?x?x4096xf32>

  // A row that is too long for registers is read once for both its maximum and its sum.
  // TABLE: _rows_exp,rows,1024,1,134218752,134218752
  %0 = tide.kernel(%logits) space <[256, 131072]> reducing [1] layouts [#tide.layout<[256]>]
      : (tensor<256x131072xf32>) -> tensor<256xf32> {
    %u = tide.load 0 at <[131072, 1]> : f32
    %top = tide.reduce max %u : f32
    %shifted = arith.subf %u, %top : f32
    %power = math.exp %shifted : f32
    %sum = tide.reduce add %power : f32
    tide.store %sum to 0 at <[1, 0]> : f32
  }

  // Nothing divides s0, so its rows are dealt out to 64 parts, and those beyond it are masked.
  // CHECK:      space <[64, 64, 1024]> reducing [0]
  // CHECK-NEXT:   %[[ROW:.*]] = tide.index <[64, 1, 0]>
  // CHECK-NEXT:   %[[ROWS:.*]] = tide.index <[0, 0, 0] offset s0>
  // CHECK-NEXT:   %[[INSIDE:.*]] = arith.cmpi ult, %[[ROW]], %[[ROWS]]
  // CHECK-NEXT:   tide.load 0 at <[65536, 1024, 1]> if %[[INSIDE]]
  // CHECK-NEXT:   %[[LOWEST:.*]] = arith.constant 0xFF800000
  // CHECK-NEXT:   arith.select %[[INSIDE]], %{{.*}}, %[[LOWEST]]
  // CHECK:      space <[64, 1024]> reducing [0]
  %1 = tide.kernel(%x) space <[s0, 1024]> reducing [0] layouts [#tide.layout<[1024]>]
      : (tensor<?x1024xf32>) -> tensor<1024xf32> {
    %u = tide.load 0 at <[1024, 1]> : f32
    %top = tide.reduce max %u : f32
    tide.store %top to 0 at <[0, 1]> : f32
  }

  // A small symbolic factor gives equal parts, which need no mask.
  // CHECK:      space <[s1, s0, 4096]> reducing [1]
  // CHECK-NEXT:   tide.load 0 at <[4096 * s0, 4096, 1]> : f32
  // CHECK:      space <[s1, 4096]> reducing [0]
  %2 = tide.kernel(%y) space <[s0 * s1, 4096]> reducing [0] layouts [#tide.layout<[4096]>]
      : (tensor<?x?x4096xf32>) -> tensor<4096xf32> {
    %u = tide.load 0 at <[4096, 1]> : f32
    %sum = tide.reduce add %u : f32
    tide.store %sum to 0 at <[0, 1]> : f32
  }
  tide.end_forward %0, %1, %2 : tensor<256xf32>, tensor<1024xf32>, tensor<4096xf32>
}
