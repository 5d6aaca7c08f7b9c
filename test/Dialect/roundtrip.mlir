// RUN: lowtide-opt %s | lowtide-opt | FileCheck %s
// RUN: lowtide-opt %s --mlir-print-op-generic | lowtide-opt | FileCheck %s

// CHECK: tide.graph version 2 bounds [512, 8]
tide.graph version 2 bounds [512, 8] {
  // CHECK: tide.input 0 donated <[s0, 4 * s1]> : tensor<?x?xf32>
  %x = tide.input 0 donated <[s0, s1 * 4] strides [2 * s1 + 2 * s1, 1]> : tensor<?x?xf32>
  // CHECK: tide.view %{{.*}} <[4 * s1, s0 - 1] strides [1, 4 * s1] offset 4 * s1>
  %t = tide.view %x <[4 * s1, s0 - 1] strides [1, 4 * s1] offset 4 * s1>
      : tensor<?x?xf32> to tensor<?x?xf32>
  // CHECK: %[[R:.*]]:2 = tide.call random "aten::native_dropout"
  // CHECK-SAME: arguments = [#tide.operand<0>, 5.000000e-01, unit]
  %y, %mask = tide.call random "aten::native_dropout"(%x)
      layouts [#tide.layout<[s0, 4 * s1]>, #tide.layout<[s0, 4 * s1]>]
      {arguments = [#tide.operand<0>, 0.5, unit], workspace = #tide.size<s0 * s1>}
      : (tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xi1>)
  // CHECK: tide.write %[[R]]#0 to
  tide.write %y to %x : tensor<?x?xf32>
  // CHECK: tide.end_forward %[[R]]#1
  tide.end_forward %mask : tensor<?x?xi1>
}
