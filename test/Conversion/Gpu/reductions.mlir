// RUN: lowtide-opt %s --split-input-file --tide-lower-kernels=target=cuda | FileCheck %s

// A short row stays within a warp, whose lanes combine by shuffles alone.
// CHECK-LABEL: gpu.func @lowtide_0_rows
// CHECK-NOT: {{workgroup|barrier}}
// CHECK: {{shuffle|shfl}}
// CHECK-NOT: barrier
// CHECK: gpu.return
tide.graph version 2 {
  %x = tide.input 0 <[8192, 128]> : tensor<8192x128xf32>
  %y = tide.kernel(%x) space <[8192, 128]> reducing [1] layouts [#tide.layout<[8192]>]
      : (tensor<8192x128xf32>) -> tensor<8192xf32> {
    %u = tide.load 0 at <[128, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<8192xf32>
}

// -----

// A long row takes several warps, which meet in shared memory.
// CHECK-LABEL: gpu.func @lowtide_0_rows
// CHECK-SAME: workgroup(
// CHECK: {{shuffle|shfl}}
// CHECK: barrier
tide.graph version 2 {
  %x = tide.input 0 <[512, 32768]> : tensor<512x32768xf32>
  %y = tide.kernel(%x) space <[512, 32768]> reducing [1] layouts [#tide.layout<[512]>]
      : (tensor<512x32768xf32>) -> tensor<512xf32> {
    %u = tide.load 0 at <[32768, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[1, 0]> : f32
  }
  tide.end_forward %y : tensor<512xf32>
}

// -----

// Columns meet in shared memory too. Nothing is atomic, so the order of a sum is fixed.
// CHECK-LABEL: gpu.func @lowtide_0_columns
// CHECK-SAME: workgroup(
// CHECK-NOT: atomic
// CHECK: barrier
// CHECK-NOT: atomic
// CHECK: gpu.return
tide.graph version 2 {
  %x = tide.input 0 <[512, 1024]> : tensor<512x1024xf32>
  %y = tide.kernel(%x) space <[512, 1024]> reducing [0] layouts [#tide.layout<[1024]>]
      : (tensor<512x1024xf32>) -> tensor<1024xf32> {
    %u = tide.load 0 at <[1024, 1]> : f32
    %r = tide.reduce add %u : f32
    tide.store %r to 0 at <[0, 1]> : f32
  }
  tide.end_forward %y : tensor<1024xf32>
}
