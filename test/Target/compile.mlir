// RUN: lowtide-compile %s -o %t.program
// RUN: lowtide-opt %s --tide-plan | lowtide-compile -o %t.planned
// RUN: cmp %t.program %t.planned
// RUN: lowtide-compile %s --target=cuda --save-kernels=%t.kernels -o %t.program
// RUN: FileCheck %s < %t.kernels/lowtide_0_exp_rows.ptx
// RUN: ptxas -arch=sm_80 %t.kernels/lowtide_0_exp_rows.ptx -o %t.cubin
// RUN: ptxas -arch=sm_90 %t.kernels/lowtide_0_exp_rows.ptx -o %t.cubin

// CHECK: .entry lowtide_0_exp_rows
// CHECK: shfl.sync.bfly
// CHECK: bar.sync
tide.graph version 1 bounds [64] {
  %x = tide.input 0 <[s0, 1000]> : tensor<?x1000xf32>
  %y = tide.kernel(%x) space <[s0, 1000]> reducing [1] layouts [#tide.layout<[s0, 1000]>]
      : (tensor<?x1000xf32>) -> tensor<?x1000xf32> {
    %u = tide.load 0 at <[1000, 1]> : f32
    %e = math.exp %u : f32
    %s = tide.reduce add %e : f32
    %p = arith.divf %e, %s : f32
    tide.store %p to 0 at <[1000, 1]> : f32
  }
  tide.end_forward %y : tensor<?x1000xf32>
}
