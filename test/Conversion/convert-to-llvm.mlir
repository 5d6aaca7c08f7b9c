// RUN: lowtide-opt %s --tide-lower-kernels --tide-convert-to-llvm | FileCheck %s --check-prefix=HOST \
// RUN:   --implicit-check-not=arith. --implicit-check-not=math. --implicit-check-not=llvm.call
// RUN: lowtide-opt %s --tide-lower-kernels=target=cuda --tide-convert-to-llvm=target=cuda \
// RUN:   | FileCheck %s --check-prefix=CUDA --implicit-check-not=__nv_expf
// RUN: lowtide-opt %s --tide-lower-kernels=target=cuda \
// RUN:   --tide-convert-to-llvm="target=cuda native-transcendentals" | FileCheck %s --check-prefix=LIBDEVICE
// RUN: lowtide-opt %s --tide-lower-kernels --tide-convert-to-llvm --mlir-print-ir-after-all 2>&1 \
// RUN:   | FileCheck %s --check-prefix=DUMP

// The exponential is a polynomial, unless libdevice is there to provide it.
// HOST: llvm.func @lowtide_0_exp
// HOST: llvm.intr.fma
// CUDA: llvm.func @lowtide_0_exp({{.*}}nvvm.kernel
// CUDA: nvvm.read.ptx.sreg.tid.x
// LIBDEVICE: llvm.call @__nv_expf

// DUMP: IR Dump After {{.*}}tide-lower-kernels
// DUMP: IR Dump After {{.*}}tide-cover-all-numbers
// DUMP: IR Dump After {{.*}}tide-expand-math
// DUMP: IR Dump After {{.*}}convert-func-to-llvm
tide.graph version 2 {
  %x = tide.input 0 <[4096]> : tensor<4096xf32>
  %y = tide.kernel(%x) space <[4096]> layouts [#tide.layout<[4096]>]
      : (tensor<4096xf32>) -> tensor<4096xf32> {
    %u = tide.load 0 at <[1]> : f32
    %v = math.exp %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<4096xf32>
}
