// RUN: lowtide-opt %s | lowtide-opt | FileCheck %s
// RUN: lowtide-compile %s -o %t.program
// RUN: printf '\357\273\277' > %t.marked && cat %s >> %t.marked
// RUN: lowtide-opt %t.marked | FileCheck %s
// RUN: lowtide-compile %t.marked -o - | cmp - %t.program
// RUN: iconv -f UTF-8 -t UTF-16 %s | lowtide-compile -o - | cmp - %t.program
// RUN: not lowtide-opt %t.program 2>&1 | FileCheck %s --check-prefix=PROGRAM
// PROGRAM: is a program file; give the graph file

// The results of the next op are not outputs.
// CHECK:      tide.end_forward{{$}}
// CHECK-NEXT: %{{.*}}:2 = tide.call
tide.graph version 2 {
  %x = tide.input 0 <[4]> : tensor<4xf32>
  tide.end_forward
  %a, // The second is unused.
  %b = tide.call pure "aten::frexp.Tensor"(%x) layouts [#tide.layout<[4]>, #tide.layout<[4]>]
      : (tensor<4xf32>) -> (tensor<4xf32>, tensor<4xi32>)
  tide.gradient 0 is %a : tensor<4xf32>
}
