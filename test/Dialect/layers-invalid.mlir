// RUN: lowtide-opt %s --split-input-file --verify-diagnostics

tide.graph version 2 {
  // expected-error @+1 {{needs a body in the first run of "a", and in no other}}
  tide.layer "a"() : () -> ()
  tide.end_forward
}

// -----

tide.graph version 2 {
  tide.layer "a"() : () -> () { tide.yield }
  // expected-error @+1 {{needs a body in the first run of "a", and in no other}}
  tide.layer "a"() : () -> () { tide.yield }
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[4]> : tensor<4xf32>
  tide.layer "a"() : () -> () { tide.yield }
  // expected-error @+1 {{has other types than the body of "a" takes and yields}}
  tide.layer "a"(%x) : (tensor<4xf32>) -> ()
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{has other types than the body of "a" takes and yields}}
  %y = tide.layer "a"() : () -> tensor<4xf32> { tide.yield }
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{must end with a tide.yield}}
  tide.layer "a"() : () -> () { %e = tide.empty <[4]> : tensor<4xf32> }
  tide.end_forward
}

// -----

tide.graph version 2 {
  tide.layer "a"() : () -> () {
    // expected-error @+1 {{cannot appear in a layer}}
    tide.layer "a"() : () -> ()
    tide.yield
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{uses a value before it is defined}}
  %y = tide.layer "a"(%y) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%x: tensor<4xf32>):
    tide.yield %x : tensor<4xf32>
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  tide.layer "a"() : () -> () {
    // expected-error @+1 {{uses a value that its layer has not taken or defined before it}}
    %v = tide.view %v <[4]> : tensor<4xf32> to tensor<4xf32>
    tide.yield
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  %x = tide.input 0 <[4]> : tensor<4xf32>
  %y = tide.layer "a"() : () -> tensor<4xf32> {
    // expected-error @+1 {{uses a value that its layer has not taken or defined before it}}
    tide.yield %x : tensor<4xf32>
  }
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{has no attribute "first_steam"}}
  tide.layer "a"() {first_steam = 1} : () -> () { tide.yield }
  tide.end_forward
}

// -----

// Each run is verified with its own operands.
tide.graph version 2 {
  %long = tide.input 0 <[4] strides [2]> : tensor<4xf32>
  %short = tide.input 1 <[4]> : tensor<4xf32>
  tide.layer "a"(%long) : (tensor<4xf32>) -> () {
  ^bb0(%x: tensor<4xf32>):
    // expected-error @+1 {{reaches byte 28 of a storage of 16}}
    %v = tide.view %x <[7]> : tensor<4xf32> to tensor<7xf32>
    tide.yield
  }
  tide.layer "a"(%short) : (tensor<4xf32>) -> ()
  tide.end_forward
}

// -----

tide.graph version 2 {
  // expected-error @+1 {{requires attribute 'name'}}
  "tide.layer"() ({}) : () -> ()
  tide.end_forward
}

// -----

"tide.graph"() <{version = 2 : i32}> ({
  // expected-error @+1 {{needs a graph that is written as `tide.graph`, not in generic form}}
  tide.layer "a"() : () -> () { tide.yield }
  tide.end_forward
}) : () -> ()
