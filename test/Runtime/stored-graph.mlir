// Every release must plan and compile the graph files of every earlier format.
// RUN: lowtide-compile %S/Inputs/version-1.mlir -o %t.program
// RUN: lowtide-opt %S/Inputs/version-1.mlir --tide-plan | FileCheck %s
// RUN: lowtide-compile %S/Inputs/version-2.mlir -o %t.program
// RUN: lowtide-opt %S/Inputs/version-2.mlir --tide-plan | FileCheck %s

// CHECK: peak_bytes = 768
// CHECK: tide.random 0
// CHECK: tide.gradient 1
