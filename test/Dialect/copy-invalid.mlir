// RUN: lowtide-opt %s --split-input-file --verify-diagnostics

!t = tensor<64xf32>
tide.graph version 2 {
  %w = tide.input 0 host <[64]> : !t
  %near = tide.copy to_device(%w) layouts [#tide.layout<[64]>] : (!t) -> !t
  // expected-error @+1 {{reads a copy before the wait for it}}
  tide.call ordered "aten::f"(%near) layouts [] : (!t) -> ()
  tide.wait %near from %w : !t
  tide.end_forward
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  // expected-error @+1 {{is not waited for within its phase}}
  %away = tide.copy to_host(%x) layouts [#tide.layout<[64]>] : (!t) -> !t
  tide.end_forward
  tide.wait %away from %x : !t
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  %y = tide.input 1 <[64]> : !t
  %away = tide.copy to_host(%x) layouts [#tide.layout<[64]>] : (!t) -> !t
  // expected-error @+1 {{must name both ends of a copy that is in flight}}
  tide.wait %away from %y : !t
  tide.end_forward
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  %away = tide.copy to_host(%x) layouts [#tide.layout<[64]>] : (!t) -> !t
  tide.wait %away from %x : !t
  // expected-error @+1 {{reads a value that has been moved to the host}}
  tide.call ordered "aten::f"(%away) layouts [] : (!t) -> ()
  tide.end_forward
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  // expected-error @+1 {{copies a storage to where it is already}}
  %again = tide.copy to_device(%x) layouts [#tide.layout<[64]>] : (!t) -> !t
  tide.end_forward
}

// -----

!t = tensor<64xf32>
tide.graph version 2 {
  %x = tide.input 0 <[64]> : !t
  %half = tide.view %x <[32]> : !t to tensor<32xf32>
  // expected-error @+1 {{must take one whole storage}}
  %away = tide.copy to_host(%half) layouts [#tide.layout<[32]>] : (tensor<32xf32>) -> tensor<32xf32>
  tide.end_forward
}
