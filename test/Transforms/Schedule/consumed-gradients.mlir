// RUN: lowtide-opt %s --tide-plan | FileCheck %s --check-prefix=CONSUMED
// RUN: sed 's/ consumed is/ is/' %s | lowtide-opt --tide-plan | FileCheck %s --check-prefix=KEPT

// Each gradient is 1 MiB, and goes before the next is made if the caller consumes it.
// CONSUMED: peak_bytes = 1048576
// KEPT: peak_bytes = 2097152
tide.graph version 2 {
  %v = tide.input 0 <[262144]> : tensor<262144xf32>
  %w = tide.input 1 <[262144]> : tensor<262144xf32>
  tide.end_forward %v : tensor<262144xf32>
  %dw = tide.call pure "test::dw"(%w) layouts [#tide.layout<[262144]>]
      : (tensor<262144xf32>) -> tensor<262144xf32>
  %dv = tide.call pure "test::dv"(%v) layouts [#tide.layout<[262144]>]
      : (tensor<262144xf32>) -> tensor<262144xf32>
  tide.gradient 0 consumed is %dv : tensor<262144xf32>
  tide.gradient 1 consumed is %dw : tensor<262144xf32>
}
