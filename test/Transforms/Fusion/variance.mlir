// RUN: sed "s/CENTER/%%mean/" %s | lowtide-opt --tide-fuse | FileCheck %s
// RUN: sed "s/CENTER/%%given/" %s | lowtide-opt --tide-fuse | FileCheck %s --check-prefix=GIVEN

// The parts of a variance share the pass of its mean, and a second kernel combines them all.
// CHECK: %[[X:.*]] = tide.input 0
// CHECK: %{{.*}}:3 = tide.kernel(%[[X]]) space <[256, 32, 64]> reducing [1]
// CHECK: tide.kernel({{.*}}) space <[256, 64]> reducing [0]
// CHECK-NOT: tide.kernel

// Distances from any other center wait for nothing, and are summed as they are written.
// GIVEN: tide.kernel
// GIVEN-NOT: arith.divf

#all = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>
#id = affine_map<(j) -> (j)>
tide.graph version 2 {
  %x = tide.input 0 <[8192, 64]> : tensor<8192x64xbf16>
  %given = tide.input 1 <[64]> : tensor<64xf32>
  %out = tide.empty <[64]> : tensor<64xf32>
  %sum = linalg.generic {indexing_maps = [#all, #column], iterator_types = ["reduction", "parallel"]}
      ins(%x : tensor<8192x64xbf16>) outs(%out : tensor<64xf32>) {
  ^bb0(%u: bf16, %total: f32):
    %wide = arith.extf %u : bf16 to f32
    %r = arith.addf %total, %wide : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  %mean = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
      ins(%sum : tensor<64xf32>) outs(%out : tensor<64xf32>) {
  ^bb0(%u: f32, %unused: f32):
    %count = arith.constant 8192.0 : f32
    %r = arith.divf %u, %count : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  %squares = linalg.generic
      {indexing_maps = [#all, #column, #column], iterator_types = ["reduction", "parallel"]}
      ins(%x, CENTER : tensor<8192x64xbf16>, tensor<64xf32>) outs(%out : tensor<64xf32>) {
  ^bb0(%u: bf16, %center: f32, %total: f32):
    %wide = arith.extf %u : bf16 to f32
    %distance = arith.subf %wide, %center : f32
    %square = arith.mulf %distance, %distance : f32
    %r = arith.addf %total, %square : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.end_forward %squares : tensor<64xf32>
}
