// RUN: lowtide-opt %s --tide-stream=limit=4096 | FileCheck %s --check-prefix=WIDENS
// RUN: sed 's/"h100"/"t4"/; s/bf16/f16/g' %s | lowtide-opt --tide-stream=limit=4096 \
// RUN:   | FileCheck %s --check-prefix=WIDENS
// RUN: sed 's/"h100"/"t4"/' %s | lowtide-opt --tide-stream=limit=4096 | FileCheck %s --check-prefix=APART
// RUN: sed 's/"h100"/"host"/' %s | lowtide-opt --tide-stream=limit=4096 | FileCheck %s --check-prefix=APART

// A GPU adds each tile's product of halves to the fp32 sum in place, if it has tensor cores for them.
// WIDENS:      tide.stream
// WIDENS:        "aten::addmm"{{.*}}in_place{{.*}} -> tensor<8x256xf32>
// WIDENS-NOT:    tide.kernel
// WIDENS:        tide.end_forward
// WIDENS:      arith.truncf

// APART:     tide.stream
// APART-NOT:   "aten::addmm"
// APART:       arith.extf
// APART:       arith.addf
tide.graph version 2 attributes {device = "h100"} {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xbf16>
  %w = tide.input 1 <[8, 256]> : tensor<8x256xbf16>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[64, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<64x8xbf16>, tensor<8x256xbf16>) -> tensor<64x256xbf16>
  %xt = tide.view %x <[8, 64] strides [1, 8]> : tensor<64x8xbf16> to tensor<8x64xbf16>
  %y = tide.call pure "aten::mm"(%xt, %h) layouts [#tide.layout<[8, 256]>]
      {out = "out",
       rule = #tide.rule<product factors [<reduced [1, 0, -1]>] linear [[0], [1]] adding "aten::addmm">}
      : (tensor<8x64xbf16>, tensor<64x256xbf16>) -> tensor<8x256xbf16>
  tide.end_forward %y : tensor<8x256xbf16>
}
