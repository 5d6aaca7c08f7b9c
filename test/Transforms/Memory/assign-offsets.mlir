// RUN: lowtide-opt %s --split-input-file --tide-assign-buffers --tide-insert-releases --tide-assign-offsets --tide-verify-plan | FileCheck %s

// A chain alternates between two slots of one segment.
// CHECK-LABEL: tide.graph
// CHECK-SAME: peak_bytes = 512
// CHECK: %[[S:.*]] = tide.segment 512
// CHECK: tide.slot %[[S]] offset [[FIRST:[0-9]+]]
// CHECK: tide.slot %[[S]]
// CHECK: tide.slot %[[S]] offset [[FIRST]]
// CHECK: tide.release %[[S]]
// CHECK-NEXT: tide.end_forward
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.call pure "aten::sin"(%a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %c = tide.call pure "aten::sin"(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.call ordered "aten::print"(%c) layouts [] : (tensor<64xf32>) -> ()
  tide.end_forward
}

// -----

// Here that would raise the peak, so a segment goes back before the large output appears.
// CHECK-LABEL: tide.graph
// CHECK-SAME: peak_bytes = 1280
// CHECK: %[[S:.*]] = tide.segment 256
// CHECK: tide.segment 256
// CHECK: tide.release %[[S]]
// CHECK: tide.buffer owned <1024>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %a = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %b = tide.call pure "aten::sin"(%a) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %c = tide.call pure "aten::repeat"(%b) layouts [#tide.layout<[256]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<256xf32>
  tide.end_forward %c : tensor<256xf32>
}
