// RUN: lowtide-opt %s --tide-narrow-saved | FileCheck %s

// A mask is packed, and indices below 1,000 take two bytes. A mask of an odd size and indices
// without a limit stay as they are.
// CHECK:      %[[BITS:.*]] = tide.kernel({{.*}}) space <[1024, 32]> reducing [1] {{.*}} -> tensor<1024xi32>
// CHECK:      %[[ODD:.*]] = tide.call opaque "test::odd"
// CHECK:      %[[SHORT:.*]] = tide.kernel({{.*}} -> tensor<32768xi16>
// CHECK:      %[[LONG:.*]] = tide.call opaque "test::long"
// CHECK-NEXT: tide.end_forward
// CHECK:      %[[MASK:.*]] = tide.kernel(%[[BITS]]) {{.*}} -> tensor<32768xi1>
// CHECK:      %[[WIDE:.*]] = tide.kernel(%[[SHORT]]) {{.*}} -> tensor<32768xi64>
// CHECK:        arith.extui
// CHECK:      "test::backward"(%[[MASK]], %[[ODD]], %[[WIDE]], %[[LONG]])
tide.graph version 2 {
  %mask = tide.call opaque "test::mask"() layouts [#tide.layout<[32768]>] : () -> tensor<32768xi1>
  %odd = tide.call opaque "test::odd"() layouts [#tide.layout<[32769]>] : () -> tensor<32769xi1>
  %short = tide.call opaque "test::short"() layouts [#tide.layout<[32768]>]
      {index_limit = #tide.size<1000>} : () -> tensor<32768xi64>
  %long = tide.call opaque "test::long"() layouts [#tide.layout<[32768]>] : () -> tensor<32768xi64>
  tide.end_forward
  tide.call ordered "test::backward"(%mask, %odd, %short, %long) layouts []
      : (tensor<32768xi1>, tensor<32769xi1>, tensor<32768xi64>, tensor<32768xi64>) -> ()
}
