// RUN: lowtide-opt %s --tide-stream=limit=4096 | FileCheck %s
// RUN: lowtide-opt %s --tide-plan=stream-limit=4096 | lowtide-opt --tide-verify-plan -o /dev/null

// No value is large, but the first call's workspace is. That of the second does not shrink.
// CHECK: tide.stream(%{{.*}}) over <8> by 2
// CHECK:   tide.call pure "example::shrinks"{{.*}}workspace = #tide.size<1073741824>
// CHECK-NOT: tide.stream
// CHECK: tide.call pure "example::stays"{{.*}}workspace = #tide.size<4294967296>
tide.graph version 2 {
  %x = tide.input 0 <[8, 16]> : tensor<8x16xf32>
  %h = tide.call pure "example::shrinks"(%x) layouts [#tide.layout<[8, 16]>]
      {workspace = #tide.size<4294967296>,
       rule = #tide.rule<other factors [<parallel [0, 0] fixed <0>>]>}
      : (tensor<8x16xf32>) -> tensor<8x16xf32>
  %y = tide.call pure "example::stays"(%h) layouts [#tide.layout<[8, 16]>]
      {workspace = #tide.size<4294967296>,
       rule = #tide.rule<other factors [<parallel [0, 0] fixed <4294967296>>]>}
      : (tensor<8x16xf32>) -> tensor<8x16xf32>
  tide.end_forward %y : tensor<8x16xf32>
}
