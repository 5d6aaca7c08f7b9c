// RUN: lowtide-opt %s --tide-fuse | lowtide-opt | FileCheck %s

// The view fits only if s0 is at least 4, which the caller may know. Its kernel says so.
// CHECK: tide.kernel{{.*}} {tide.guarded}
#same = affine_map<(i) -> (i)>
tide.graph version 2 bounds [8] {
  %x = tide.input 0 <[s0]> : tensor<?xf32>
  %first = tide.view %x <[4]> : tensor<?xf32> to tensor<4xf32>
  %e = tide.empty <[4]> : tensor<4xf32>
  %y = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%first : tensor<4xf32>) outs(%e : tensor<4xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<4xf32>
  tide.end_forward %y : tensor<4xf32>
}
