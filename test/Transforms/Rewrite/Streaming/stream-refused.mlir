// Each graph has a value of 16,384 elements that must stay whole.
// RUN: lowtide-opt %s --split-input-file --tide-stream=limit=1024 | FileCheck %s

// CHECK-NOT: tide.stream

// One op cuts it by rows, and the other by columns.
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %h = tide.call pure "aten::wide"(%x) layouts [#tide.layout<[64, 256]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x8xf32>) -> tensor<64x256xf32>
  %y = tide.call pure "aten::thin"(%h) layouts [#tide.layout<[256]>] {rule = #tide.rule<other factors [<parallel [1, 0]>]>}
      : (tensor<64x256xf32>) -> tensor<256xf32>
  tide.end_forward %y : tensor<256xf32>
}

// -----

// Its reader is shifted by a row.
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %h = tide.call pure "aten::wide"(%x) layouts [#tide.layout<[64, 256]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x8xf32>) -> tensor<64x256xf32>
  %later = tide.view %h <[63, 256] offset 256> : tensor<64x256xf32> to tensor<63x256xf32>
  %y = tide.call pure "aten::thin"(%later) layouts [#tide.layout<[63]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<63x256xf32>) -> tensor<63xf32>
  tide.end_forward %y : tensor<63xf32>
}

// -----

// It is drawn from PyTorch's generator.
tide.graph version 2 {
  %x = tide.input 0 <[64, 8]> : tensor<64x8xf32>
  %h = tide.call random "aten::wide"(%x) layouts [#tide.layout<[64, 256]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x8xf32>) -> tensor<64x256xf32>
  %y = tide.call pure "aten::thin"(%h) layouts [#tide.layout<[64]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x256xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
}

// -----

// Backward reads it, and its source may have changed by then, and is too large to copy.
tide.graph version 2 {
  %x = tide.input 0 transient <[64, 128]> : tensor<64x128xf32>
  %h = tide.call pure "aten::wide"(%x) layouts [#tide.layout<[64, 256]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x128xf32>) -> tensor<64x256xf32>
  %y = tide.call pure "aten::thin"(%h) layouts [#tide.layout<[64]>] {rule = #tide.rule<other factors [<parallel [0, 0]>]>}
      : (tensor<64x256xf32>) -> tensor<64xf32>
  tide.end_forward %y : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  %dx = tide.call pure "aten::thin_backward"(%g, %h) layouts [#tide.layout<[64, 128]>]
      {rule = #tide.rule<other factors [<parallel [0, 0, 0]>]>} : (tensor<64xf32>, tensor<64x256xf32>) -> tensor<64x128xf32>
  tide.gradient 0 is %dx : tensor<64x128xf32>
}
