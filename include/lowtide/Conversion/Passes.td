//===- Passes.td - The passes that lower kernels --------------------------===//

#ifndef LOWTIDE_CONVERSION_PASSES_TD
#define LOWTIDE_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

def LowerKernelsPass : Pass<"tide-lower-kernels", "::mlir::ModuleOp"> {
  let summary = "Show the code of each distinct kernel";
  let description = [{
    Replaces each graph by a module for each of its distinct kernels: loops over `vector` ops for
    the host, or a `gpu.func`. `lowtide-compile` takes the same modules on to machine code or PTX.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"host\"", "host or cuda">
  ];
}

#endif // LOWTIDE_CONVERSION_PASSES_TD
