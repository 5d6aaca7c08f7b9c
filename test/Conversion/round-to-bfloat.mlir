// RUN: lowtide-opt %s --tide-expand-math | FileCheck %s

// A CPU's NaN from bf16 operands has nothing in its low half that could carry into its sign.
// CHECK-LABEL: func.func @halves
// CHECK-NOT: arith.cmpf uno
// CHECK: return
func.func @halves(%x: bf16) -> bf16 {
  %wide = arith.extf %x : bf16 to f32
  %square = arith.mulf %wide, %wide : f32
  %y = arith.truncf %square : f32 to bf16
  return %y : bf16
}

// CHECK-LABEL: func.func @mixed
// CHECK: arith.cmpf uno
func.func @mixed(%x: bf16, %scale: f32) -> bf16 {
  %wide = arith.extf %x : bf16 to f32
  %product = arith.mulf %wide, %scale : f32
  %y = arith.truncf %product : f32 to bf16
  return %y : bf16
}

// A GPU's NaN has all its bits set.
// CHECK-LABEL: gpu.module
// CHECK: arith.cmpf uno
gpu.module @kernels {
  func.func @halves(%x: bf16) -> bf16 {
    %wide = arith.extf %x : bf16 to f32
    %square = arith.mulf %wide, %wide : f32
    %y = arith.truncf %square : f32 to bf16
    return %y : bf16
  }
}
