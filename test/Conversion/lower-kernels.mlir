// RUN: lowtide-opt %s --tide-lower-kernels | FileCheck %s
// RUN: not lowtide-opt %s --tide-lower-kernels=target=tpu 2>&1 | FileCheck %s --check-prefix=TARGET

// The first two kernels differ only in their random sequences, so they share code.
// CHECK: func.func @lowtide_0_random
// CHECK-NOT: func.func
// CHECK: func.func @lowtide_1_tanh
// CHECK-NOT: {{func.func|tide.graph}}
// TARGET: unknown target "tpu"; give host or cuda
!t = tensor<64xf32>
#l = #tide.layout<[64]>
tide.graph version 2 {
  %a = tide.kernel() space <[64]> layouts [#l] : () -> !t {
    %r = tide.random 0 at <[1]>
    tide.store %r to 0 at <[1]> : f32
  }
  %b = tide.kernel() space <[64]> layouts [#l] : () -> !t {
    %r = tide.random 1 at <[1]>
    tide.store %r to 0 at <[1]> : f32
  }
  %c = tide.kernel(%a) space <[64]> layouts [#l] : (!t) -> !t {
    %u = tide.load 0 at <[1]> : f32
    %r = math.tanh %u : f32
    tide.store %r to 0 at <[1]> : f32
  }
  tide.end_forward %b, %c : !t, !t
}
