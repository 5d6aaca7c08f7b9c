// RUN: lowtide-opt %s --tide-stream=limit=4096 | FileCheck %s
// RUN: sed 's/ dense \[1\]//' %s | lowtide-opt --tide-stream=limit=4096 | FileCheck %s --check-prefix=GAPS
// RUN: sed 's/dense \[1\]/dense [2]/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=MISSING
// RUN: lowtide-opt %s --tide-plan=stream-limit=4096 | lowtide-opt --tide-verify-plan -o /dev/null

// A tile of columns has gaps. The call gets a copy of its second operand's, and the first as it is.
// CHECK: tide.stream
// CHECK: %[[DENSE:.*]] = tide.kernel
// CHECK: tide.call pure "example::pair"(%{{.*}}, %[[DENSE]])

// GAPS: tide.stream
// GAPS-NOT: tide.kernel
// GAPS: tide.call pure "example::pair"

// MISSING: error: {{.*}} has a rule for an operand that it does not have
tide.graph version 2 {
  %x = tide.input 0 <[16, 8]> : tensor<16x8xf32>
  %y = tide.input 1 <[16, 8]> : tensor<16x8xf32>
  %z = tide.call pure "example::pair"(%x, %y) layouts [#tide.layout<[16, 8]>]
      {workspace = #tide.size<4294967296>,
       rule = #tide.rule<other factors [<parallel [1, 1, 1] fixed <0>>] dense [1]>}
      : (tensor<16x8xf32>, tensor<16x8xf32>) -> tensor<16x8xf32>
  tide.end_forward %z : tensor<16x8xf32>
}
