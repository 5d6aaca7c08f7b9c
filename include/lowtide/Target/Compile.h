//===- Compile.h - From a planned graph to a program ----------------------===//

#ifndef LOWTIDE_TARGET_COMPILE_H
#define LOWTIDE_TARGET_COMPILE_H

#include "lowtide/Conversion/Passes.h"
#include "lowtide/Runtime/Program.h"

namespace lowtide::tide {

/// Every dialect and translation that compiling needs.
void registerCompilerDialects(mlir::DialectRegistry &registry);

/// Generates the code of each kernel: machine code for this processor, or PTX.
mlir::FailureOr<std::vector<runtime::Kernel>> generateCode(LoweredGraph &lowered, Target target);

/// The program's name for `target`.
std::string describeTarget(Target target);

/// Compiles a graph that has passed `tide-verify-plan`.
mlir::FailureOr<runtime::Program> compileProgram(GraphOp graph, Target target);

} // namespace lowtide::tide

#endif // LOWTIDE_TARGET_COMPILE_H
