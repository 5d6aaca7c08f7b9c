// RUN: lowtide-opt %s --split-input-file --tide-recompute-fusible | FileCheck %s

#id1 = affine_map<(i) -> (i)>
// Backward recomputes the exponential from the input, so nothing is saved.
// CHECK-LABEL: tide.graph
// CHECK: math.exp
// CHECK: tide.tangent
// CHECK: math.exp
// CHECK: arith.mulf
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %e.out = tide.empty <[64]> : tensor<64xf32>
  %e = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%x : tensor<64xf32>) outs(%e.out : tensor<64xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  %y = tide.call pure "aten::sin"(%e) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %d.out = tide.empty <[64]> : tensor<64xf32>
  %d = linalg.generic {indexing_maps = [#id1, #id1, #id1], iterator_types = ["parallel"]}
      ins(%g, %e : tensor<64xf32>, tensor<64xf32>) outs(%d.out : tensor<64xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = arith.mulf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}

// -----

#id1 = affine_map<(i) -> (i)>
// A call cannot fuse with it, so here it is saved.
// CHECK-LABEL: tide.graph
// CHECK: tide.tangent
// CHECK-NOT: math.exp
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
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %d = tide.call pure "aten::mul"(%g, %e) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}

// -----

#id1 = affine_map<(i) -> (i)>
// Forward overwrites the input, so it is saved too.
// CHECK-LABEL: tide.graph
// CHECK: tide.tangent
// CHECK-NOT: math.exp
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %e.out = tide.empty <[64]> : tensor<64xf32>
  %e = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%x : tensor<64xf32>) outs(%e.out : tensor<64xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.write %e to %x : tensor<64xf32>
  tide.end_forward %e : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %d.out = tide.empty <[64]> : tensor<64xf32>
  %d = linalg.generic {indexing_maps = [#id1, #id1, #id1], iterator_types = ["parallel"]}
      ins(%g, %e : tensor<64xf32>, tensor<64xf32>) outs(%d.out : tensor<64xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = arith.mulf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.gradient 0 is %d : tensor<64xf32>
}
