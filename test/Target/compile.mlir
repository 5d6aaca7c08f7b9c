// RUN: lowtide-compile %s -o %t.program
// RUN: lowtide-opt %s --tide-plan | lowtide-compile -o %t.planned
// RUN: cmp %t.program %t.planned
// RUN: lowtide-compile %s --target=cuda --save-kernels=%t.kernels -o %t.program \
// RUN:   --cubins=sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_120
// RUN: FileCheck %s < %t.kernels/lowtide_0_exp_rows.ptx
// RUN: ls %t.kernels/*.cubin | count 7
// RUN: not lowtide-compile %s --target=cuda --cubins=sm_70 -o %t 2>&1 | FileCheck %s --check-prefix=OLD
// RUN: not lowtide-compile %s --target=cuda --cubins=sm_999 -o %t 2>&1 | FileCheck %s --check-prefix=NEW
// RUN: not lowtide-compile %s --cubins=sm_80 -o %t 2>&1 | FileCheck %s --check-prefix=HOST
// RUN: not lowtide-compile %s --target=cuda --cubins=sm_80 --ptxas=%t.none -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=PTXAS
// RUN: not lowtide-compile %s --target=cuda --libdevice=%s -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LIBDEVICE

// OLD: invalid architecture "sm_70"
// NEW: sm_999
// HOST: --cubins needs a graph for a GPU
// PTXAS: --cubins needs NVIDIA's assembler
// LIBDEVICE: error: {{.*}}cannot read {{.*}}compile.mlir

// CHECK: .target sm_75
// CHECK: .entry lowtide_0_exp_rows
// CHECK: shfl.sync.bfly
// CHECK: bar.sync
tide.graph version 2 bounds [64] {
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
