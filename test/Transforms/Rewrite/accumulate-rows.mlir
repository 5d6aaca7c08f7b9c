// RUN: lowtide-opt %s --tide-accumulate-rows | FileCheck %s
// RUN: sed 's/bounds \[16/bounds [1024/' %s | lowtide-opt --tide-accumulate-rows | FileCheck %s --check-prefix=MANY

// The arguments follow the sum, and the bound of the tokens decides whether their table is small.
// CHECK: "test::add_rows"({{.*}}arguments = [#tide.operand<0>, #tide.operand<1>, 7]
// CHECK-SAME: linear {{\[}}[0, 1]]>, workspace = #tide.size<16 * s0>
// CHECK-NOT: tide.kernel

// MANY: "test::rows"
// MANY: tide.kernel
!t = tensor<1024x8xbf16>
#l = #tide.layout<[1024, 8]>
tide.graph version 2 bounds [16] {
  %w = tide.input 0 <[1024, 8]> : !t
  tide.end_forward %w : !t
  %g = tide.tangent 0 <[1024, 8]> : !t
  %rows = tide.call pure "test::rows"(%g) layouts [#l] {arguments = [#tide.operand<0>, 7],
      rule = #tide.rule<other linear [[0]] adding "test::add_rows" workspace <16 * s0>>} : (!t) -> !t
  %dense = tide.call pure "test::dense"(%g) layouts [#l] : (!t) -> !t
  %dw = tide.kernel(%rows, %dense) space <[8192]> layouts [#l] : (!t, !t) -> !t {
    %u = tide.load 0 at <[1]> : bf16
    %v = tide.load 1 at <[1]> : bf16
    %a = arith.extf %u : bf16 to f32
    %b = arith.extf %v : bf16 to f32
    %s = arith.addf %a, %b : f32
    %r = arith.truncf %s : f32 to bf16
    tide.store %r to 0 at <[1]> : bf16
  }
  tide.gradient 0 is %dw : !t
}
