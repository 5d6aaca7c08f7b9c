// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels | FileCheck %s

// A whole number of vectors needs no mask.
// CHECK-LABEL: func.func @lowtide_0_map
// CHECK-NOT: masked
// CHECK: arith.negf %{{.*}} : vector<16xf32>
// CHECK-NOT: masked
// CHECK: return
tide.graph version 2 {
  %x = tide.input 0 <[4096]> : tensor<4096xf32>
  %y = tide.kernel(%x) space <[4096]> layouts [#tide.layout<[4096]>]
      : (tensor<4096xf32>) -> tensor<4096xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<4096xf32>
}

// -----

// A size that is known only at run time ends in a masked tail.
// CHECK-LABEL: func.func @lowtide_0_map
// CHECK: arith.negf %{{.*}} : vector<16xf32>
// CHECK: vector.create_mask
// CHECK: llvm.intr.masked.load
// CHECK: llvm.intr.masked.store
tide.graph version 2 bounds [4096] {
  %x = tide.input 0 <[s0]> : tensor<?xf32>
  %y = tide.kernel(%x) space <[s0]> layouts [#tide.layout<[s0]>]
      : (tensor<?xf32>) -> tensor<?xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<?xf32>
}

// -----

// Halves move as integers, so that LLVM calls no routine to convert them.
// CHECK-LABEL: func.func @lowtide_0_map
// CHECK: llvm.load {{.*}} -> vector<16xi16>
// CHECK: arith.bitcast %{{.*}} : vector<16xi16> to vector<16xbf16>
// CHECK: llvm.store {{.*}} : vector<16xi16>
tide.graph version 2 {
  %x = tide.input 0 <[4096]> : tensor<4096xbf16>
  %y = tide.kernel(%x) space <[4096]> layouts [#tide.layout<[4096]>]
      : (tensor<4096xbf16>) -> tensor<4096xbf16> {
    %u = tide.load 0 at <[1]> : bf16
    %v = arith.negf %u : bf16
    tide.store %v to 0 at <[1]> : bf16
  }
  tide.end_forward %y : tensor<4096xbf16>
}
