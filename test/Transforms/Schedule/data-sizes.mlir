// RUN: lowtide-opt %s --tide-plan=budget=min | FileCheck %s
// RUN: sed 's/size<s0 - 1>/size<8>/' %s | lowtide-opt --tide-plan=budget=min | FileCheck %s --check-prefix=FREE

// Reading `%large` first would free it ahead of the workspace. The reader may move there only if it
// does not use the size that the other call finds.

// CHECK: aten::nonzero
// CHECK: aten::dist
// FREE: aten::dist
// FREE: aten::nonzero
tide.graph version 2 bounds [9] {
  %mask = tide.input 0 <[8]> : tensor<8xi1>
  %large = tide.call opaque "test::make"() layouts [#tide.layout<[65536]>] : () -> tensor<65536xf32>
  %rows = tide.call ordered "aten::nonzero"(%mask) layouts [#tide.layout<[s0 - 1, 1]>]
      {defines = 0 : i32, workspace = #tide.size<262144>} : (tensor<8xi1>) -> tensor<?x1xi64>
  %norm = tide.call pure "aten::dist"(%large) layouts [#tide.layout<[]>]
      {arguments = [#tide.operand<0>, #tide.operand<0>, #tide.size<s0 - 1>]}
      : (tensor<65536xf32>) -> tensor<f32>
  tide.end_forward %norm : tensor<f32>
}
