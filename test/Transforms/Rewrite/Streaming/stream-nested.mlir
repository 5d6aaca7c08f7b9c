// RUN: lowtide-opt %s --tide-stream=limit=4096 | FileCheck %s
// RUN: lowtide-opt %s --tide-plan=stream-limit=4096 | lowtide-opt --tide-verify-plan -o /dev/null

// Every row of the scores reads a sample's whole keys, so only a loop over samples hides the keys.
// One sample's scores are still too large, and get a loop over their rows.
// CHECK: tide.stream(%{{.*}}) over <16> by 1
// CHECK:   tide.call pure "aten::bmm"{{.*}} -> tensor<1x128x256xf32>
// CHECK:   tide.stream(%{{.*}}) over <{{[0-9]+}}> by
// CHECK:     tide.graph version 2 bounds [16, 1, {{[0-9]+}}, {{[0-9]+}}]
// CHECK:       tide.call pure "aten::bmm"
tide.graph version 2 {
  %a = tide.input 0 <[16, 128, 2]> : tensor<16x128x2xf32>
  %b = tide.input 1 <[16, 2, 256]> : tensor<16x2x256xf32>
  %queries = tide.input 2 <[16, 128, 128]> : tensor<16x128x128xf32>
  %keys = tide.call pure "aten::bmm"(%a, %b) layouts [#tide.layout<[16, 128, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, 0, 0]>]>}
      : (tensor<16x128x2xf32>, tensor<16x2x256xf32>) -> tensor<16x128x256xf32>
  %scores = tide.call pure "aten::bmm"(%queries, %keys) layouts [#tide.layout<[16, 128, 256]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, 0, 0]>, <parallel [1, -1, 1]>]>}
      : (tensor<16x128x128xf32>, tensor<16x128x256xf32>) -> tensor<16x128x256xf32>
  %y = tide.kernel(%scores) space <[16, 128, 256]> reducing [2] layouts [#tide.layout<[16, 128]>]
      : (tensor<16x128x256xf32>) -> tensor<16x128xf32> {
    %u = tide.load 0 at <[32768, 256, 1]> : f32
    %m = tide.reduce max %u : f32
    tide.store %m to 0 at <[128, 1, 0]> : f32
  }
  tide.end_forward %y : tensor<16x128xf32>
}
