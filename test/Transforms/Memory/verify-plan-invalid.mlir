// RUN: lowtide-opt %s --split-input-file --tide-verify-plan --verify-diagnostics

tide.graph version 2 {
  %s = tide.segment 512
  // expected-note @+1 {{this one}}
  %p = tide.slot %s offset 0 bytes <300>
  // expected-error @+1 {{overlaps a live slot}}
  %q = tide.slot %s offset 256 bytes <256>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %s = tide.segment 512
  // expected-error @+1 {{is not an aligned range of a live segment}}
  %p = tide.slot %s offset 512 bytes <256>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %s = tide.segment 512
  %p = tide.slot %s offset 0 bytes <256>
  // expected-error @+1 {{releases a segment that has live slots}}
  tide.release %s : !tide.segment
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %s = tide.segment 512
  %p = tide.slot %s offset 0 bytes <256>
  %a = tide.call pure "aten::sin"(%x) into(%p) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  // expected-error @+1 {{lets a value escape from the arena}}
  tide.end_forward %a : tensor<64xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %s = tide.segment 512
  %p = tide.slot %s offset 0 bytes <128>
  // expected-error @+1 {{writes 256 bytes to a buffer of 128}}
  %a = tide.call pure "aten::sin"(%x) into(%p) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %b = tide.buffer owned <256>
  %a = tide.call pure "aten::sin"(%x) into(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  %c = tide.call pure "aten::cos"(%x) into(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  // expected-error @+1 {{reads a value that has been overwritten}}
  tide.end_forward %a : tensor<64xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %b = tide.buffer owned <256>
  %a = tide.call pure "aten::sin"(%x) into(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  // expected-error @+1 {{overwrites a value that it still needs}}
  %c = tide.kernel(%a) into(%b) space <[64]> layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[0]> : f32
    %v = arith.negf %u : f32
    tide.store %v to 0 at <[1]> : f32
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  tide.release %x : tensor<64xf32>
  // expected-error @+1 {{reads a value after its release}}
  tide.end_forward %x : tensor<64xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{neither a donated nor a written input}}
  %b = tide.donate %x : tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %b = tide.buffer owned <256>
  // expected-error @+1 {{must fill a new adopted buffer}}
  %a = tide.call pure "aten::sin"(%x) into(%b) layouts [#tide.layout<[64]>]
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{is never released}}
  %x = tide.input 0 <[64]> : tensor<64xf32>
  tide.end_forward
}

// -----

// expected-error @+1 {{peaks at 256 bytes, over its budget}}
tide.graph version 2 attributes {budget_bytes = 255} {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %b = tide.buffer owned <256>
  %a = tide.call pure "aten::sin"(%x) into(%b) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.release %b : !tide.buffer
  tide.release %x : tensor<64xf32>
  tide.end_forward
}

// -----

!t = tensor<64xf32>
#l = #tide.layout<[64]>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  %s = tide.segment 256
  %p = tide.slot %s offset 0 bytes <256>
  %h = tide.segment host 256
  %q = tide.slot %h offset 0 bytes <256>
  %a = tide.call pure "aten::sin"(%x) into(%p) layouts [#l] {out = "out"} : (!t) -> !t
  %away = tide.copy to_host(%a) into(%q) layouts [#l] : (!t) -> !t
  %b = tide.call pure "aten::cos"(%x) into(%p) layouts [#l] {out = "out"} : (!t) -> !t
  // expected-error @+1 {{overwritten}}
  tide.wait %away from %a : !t
  tide.end_forward
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  %s = tide.segment 256
  %p = tide.slot %s offset 0 bytes <256>
  // expected-error @+1 {{must write to a segment on the host}}
  %away = tide.copy to_host(%x) into(%p) layouts [#tide.layout<[64]>] : (!t) -> !t
  tide.wait %away from %x : !t
  tide.end_forward
}
