// RUN: lowtide-opt %s --split-input-file --tide-fuse | FileCheck %s

#id1 = affine_map<(i) -> (i)>
#id2 = affine_map<(i, j) -> (i, j)>
// A reshape of a transpose is crossed by splitting loops.
// CHECK-LABEL: tide.graph
// CHECK: tide.kernel
// CHECK: math.exp
// CHECK: arith.negf
// CHECK-NOT: tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[4, 6]> : tensor<4x6xf32>
  %e.out = tide.empty <[4, 6] strides [1, 4]> : tensor<4x6xf32>
  %e = linalg.generic {indexing_maps = [#id2, #id2], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x6xf32>) outs(%e.out : tensor<4x6xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<4x6xf32>
  %flat = tide.view %e <[24]> : tensor<4x6xf32> to tensor<24xf32>
  %y.out = tide.empty <[24]> : tensor<24xf32>
  %y = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%flat : tensor<24xf32>) outs(%y.out : tensor<24xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = arith.negf %u : f32
    linalg.yield %r : f32
  } -> tensor<24xf32>
  tide.end_forward %y : tensor<24xf32>
}

// -----

#id1 = affine_map<(i) -> (i)>
#id2 = affine_map<(i, j) -> (i, j)>
// A row reduction joins its producer and the work on its result.
// CHECK-LABEL: tide.graph
// CHECK: %{{.*}}:2 = tide.kernel(%{{.*}}) space <[4, 6]> reducing [1]
// CHECK: math.exp
// CHECK: tide.reduce add
// CHECK: math.log
// CHECK-NOT: tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[4, 6]> : tensor<4x6xf32>
  %e.out = tide.empty <[4, 6]> : tensor<4x6xf32>
  %e = linalg.generic {indexing_maps = [#id2, #id2], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x6xf32>) outs(%e.out : tensor<4x6xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<4x6xf32>
  %s.out = tide.empty <[4]> : tensor<4xf32>
  %s = linalg.generic {indexing_maps = [#id2, affine_map<(i, j) -> (i)>],
                       iterator_types = ["parallel", "reduction"]}
      ins(%e : tensor<4x6xf32>) outs(%s.out : tensor<4xf32>) {
  ^bb0(%u: f32, %sum: f32):
    %r = arith.addf %sum, %u : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  %y.out = tide.empty <[4]> : tensor<4xf32>
  %y = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%s : tensor<4xf32>) outs(%y.out : tensor<4xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.log %u : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  tide.end_forward %e, %y : tensor<4x6xf32>, tensor<4xf32>
}

// -----

#id2 = affine_map<(i, j) -> (i, j)>
// A narrow column reduction becomes partial sums and their total.
// CHECK-LABEL: tide.graph
// CHECK: tide.kernel(%{{.*}}) space <[64, 64, 256]> reducing [1]
// CHECK: tide.kernel(%{{.*}}) space <[64, 256]> reducing [0]
tide.graph version 2 {
  %x = tide.input 0 <[4096, 256]> : tensor<4096x256xf32>
  %s.out = tide.empty <[256]> : tensor<256xf32>
  %s = linalg.generic {indexing_maps = [#id2, affine_map<(i, j) -> (j)>],
                       iterator_types = ["reduction", "parallel"]}
      ins(%x : tensor<4096x256xf32>) outs(%s.out : tensor<256xf32>) {
  ^bb0(%u: f32, %sum: f32):
    %r = arith.addf %sum, %u : f32
    linalg.yield %r : f32
  } -> tensor<256xf32>
  tide.end_forward %s : tensor<256xf32>
}

// -----

#id2 = affine_map<(i, j) -> (i, j)>
// An element that another point computes cannot be read in the same kernel.
// CHECK-LABEL: tide.graph
// CHECK-COUNT-2: tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[4, 4]> : tensor<4x4xf32>
  %e.out = tide.empty <[4, 4]> : tensor<4x4xf32>
  %e = linalg.generic {indexing_maps = [#id2, #id2], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x4xf32>) outs(%e.out : tensor<4x4xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<4x4xf32>
  %t = tide.view %e <[4, 4] strides [1, 4]> : tensor<4x4xf32> to tensor<4x4xf32>
  %y.out = tide.empty <[4, 4]> : tensor<4x4xf32>
  %y = linalg.generic {indexing_maps = [#id2, #id2, #id2], iterator_types = ["parallel", "parallel"]}
      ins(%e, %t : tensor<4x4xf32>, tensor<4x4xf32>) outs(%y.out : tensor<4x4xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = arith.addf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<4x4xf32>
  tide.end_forward %e, %y : tensor<4x4xf32>, tensor<4x4xf32>
}

// -----

#id1 = affine_map<(i) -> (i)>
// Delaying the first sum would hold two tensors over a call instead of one.
// CHECK-LABEL: tide.graph
// CHECK: tide.kernel
// CHECK: "aten::tan"
// CHECK: tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.call pure "aten::cos"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %s.out = tide.empty <[64]> : tensor<64xf32>
  %s = linalg.generic {indexing_maps = [#id1, #id1, #id1], iterator_types = ["parallel"]}
      ins(%a, %b : tensor<64xf32>, tensor<64xf32>) outs(%s.out : tensor<64xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = arith.addf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  %c = tide.call pure "aten::tan"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %y.out = tide.empty <[64]> : tensor<64xf32>
  %y = linalg.generic {indexing_maps = [#id1, #id1, #id1], iterator_types = ["parallel"]}
      ins(%s, %c : tensor<64xf32>, tensor<64xf32>) outs(%y.out : tensor<64xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = arith.addf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
}

// -----

#id1 = affine_map<(i) -> (i)>
// Padding becomes a masked load in its reader.
// CHECK-LABEL: tide.graph
// CHECK: tide.load 0 at <[1] offset -3> if
// CHECK-NEXT: math.exp
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %p = tide.pad %x low <[3]> in <[70]> : tensor<64xf32> to tensor<70xf32>
  %y.out = tide.empty <[70]> : tensor<70xf32>
  %y = linalg.generic {indexing_maps = [#id1, #id1], iterator_types = ["parallel"]}
      ins(%p : tensor<70xf32>) outs(%y.out : tensor<70xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = math.exp %u : f32
    linalg.yield %r : f32
  } -> tensor<70xf32>
  tide.end_forward %y : tensor<70xf32>
}

// -----

#id2 = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>
// Two split reductions of one tensor take one kernel for their parts, and one for their totals.
// CHECK-LABEL: tide.graph
// CHECK: tide.kernel
// CHECK-COUNT-2: tide.reduce add
// CHECK: tide.kernel
// CHECK: tide.reduce add
// CHECK-NOT: tide.kernel
// CHECK: tide.reduce add
// CHECK-NOT: tide.kernel
tide.graph version 2 {
  %x = tide.input 0 <[65536, 32]> : tensor<65536x32xf32>
  %a.out = tide.empty <[32]> : tensor<32xf32>
  %a = linalg.generic {indexing_maps = [#id2, #column], iterator_types = ["reduction", "parallel"]}
      ins(%x : tensor<65536x32xf32>) outs(%a.out : tensor<32xf32>) {
  ^bb0(%u: f32, %out: f32):
    %r = arith.addf %u, %out : f32
    linalg.yield %r : f32
  } -> tensor<32xf32>
  %b.out = tide.empty <[32]> : tensor<32xf32>
  %b = linalg.generic {indexing_maps = [#id2, #column], iterator_types = ["reduction", "parallel"]}
      ins(%x : tensor<65536x32xf32>) outs(%b.out : tensor<32xf32>) {
  ^bb0(%u: f32, %out: f32):
    %square = arith.mulf %u, %u : f32
    %r = arith.addf %square, %out : f32
    linalg.yield %r : f32
  } -> tensor<32xf32>
  tide.end_forward %a, %b : tensor<32xf32>, tensor<32xf32>
}
