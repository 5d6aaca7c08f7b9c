// RUN: lowtide-opt %s -o /dev/null
// RUN: sed 's/call ordered/call pure/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=EFFECT
// RUN: sed 's/s0 - 1, 1]/s0, 1]/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=DIM
// RUN: sed 's/size<8>/size<s0>/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: sed 's/\[#tide.operand<0>/&, #tide.size<s0>/' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=GIVEN
// RUN: sed '/^  %rows/{p;s/%rows/%again/}' %s | not lowtide-opt 2>&1 | FileCheck %s --check-prefix=TWICE

// EFFECT: error: {{.*}} defines a symbol, so it must be ordered
// DIM: error: {{.*}} needs a first result with a dimension of s0 - 1
// EARLY: error: {{.*}} uses s0 before the call that defines it
// GIVEN: error: {{.*}} is given s0, which it defines
// TWICE: error: {{.*}} defines s0 a second time
tide.graph version 2 bounds [9] {
  %mask = tide.input 0 <[8]> : tensor<8xi1>
  %number = tide.call pure "aten::scalar_tensor"() layouts [#tide.layout<[]>]
      {arguments = [#tide.size<8>]} : () -> tensor<f32>
  %rows = tide.call ordered "aten::nonzero"(%mask) layouts [#tide.layout<[s0 - 1, 1]>] {arguments = [#tide.operand<0>], defines = 0 : i32} : (tensor<8xi1>) -> tensor<?x1xi64>
  tide.end_forward %number, %rows : tensor<f32>, tensor<?x1xi64>
}
