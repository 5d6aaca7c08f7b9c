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
