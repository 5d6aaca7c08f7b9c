//===- Passes.td - The passes that lower kernels --------------------------===//

#ifndef LOWTIDE_CONVERSION_PASSES_TD
#define LOWTIDE_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

def LowerKernelsPass : Pass<"tide-lower-kernels", "::mlir::ModuleOp"> {
  let summary = "Show the code of each distinct kernel";
  let description = [{
    A model repeats its layers, so equal kernels share their code. This pass replaces each graph by a
    module for each of its distinct kernels: loops over `vector` ops for a CPU, or a `gpu.func`.
    `--tide-convert-to-llvm` takes those modules on to the LLVM dialect, and `lowtide-compile` to
    machine code or PTX.

    **Needs** a fused graph.

    ```mlir
    !t = tensor<64xf32>
    #l = #tide.layout<[64]>
    tide.graph version 2 {
      %x = tide.input 0 <[64]> : !t
      %y = tide.kernel(%x) space <[64]> layouts [#l] : (!t) -> !t {
        %u = tide.load 0 at <[1]> : f32
        %r = math.exp %u : f32
        tide.store %r to 0 at <[1]> : f32
      }
      tide.end_forward %y : !t
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-lower-kernels
    func.func @lowtide_0_exp(...) {
      ...
      scf.for ...
        ...
        %u = llvm.load ... -> vector<16xf32>
        %r = math.exp %u : vector<16xf32>
    ```
  }];
  let options = [
    Option<"target", "target", "std::string", "\"host\"", "host or cuda">
  ];
}

def CoverAllNumbersPass : Pass<"tide-cover-all-numbers", "::mlir::ModuleOp"> {
  let summary = "Give PyTorch's result for casts out of range and for subnormals";
  let description = [{
    LLVM leaves a cast out of range undefined, and MLIR's polynomial for `log` is wrong
    about subnormals. This pass wraps those ops in arithmetic that keeps them within the range where
    they are right.

    **Needs** a kernel's module. It runs before `tide-expand-math`.

    ```mlir
    func.func @cast(%x: f32) -> i32 {
      %whole = arith.fptosi %x : f32 to i32
      return %whole : i32
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-cover-all-numbers
    %least = arith.constant -2147483648 : i32
    %size = math.absf %x : f32
    %fits = arith.cmpf olt, %size, %limit : f32
    %whole = arith.fptosi %x : f32 to i32
    %result = arith.select %fits, %whole, %least : i32
    ```
  }];
  let options = [
    Option<"saturates", "saturate", "bool", "false",
           "Casts out of range saturate, as on a GPU, and do not give the least integer">,
    Option<"nativeTranscendentals", "native-transcendentals", "bool", "false",
           "log will not become a polynomial, so leave it">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
}

def ExpandMathPass : Pass<"tide-expand-math", "::mlir::ModuleOp"> {
  let summary = "Spell out the math that a target lacks";
  let description = [{
    Kernels are never linked at run time, so they cannot call a math library. This pass turns
    functions such as `exp` into polynomials, and conversions of bf16 into integer arithmetic.

    **Needs** a kernel's module.

    ```mlir
    func.func @widen(%x: bf16) -> f32 {
      %wide = arith.extf %x : bf16 to f32
      return %wide : f32
    }
    ```

    ```mlir
    // $ lowtide-opt --tide-expand-math
    %bits = arith.bitcast %x : bf16 to i16
    %low = arith.extui %bits : i16 to i32
    %high = arith.shli %low, %sixteen : i32
    %wide = arith.bitcast %high : i32 to f32
    ```
  }];
  let options = [
    Option<"nativeTranscendentals", "native-transcendentals", "bool", "false",
           "Leave exp, log and the like to libdevice">,
    Option<"nativeBfloat16", "native-bf16", "bool", "false",
           "Leave conversions of bf16 to the target">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect",
                           "::mlir::vector::VectorDialect"];
}

#endif // LOWTIDE_CONVERSION_PASSES_TD
