// RUN: lowtide-opt %s --tide-search=budget=1KiB | FileCheck %s --check-prefix=AMPLE
// RUN: lowtide-opt %s --tide-search=budget=768 | FileCheck %s --check-prefix=TIGHT
// RUN: lowtide-opt %s --tide-search=budget=min | FileCheck %s --check-prefix=TIGHT
// RUN: not lowtide-opt %s --tide-search=budget=767 2>&1 | FileCheck %s --check-prefix=OVER
// RUN: not lowtide-opt %s --tide-search=budget=3XB 2>&1 | FileCheck %s --check-prefix=BAD
// RUN: sed "s/pure .aten::sin/random \"aten::sin/" %s | not lowtide-opt --tide-search=budget=768 2>&1 \
// RUN:   | FileCheck %s --check-prefix=RANDOM

// AMPLE: tide.tangent
// AMPLE-NOT: aten::sin

// TIGHT: tide.tangent
// TIGHT-NEXT: aten::mul
// TIGHT-NEXT: aten::sin
// TIGHT-NEXT: aten::mul

// OVER: the budget of 767 bytes cannot be met; the smallest that can is 768 bytes
// BAD: invalid budget "3XB"; give auto, lean, min, or a size
// RANDOM: the smallest that can is 1024 bytes
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.call pure "aten::cos"(%a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %c = tide.call pure "aten::tan"(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward %c : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %db = tide.call pure "aten::mul"(%g, %b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %da = tide.call pure "aten::mul"(%db, %a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  tide.gradient 0 is %da : tensor<64xf32>
}
