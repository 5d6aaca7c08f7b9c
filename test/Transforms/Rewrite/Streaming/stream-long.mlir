// RUN: lowtide-opt %s --split-input-file --pass-pipeline='builtin.module(tide.graph(tide-tile{limit=1024 held=2048}))' | FileCheck %s

// A scatter goes on from what the tile before has left, and from its own operand in the first. It
// races, and still joins the loop.
// CHECK: tide.stream({{.*}}) over <256> by 32 dims [-1, 0, -1]
// CHECK: %[[MESSAGES:.*]] = tide.call pure "example::gather"
// CHECK: %[[STATE:.*]] = tide.kernel
// CHECK: arith.select
// CHECK: tide.call opaque "example::scatter"(%[[STATE]], {{.*}}, %[[MESSAGES]]) {{.*}}in_place
tide.graph version 2 {
  %x = tide.input 0 <[8, 64]> : tensor<8x64xf32>
  %at = tide.input 1 <[256]> : tensor<256xi64>
  %m = tide.call pure "example::gather"(%x, %at) layouts [#tide.layout<[256, 64]>]
      {rule = #tide.rule<other factors [<parallel [-1, 0, 0]>]>}
      : (tensor<8x64xf32>, tensor<256xi64>) -> tensor<256x64xf32>
  %y = tide.call opaque "example::scatter"(%x, %at, %m) layouts [#tide.layout<[8, 64]>]
      {out = "out", rule = #tide.rule<other factors [<carried [-1, 0, 0, -1]>]>}
      : (tensor<8x64xf32>, tensor<256xi64>, tensor<256x64xf32>) -> tensor<8x64xf32>
  tide.end_forward %y : tensor<8x64xf32>
}

// -----

// A window adds rows to what the op before it must make. The second has a stride of two, and its
// strip is told where it starts.
// CHECK: tide.stream({{.*}}) over <64> by 8 dims [-1, 0]
// CHECK: tide.call pure "example::first_strip"{{.*}} : (tensor<20x2xf32>) -> tensor<18x64xf32>
// CHECK: tide.call pure "example::second_strip"{{.*}}#tide.size<8 * s0 - 8>]{{.*}} : (tensor<18x64xf32>) -> tensor<8x2xf32>
tide.graph version 2 {
  %x = tide.input 0 <[128, 2]> : tensor<128x2xf32>
  %h = tide.call pure "example::first"(%x) layouts [#tide.layout<[128, 64]>]
      {rule = #tide.rule<other factors [<sliding [0, 0] slide <rows [[1, 1, 1], [1, 0, 0]]
          callee "example::first_strip" arguments [#tide.operand<0>] placed false workspace <0>>>]>}
      : (tensor<128x2xf32>) -> tensor<128x64xf32>
  %y = tide.call pure "example::second"(%h) layouts [#tide.layout<[64, 2]>]
      {rule = #tide.rule<other factors [<sliding [0, 0] slide <rows [[2, 2, 0], [1, 0, 0]]
          callee "example::second_strip" arguments [#tide.operand<0>] placed true workspace <0>>>]>}
      : (tensor<128x64xf32>) -> tensor<64x2xf32>
  tide.end_forward %y : tensor<64x2xf32>
}
