// RUN: split-file %s %t && cd %t
// DEFINE: %{compile} = sh -c 'lowtide-compile -o program --print-outcome "$@" 2>&1; echo status $?' sh

// The product claims that its pieces can be summed, but no kernel adds complex numbers. So every
// streamed variant of this graph is wrong, and the plain one stands.
// RUN: %{compile} graph.mlir --budget=min | FileCheck %s --check-prefix=SURVIVED
// SURVIVED: warning: the plans that stream above {{[0-9]+}} elements are left out, by a fault of Lowtide's
// SURVIVED: {"outcome":"success","survived_faults":["the plans that stream
// SURVIVED-NEXT: status 0

// RUN: %{compile} graph.mlir --stream-limit=32768 | FileCheck %s --check-prefix=FAULT
// RUN: %{compile} graph.mlir --budget=1000000 | FileCheck %s --check-prefix=FAULT
// FAULT: this is a fault of Lowtide's
// FAULT-NEXT: {"outcome":"fault"
// FAULT-NEXT: status 70

// RUN: %{compile} graph.mlir --stream-limit=0 --budget=1000 | FileCheck %s --check-prefix=BUDGET
// BUDGET: {"budget_bytes":1000,"outcome":"over_budget","smallest_bytes":8396800,
// BUDGET-NEXT: status 2

// RUN: %{compile} graph.mlir --budget=plenty | FileCheck %s -DKIND=usage
// RUN: %{compile} missing.mlir | FileCheck %s -DKIND=usage
// RUN: sed 's/tide.end_forward.*//' graph.mlir | %{compile} | FileCheck %s -DKIND=invalid
// RUN: sed 's/version 2/& attributes {rates = {typo = 1.0}}/' graph.mlir | %{compile} \
// RUN:   | FileCheck %s -DKIND=invalid
// RUN: sed 's/1024/1000000000000/g' graph.mlir | %{compile} | FileCheck %s -DKIND=limit
// CHECK: {"outcome":"[[KIND]]"
// CHECK-NEXT: status 1

//--- graph.mlir
!c = complex<f32>
tide.graph version 2 {
  %x = tide.input 0 <[1024, 1]> : tensor<1024x1x!c>
  %w = tide.input 1 <[1, 1024]> : tensor<1x1024x!c>
  %h = tide.call pure "aten::mm"(%x, %w) layouts [#tide.layout<[1024, 1024]>]
      {out = "out", rule = #tide.rule<other factors [<parallel [0, -1, 0]>]>}
      : (tensor<1024x1x!c>, tensor<1x1024x!c>) -> tensor<1024x1024x!c>
  %y = tide.call pure "aten::mm"(%w, %h) layouts [#tide.layout<[1, 1024]>]
      {out = "out", rule = #tide.rule<other factors [<reduced [1, 0, -1]>]>}
      : (tensor<1x1024x!c>, tensor<1024x1024x!c>) -> tensor<1x1024x!c>
  tide.end_forward %y : tensor<1x1024x!c>
}
