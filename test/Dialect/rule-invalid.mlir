// RUN: lowtide-opt %s --split-input-file --verify-diagnostics

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{has a factor of 1 dimensions, but 2 operands and results}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other factors [<parallel [0]>]>} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{has a factor that cuts nothing}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other factors [<reduced [-1, -1]>]>} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{has a negative workspace in its rule}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other factors [<parallel [0, 0] fixed <-5>>]>} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{has a negative workspace in its rule}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other adding "example::add" workspace <-9>>} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{needs the name of an operator for `adding`}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other adding "">} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8]> : tensor<8xf32>
  // expected-error @below {{is linear in an empty group of operands}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8]>]
      {rule = #tide.rule<other linear [[]]>} : (tensor<8xf32>) -> tensor<8xf32>
  tide.end_forward %y : tensor<8xf32>
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  // expected-error @below {{has a window, and not the operands and the result of its role}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other window <plain stride <[1]> padding <[1]> dilation <[1]> groups 1>>}
      : (tensor<1x2x8xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  %w = tide.input 1 <[2, 2, 3]> : tensor<2x2x3xf32>
  // expected-error @below {{has a window of another rank than its tensors}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other window <plain stride <[1, 1]> padding <[1]> dilation <[1]> groups 1>>}
      : (tensor<1x2x8xf32>, tensor<2x2x3xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  %w = tide.input 1 <[2, 2, 3]> : tensor<2x2x3xf32>
  // expected-error @below {{has a window that does not fit its tensors}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other window <plain stride <[1]> padding <[0]> dilation <[1]> groups 1>>}
      : (tensor<1x2x8xf32>, tensor<2x2x3xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  %w = tide.input 1 <[2, 2, 3]> : tensor<2x2x3xf32>
  // expected-error @below {{needs one result, and i64 indices for dimensions that its first operand has, to be indexed}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other indexed <read [1, 1, 1]>>}
      : (tensor<1x2x8xf32>, tensor<2x2x3xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  // expected-error @below {{has a form without a layout of the same sizes for each tensor}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other forms [<wide [<[1, 2, 8]>, <[16]>] flops <0> workspace <0> rule <other>>]>}
      : (tensor<1x2x8xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  // expected-error @below {{has a rule for an operand that it does not have}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[1, 2, 8]>]
      {rule = #tide.rule<other forms [<wide [<[1, 2, 8]>, <[1, 2, 8]>] flops <0> workspace <0> rule <other linear [[3]]>>]>}
      : (tensor<1x2x8xf32>) -> tensor<1x2x8xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[1, 2, 8]> : tensor<1x2x8xf32>
  %labels = tide.input 1 <[8]> : tensor<8xi64>
  // expected-error @below {{must be in forward, and keep from one to all of the rows}}
  tide.ignored_rows %labels equal -100 but <9> : tensor<8xi64>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8, 2]> : tensor<8x2xf32>
  %w = tide.input 1 <[6, 2]> : tensor<6x2xf32>
  // expected-error @below {{needs one whole result like its first operand for a carried factor}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[6, 2]>]
      {rule = #tide.rule<other factors [<carried [-1, 0, -1]>]>}
      : (tensor<8x2xf32>, tensor<6x2xf32>) -> tensor<6x2xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8, 2]> : tensor<8x2xf32>
  %w = tide.input 1 <[6, 2]> : tensor<6x2xf32>
  // expected-error @below {{needs a slide for each sliding factor}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[6, 2]>]
      {rule = #tide.rule<other factors [<sliding [0, -1, 0]>]>}
      : (tensor<8x2xf32>, tensor<6x2xf32>) -> tensor<6x2xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8, 2]> : tensor<8x2xf32>
  %w = tide.input 1 <[6, 2]> : tensor<6x2xf32>
  // expected-error @below {{needs rows for each tensor of a sliding factor}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[6, 2]>]
      {rule = #tide.rule<other factors [<sliding [0, -1, 0] slide <rows [[1, 0, 2]] callee "example::f" arguments [] placed false workspace <0>>>]>}
      : (tensor<8x2xf32>, tensor<6x2xf32>) -> tensor<6x2xf32>
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[8, 2]> : tensor<8x2xf32>
  %w = tide.input 1 <[6, 2]> : tensor<6x2xf32>
  // expected-error @below {{has a sliding factor with rows that no strip can have}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[6, 2]>]
      {rule = #tide.rule<other factors [<sliding [0, -1, 0] slide <rows [[0, 0, 2], [0, 0, 0], [1, 0, 0]] callee "example::f" arguments [] placed false workspace <0>>>]>}
      : (tensor<8x2xf32>, tensor<6x2xf32>) -> tensor<6x2xf32>
  tide.end_forward
}

// -----

!t = tensor<8x8xf32>
tide.graph version 2 {
  %x = tide.input 0 <[8, 8]> : !t
  // expected-error @below {{needs to be a product with one result and a stack to have groups}}
  %y = tide.call pure "example::f"(%x, %x) layouts [#tide.layout<[8, 8]>]
      {rule = #tide.rule<product groups <count = 1, remote = "example::g", workspace = <0>>>} : (!t, !t) -> !t
  tide.end_forward %y : !t
}

// -----

!t = tensor<8x8xf32>
!w = tensor<2x8x8xf32>
tide.graph version 2 {
  %x = tide.input 0 <[8, 8]> : !t
  %w = tide.input 1 <[2, 8, 8]> : !w
  // expected-error @below {{must meet from one to all of the matrices in its stack}}
  %y = tide.call pure "example::f"(%x, %w) layouts [#tide.layout<[8, 8]>]
      {rule = #tide.rule<product groups <count = 3, remote = "example::g", workspace = <0>>>} : (!t, !w) -> !t
  tide.end_forward %y : !t
}

// -----

!t = tensor<8x8xf32>
tide.graph version 2 {
  %x = tide.input 0 <[8, 8]> : !t
  // expected-error @below {{needs an operator's name, and one whole result, to add its pieces}}
  %y = tide.call pure "example::f"(%x) layouts [#tide.layout<[8, 8]>]
      {arguments = [#tide.operand<0>], rule = #tide.rule<other factors [<window [0, 0] piece <callee = "example::g",
          flops = <0>, workspace = <0>, rounds = false, adding = "example::h">>]>} : (!t) -> !t
  tide.end_forward %y : !t
}
