// RUN: lowtide-opt %s --tide-lower-kernels | FileCheck %s --check-prefix=HOST
// RUN: lowtide-opt %s --tide-lower-kernels=target=cuda | FileCheck %s --check-prefix=CUDA

// The host computes each exponential once: in whole vectors, and in a masked tail.
// HOST: func.func @lowtide_0_exp_rows
// HOST: math.exp %{{.*}} : vector<16xf32>
// HOST: vector.create_mask
// HOST: math.exp
// HOST-NOT: math.exp
// HOST: llvm.intr.masked.store

// CUDA: gpu.func @lowtide_0_exp_rows{{.*}} workgroup(%{{.*}} : memref<8xf32
// CUDA-COUNT-5: gpu.shuffle xor
// CUDA-COUNT-2: gpu.barrier
// CUDA: llvm.store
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
