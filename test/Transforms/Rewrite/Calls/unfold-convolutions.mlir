// RUN: lowtide-opt %s --tide-unfold-convolutions | FileCheck %s
// RUN: sed 's/version 2/version 2 attributes {device = "h100"}/' %s \
// RUN:   | lowtide-opt --tide-unfold-convolutions | FileCheck %s --check-prefix=GPU

// GPU-NOT: aten::
// GPU-NOT: tide.kernel

!x = tensor<64x8x4096xf32>
#x = #tide.layout<[64, 8, 4096] strides [32768, 1, 8]>
!w = tensor<8x8x3xf32>
#w = #tide.layout<[8, 8, 3] strides [24, 1, 8]>
!d = tensor<8x1x3xf32>

tide.graph version 2 {
  %x = tide.input 0 <[64, 8, 4096] strides [32768, 1, 8]> : !x
  %one = tide.input 1 <[8, 8, 1]> : tensor<8x8x1xf32>
  %bias = tide.input 2 <[8]> : tensor<8xf32>
  %w = tide.input 3 <[8, 8, 3]> : !w
  %v = tide.input 4 <[8, 8, 3]> : !w
  %d = tide.input 5 <[8, 1, 3]> : !d

  // Forward's product has no factor for its depth.
  // CHECK: tide.view %{{.*}} <[8, 8] strides [1, 8]>
  // CHECK-NEXT: tide.call pure "aten::addmm"{{.*}} layouts [#tide.layout<[262144, 8]>]
  // CHECK-NOT: reduced
  // CHECK: tide.end_forward
  %y = tide.call pure "example::convolve"(%x, %one, %bias) layouts [#x]
      {rule = #tide.rule<convolution window <plain stride <[1]> padding <[0]> dilation <[1]> groups 1>>}
      : (!x, tensor<8x8x1xf32>, tensor<8xf32>) -> !x
  tide.end_forward %y : !x
  %g = tide.tangent 0 <[64, 8, 4096] strides [32768, 1, 8]> : !x

  // The patches are marked, so that they are made in tiles.
  // CHECK: %[[PADDED:.*]] = tide.pad %{{.*}} low <[0, 0, 2]> in <[64, 8, 4100] {{.*}} {tide.unfolded}
  // CHECK: tide.kernel(%[[PADDED]]) space <[64, 4096, 3, 8]> {{.*}} {tide.unfolded}
  // CHECK-NEXT: tide.load 0 at <[32800, 8, 16, 1]>
  // CHECK: tide.call pure "aten::mm"{{.*}} layouts [#tide.layout<[8, 24]>] {{.*}} <reduced [1, 0, -1]>
  %dw = tide.call pure "example::slow"(%g, %x, %w) layouts [#w] {flops = #tide.size<9000000000>, rule =
      #tide.rule<convolution window <weights stride <[1]> padding <[2]> dilation <[2]> groups 1 unfolded <1000000000>>>}
      : (!x, !x, !w) -> !w

  // CHECK: tide.call pure "example::fast"
  %dv = tide.call pure "example::fast"(%g, %x, %v) layouts [#w] {flops = #tide.size<1000000000>, rule =
      #tide.rule<convolution window <weights stride <[1]> padding <[1]> dilation <[1]> groups 1 unfolded <9000000000>>>}
      : (!x, !x, !w) -> !w

  // CHECK: tide.kernel({{.*}}) space <[64, 4096, 3, 8]> reducing [1]
  // CHECK: tide.kernel({{.*}}) space <[64, 3, 8]> reducing [0]
  // CHECK: tide.store %{{.*}} to 0 at <[0, 1, 3]>
  // CHECK-NOT: example::wasteful
  %dd = tide.call pure "example::wasteful"(%g, %x, %d) layouts [#tide.layout<[8, 1, 3]>]
      {workspace = #tide.size<100000000>, rule =
      #tide.rule<convolution window <weights stride <[1]> padding <[1]> dilation <[1]> groups 8>>}
      : (!x, !x, !d) -> !d
  tide.gradient 3 is %dw : !w
  tide.gradient 4 is %dv : !w
  tide.gradient 5 is %dd : !d
}
