// RUN: lowtide-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{has format version 3, and this release reads up to version 2}}
tide.graph version 3 {
  tide.something_new
}

// -----

// expected-error @+1 {{has no tide.end_forward}}
tide.graph version 2 {
}

// -----

tide.graph version 2 {
  %x = tide.input 0 transient <[]> : tensor<f32>
  tide.end_forward
  // expected-error @+1 {{reads a transient input in backward}}
  tide.call ordered "aten::f"(%x) layouts [] : (tensor<f32>) -> ()
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{uses s0, which has no bound}}
  %x = tide.input 0 <[s0]> : tensor<?xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{expected an integer or a symbol}}
  %x = tide.input 0 <[batch]> : tensor<?xf32>
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{one stride for each size}}
  %x = tide.input 0 <[2, 3] strides [1]> : tensor<2x3xf32>
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{and a layout for 'tensor<4xf32>'}}
  %x = tide.input 0 <[4]> : tensor<5xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{too large}}
  %x = tide.input 0 <[4294967296, 4294967296]> : tensor<4294967296x4294967296xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{reaches byte 260 of a storage of 256}}
  %v = tide.view %x <[64] offset 1> : tensor<64xf32> to tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{an index of its own}}
  %y = tide.input 0 <[64]> : tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{cannot appear in a graph}}
  %c = arith.constant 1 : i32
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %y = tide.input 1 <[64]> : tensor<64xf32>
  tide.write %y to %x : tensor<64xf32>
  // expected-error @+1 {{uses an input after a tide.write}}
  %z = tide.call pure "aten::sin"(%x) layouts [#tide.layout<[64]>] {out = "out"}
      : (tensor<64xf32>) -> tensor<64xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{must come first in backward}}
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  tide.end_forward %x : tensor<64xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  tide.end_forward %x : tensor<64xf32>
  %g = tide.tangent 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{needs a storage of its own}}
  tide.gradient 0 is %g : tensor<64xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  // expected-error @+1 {{has no operand 1}}
  tide.call ordered "aten::f"(%x) layouts [] {arguments = [#tide.operand<1>]} : (tensor<64xf32>) -> ()
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %y = tide.kernel(%x) space <[64]> layouts [#tide.layout<[64]>] : (tensor<64xf32>) -> tensor<64xf32> {
    // expected-error @+1 {{reads outside its operand}}
    %u = tide.load 0 at <[2]> : f32
    tide.store %u to 0 at <[1]> : f32
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %y = tide.kernel(%x) space <[64]> layouts [#tide.layout<[64]>] : (tensor<64xf32>) -> tensor<64xf32> {
    %u = tide.load 0 at <[1]> : f32
    // expected-error @+1 {{must write each element of its result once}}
    tide.store %u to 0 at <[0]> : f32
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[64]> : tensor<64xf32>
  %y = tide.kernel(%x) space <[64]> reducing [0] layouts [#tide.layout<[]>] : (tensor<64xf32>) -> tensor<f32> {
    %u = tide.load 0 at <[1]> : f32
    // expected-error @+1 {{writes many values to one element}}
    tide.store %u to 0 at <[0]> : f32
  }
  tide.end_forward
}

// -----

#id2 = affine_map<(i, j) -> (i, j)>
tide.graph version 2 {
  %x = tide.input 0 <[4, 8]> : tensor<4x8xf32>
  %y.out = tide.empty <[4]> : tensor<4xf32>
  // expected-error @+1 {{must reduce by a sum, a maximum or a minimum}}
  %y = linalg.generic {indexing_maps = [#id2, affine_map<(i, j) -> (i)>],
                       iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x8xf32>) outs(%y.out : tensor<4xf32>) {
  ^bb0(%u: f32, %sum: f32):
    %r = arith.subf %sum, %u : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{has a rule for an operand that it does not have}}
  tide.call ordered "aten::f"() layouts [] {rule = #tide.rule<other linear [[0]]>} : () -> ()
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[4]> : tensor<4xf32>
  // expected-error @+1 {{must leave a result whole in a reduced factor, and none in a parallel}}
  %y = tide.call pure "aten::f"(%x) layouts [#tide.layout<[4]>]
      {rule = #tide.rule<other factors [<parallel [0, -1]>]>} : (tensor<4xf32>) -> tensor<4xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[4]> : tensor<4xf32>
  // expected-error @+1 {{uses s0, which has no bound}}
  %y = tide.call pure "aten::f"(%x) layouts [#tide.layout<[4]>]
      {rule = #tide.rule<other factors [<parallel [0, 0] fixed <s0>>]>} : (tensor<4xf32>) -> tensor<4xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{has `rate`, which version 2 states in its rule}}
  tide.call ordered "aten::f"() layouts [] {rate = "tf32_flops"} : () -> ()
  tide.end_forward
}

// -----

tide.graph version 1 {
  // expected-error @+1 {{has an invalid `rate` for version 1}}
  tide.call ordered "aten::f"() layouts [] {rate = "typo"} : () -> ()
  tide.end_forward
}

// -----

tide.graph version 2 bounds [8, 8] {
  %x = tide.input 0 <[s0]> : tensor<?xf32>
  %y = tide.kernel(%x) space <[s1]> layouts [#tide.layout<[s1]>] : (tensor<?xf32>) -> tensor<?xf32> {
    // expected-error @+1 {{reads outside its operand when s0 = 1}}
    %u = tide.load 0 at <[1]> : f32
    tide.store %u to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<?xf32>
}

// -----

tide.graph version 2 bounds [8] {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  %y = tide.kernel(%x) space <[2]> layouts [#tide.layout<[2]>] : (tensor<8xf32>) -> tensor<2xf32> {
    // expected-error @+1 {{reads outside its operand when s0 = 1}}
    %u = tide.load 0 at <[1] offset s0 - 2> : f32
    tide.store %u to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<2xf32>
}

// -----

// The mask leaves the positions 2 to 9, which read the first eight elements.
tide.graph version 2 bounds [8] {
  %x = tide.input 0 <[s0]> : tensor<?xf32>
  %y = tide.kernel(%x) space <[12]> layouts [#tide.layout<[12]>] : (tensor<?xf32>) -> tensor<12xf32> {
    %position = tide.index <[1] offset -2>
    %size = arith.constant 8 : i64
    %inside = arith.cmpi ult, %position, %size : i64
    // expected-error @+1 {{reads outside its operand when s0 = 1}}
    %u = tide.load 0 at <[1] offset -2> if %inside : f32
    tide.store %u to 0 at <[1]> : f32
  }
  tide.end_forward %y : tensor<12xf32>
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{keeps an output that it does not have}}
  tide.end_forward {kept = array<i64: 0>}
}

// -----

// expected-error @+1 {{needs one entry in product_bounds for each of its products}}
tide.graph version 2 bounds [8, 8] attributes {products = [#tide.size<s0 * s1>]} {
  tide.end_forward
}

// -----

// expected-error @+1 {{bounds s0 + s1, which is no product of its symbols}}
tide.graph version 2 bounds [8, 8]
    attributes {products = [#tide.size<s0 + s1>], product_bounds = array<i64: 9>} {
  tide.end_forward
}

// -----

// expected-error @+1 {{gives s0 * s1 the bound 0, which is out of range}}
tide.graph version 2 bounds [8, 8]
    attributes {products = [#tide.size<s0 * s1>], product_bounds = array<i64: 0>} {
  tide.end_forward
}
