// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels | FileCheck %s

// A short row is summed in a vector of f32, whose lanes are added at its end.
// CHECK-LABEL: func.func @lowtide_0_rows
// CHECK-NOT: f64
// CHECK: scf.for {{.*}} iter_args({{.*}}) -> (vector<16xf32>)
// CHECK-NOT: f64
// CHECK: return
tide.graph version 2 {
  %x = tide.input 0 <[8, 256]> : tensor<8x256xf32>
  %y = tide.kernel(%x) space <[8, 256]> reducing [1] layouts [#tide.layout<[8]>]
      : (tensor<8x256xf32>) -> tensor<8xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<8xf32>
}

// -----

// A long row would lose digits in f32, so it is summed in f64.
// CHECK-LABEL: func.func @lowtide_0_rows
// CHECK: arith.addf {{.*}} : vector<16xf64>
// CHECK: arith.truncf %{{.*}} : f64 to f32
tide.graph version 2 {
  %x = tide.input 0 <[8, 65536]> : tensor<8x65536xf32>
  %y = tide.kernel(%x) space <[8, 65536]> reducing [1] layouts [#tide.layout<[8]>]
      : (tensor<8x65536xf32>) -> tensor<8xf32> {
    %u = tide.load 0 at <[65536, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<8xf32>
}

// -----

// Columns accumulate in an array on the stack, so that memory is still read along its rows.
// CHECK-LABEL: func.func @lowtide_0_columns
// CHECK: llvm.alloca
// CHECK-NOT: gather
// CHECK: arith.addf {{.*}} : vector<16xf32>
// CHECK-NOT: gather
// CHECK: return
tide.graph version 2 {
  %x = tide.input 0 <[64, 256]> : tensor<64x256xf32>
  %y = tide.kernel(%x) space <[64, 256]> reducing [0] layouts [#tide.layout<[256]>]
      : (tensor<64x256xf32>) -> tensor<256xf32> {
    %u = tide.load 0 at <[256, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[0, 1]> : f32
  }
  tide.end_forward %y : tensor<256xf32>
}
