// RUN: lowtide-opt %s --tide-narrow-saved | FileCheck %s

// On a GPU, a mask that only calls without `out` touch may be a CPU tensor, which no kernel can
// read. The other two are on the device, since planned memory is.
// CHECK:      %[[UNKNOWN:.*]] = tide.call opaque "test::unknown"
// CHECK-NEXT: tide.call opaque "test::written"
// CHECK-NEXT: tide.kernel{{.*}} -> tensor<1024xi32>
// CHECK:      tide.call opaque "test::read"
// CHECK-NEXT: tide.kernel{{.*}} -> tensor<1024xi32>
// CHECK:      tide.end_forward
// CHECK:      "test::backward"(%[[UNKNOWN]],
tide.graph version 2 attributes {device = "h100"} {
  %unknown = tide.call opaque "test::unknown"() layouts [#tide.layout<[32768]>]
      : () -> tensor<32768xi1>
  %written = tide.call opaque "test::written"() layouts [#tide.layout<[32768]>] {out = "out"}
      : () -> tensor<32768xi1>
  %read = tide.call opaque "test::read"() layouts [#tide.layout<[32768]>] : () -> tensor<32768xi1>
  tide.end_forward
  %count = tide.call opaque "test::count"(%read) layouts [#tide.layout<[1]>] {out = "out"}
      : (tensor<32768xi1>) -> tensor<1xf32>
  tide.call ordered "test::backward"(%unknown, %written, %count) layouts []
      : (tensor<32768xi1>, tensor<32768xi1>, tensor<1xf32>) -> ()
}
