// RUN: lowtide-opt %s --tide-plan=budget=min | FileCheck %s

// The second generic reads only `%x`, as the first does, and would share its kernel. But it uses
// the size that the call finds from the first one's result, so it stays behind that call.

// CHECK: tide.kernel
// CHECK-NOT: tide.index
// CHECK: tide.call ordered "aten::nonzero"
// CHECK: tide.index <[0] offset s0>
#same = affine_map<(i) -> (i)>
tide.graph version 2 bounds [9] {
  %x = tide.input 0 <[8]> : tensor<8xi64>
  %square.out = tide.empty <[8]> : tensor<8xi64>
  %square = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%x : tensor<8xi64>) outs(%square.out : tensor<8xi64>) {
  ^bb0(%in: i64, %out: i64):
    %product = arith.muli %in, %in : i64
    linalg.yield %product : i64
  } -> tensor<8xi64>
  %rows = tide.call ordered "aten::nonzero"(%square) layouts [#tide.layout<[s0 - 1, 1]>]
      {defines = 0 : i32} : (tensor<8xi64>) -> tensor<?x1xi64>
  %any.out = tide.empty <[8]> : tensor<8xi1>
  %any = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%x : tensor<8xi64>) outs(%any.out : tensor<8xi1>) {
  ^bb0(%in: i64, %out: i1):
    %count = tide.index <[0] offset s0>
    %below = arith.cmpi slt, %in, %count : i64
    linalg.yield %below : i1
  } -> tensor<8xi1>
  tide.end_forward %any : tensor<8xi1>
}
