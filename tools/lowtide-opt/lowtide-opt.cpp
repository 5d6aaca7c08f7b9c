//===- lowtide-opt.cpp - Run passes over graph files ----------------------===//

#include "lowtide/Conversion/Passes.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/CommandLine.h"

int main(int argc, char **argv) {
  using namespace lowtide::tide;
  mlir::DialectRegistry registry;
  registry.insert<TideDialect>();
  registerLoweringDialects(registry);
  registerTransformsPasses();
  registerConversionPasses();
  registerPlanPipeline();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  llvm::cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "lowtide-opt " LOWTIDE_VERSION "\n"; });
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Plans the memory of training graphs\n", registry));
}
