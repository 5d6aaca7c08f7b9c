#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"

int main(int argc, char **argv) {
  mlir::MLIRContext context;
  context.loadDialect<lowtide::tide::TideDialect>();
  auto module = mlir::parseSourceFile<mlir::ModuleOp>(argv[argc - 1], &context);
  mlir::PassManager passes(&context);
  lowtide::tide::buildPlanPipeline(passes, "min", /*streamLimit=*/-1);
  if (!module || failed(passes.run(*module)))
    return 1;
  for (lowtide::tide::GraphOp graph : module->getOps<lowtide::tide::GraphOp>())
    llvm::outs() << graph.getPeakBytes().value_or(0) << "\n";
}
