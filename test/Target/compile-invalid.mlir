// RUN: echo kept > %t.program
// RUN: not lowtide-compile %s -o %t.program 2>&1 | FileCheck %s --check-prefix=LIBM
// RUN: grep kept %t.program
// RUN: not lowtide-compile %t.missing -o %t.program 2>&1 | FileCheck %s --check-prefix=MISSING
// RUN: echo | not lowtide-compile -o %t.program 2>&1 | FileCheck %s --check-prefix=EMPTY
// RUN: head -n 18 %s | not lowtide-compile -o %t.program 2>&1 | FileCheck %s --check-prefix=CUT
// RUN: sed s/host/tpu/ %s | not lowtide-compile -o %t.program 2>&1 | FileCheck %s --check-prefix=DEVICE

#id1 = affine_map<(i) -> (i)>
// LIBM: compile-invalid.mlir:{{[0-9]+}}:8: error: cannot generate this kernel: it would call powf
// MISSING: error: cannot open input file
// EMPTY: error: a graph file must hold exactly one tide.graph
// CUT: <stdin>:{{[0-9]+}}:{{[0-9]+}}: error:
// DEVICE: unknown device "tpu"; the devices are
tide.graph version 2 attributes {device = "host"} {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %e.out = tide.empty <[64]> : tensor<64xf32>
  %e = linalg.generic {indexing_maps = [#id1, #id1, #id1], iterator_types = ["parallel"]}
      ins(%x, %x : tensor<64xf32>, tensor<64xf32>) outs(%e.out : tensor<64xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %r = math.powf %u, %v : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  tide.end_forward %e : tensor<64xf32>
}
