// RUN: not lowtide-opt %s --tide-search 2>&1 | FileCheck %s -DPASS=tide-rematerialize -DNEEDS=tide-fuse
// RUN: not lowtide-opt %s --tide-assign-buffers 2>&1 | FileCheck %s -DPASS=tide-assign-buffers -DNEEDS=tide-fuse
// RUN: not lowtide-opt %s --tide-assign-offsets 2>&1 | FileCheck %s -DPASS=tide-assign-offsets -DNEEDS=tide-assign-buffers

#id1 = affine_map<(i) -> (i)>
// CHECK: error: [[PASS]] must run after [[NEEDS]]
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %e.out = tide.empty <[64]> : tensor<64xf32>
  %e = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%x : tensor<64xf32>) outs(%e.out : tensor<64xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.end_forward %e : tensor<64xf32>
}
