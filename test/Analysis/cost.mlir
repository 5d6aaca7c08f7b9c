// RUN: lowtide-opt %s --tide-search | FileCheck %s

// The rates are so low that a time counts FLOPs. A product of 128 x 128 x 64 has 2,097,152 of them,
// and on a card of 108 multiprocessors its last wave costs 18 times as much again.
// CHECK: {{ }}seconds = 19.0
tide.graph version 2 attributes {device = "a100-80gb", rates = {flops = 2097152.0}} {
  %x = tide.input 0 <[128, 64]> : tensor<128x64xf32>
  %w = tide.input 1 <[64, 128]> : tensor<64x128xf32>
  %y = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[128, 128]>]
      {flops = #tide.size<2097152>, rule = #tide.rule<product>}
      : (tensor<128x64xf32>, tensor<64x128xf32>) -> tensor<128x128xf32>
  tide.end_forward %y : tensor<128x128xf32>
}

// A convolution with 128 positions and 128 channels is the same product, here in TF32.
// CHECK: {{ }}seconds = 19.0
tide.graph version 2 attributes {device = "a100-80gb", rates = {tf32_flops = 2097152.0}} {
  %x = tide.input 0 <[2, 64, 64]> : tensor<2x64x64xf32>
  %w = tide.input 1 <[128, 64, 1]> : tensor<128x64x1xf32>
  %y = tide.call pure "aten::convolution"(%x, %w) layouts [#tide.layout<[2, 128, 64]>]
      {flops = #tide.size<2097152>, rule = #tide.rule<convolution with tf32>}
      : (tensor<2x64x64xf32>, tensor<128x64x1xf32>) -> tensor<2x128x64xf32>
  tide.end_forward %y : tensor<2x128x64xf32>
}

// Of an attention kernel with no name, only the FLOPs are known. A T4 has no tensor cores for bf16.
// CHECK: {{ }}seconds = 1.0
tide.graph version 2 attributes {device = "t4", rates = {flops = 2097152.0}} {
  %x = tide.input 0 <[128, 64]> : tensor<128x64xbf16>
  %y = tide.call pure "test::other"(%x) layouts [#tide.layout<[128, 128]>]
      {flops = #tide.size<2097152>, rule = #tide.rule<attention>}
      : (tensor<128x64xbf16>) -> tensor<128x128xbf16>
  tide.end_forward %y : tensor<128x128xbf16>
}
