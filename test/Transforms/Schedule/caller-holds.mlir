// RUN: lowtide-opt %s --tide-plan | FileCheck %s
// RUN: sed 's/{kept = .*>} //' %s | lowtide-opt --tide-plan | FileCheck %s --check-prefix=DROPPED
// RUN: sed 's/{workspace = .*} //' %s | lowtide-opt --tide-plan | FileCheck %s --check-prefix=FUSED

// The output and the gradient take 1 MiB each, and the update of the weight takes 2 MiB.
// CHECK: peak_bytes = 4194304
// DROPPED: peak_bytes = 3145728
// FUSED: peak_bytes = 2097152
tide.graph version 2 {
  %w = tide.input 0 <[262144]> : tensor<262144xf32>
  %y = tide.call pure "test::y"(%w) layouts [#tide.layout<[262144]>]
      : (tensor<262144xf32>) -> tensor<262144xf32>
  tide.end_forward {kept = array<i64: 0>} %y : tensor<262144xf32>
  %dw = tide.call pure "test::dw"(%w) layouts [#tide.layout<[262144]>]
      : (tensor<262144xf32>) -> tensor<262144xf32>
  tide.gradient 0 consumed is %dw {workspace = 2097152} : tensor<262144xf32>
}
