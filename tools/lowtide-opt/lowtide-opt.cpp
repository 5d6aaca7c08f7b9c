//===- lowtide-opt.cpp - Run passes over graph files ----------------------===//

#include "lowtide/Conversion/Passes.h"
#include "lowtide/Dialect/GraphFile.h"
#include "lowtide/Transforms/Cleanups.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;
using namespace lowtide::tide;

static LogicalResult fail(const Twine &message) {
  llvm::errs() << message << "\n";
  return failure();
}

static bool isFlagGiven(StringRef name) {
  llvm::cl::Option *flag = llvm::cl::getRegisteredOptions().lookup(name);
  return flag && flag->getNumOccurrences() > 0;
}

/// MLIR's driver makes the context, so this runs when the parser first meets the dialect.
static void shortenDiagnostics(MLIRContext *context, TideDialect *) {
  limitErrors(*context);
  // The op of a diagnostic may be the whole graph.
  if (!isFlagGiven("mlir-print-op-on-diagnostic"))
    context->printOpOnDiagnostic(false);
}

/// The pipeline as text, without its options.
static std::string listNames(const OpPassManager &passes) {
  std::string text, names;
  llvm::raw_string_ostream os(text);
  passes.printAsTextualPipeline(os);
  int optionDepth = 0;
  for (char letter : text) {
    optionDepth += letter == '{';
    if (optionDepth == 0)
      names += letter;
    optionDepth -= letter == '}';
  }
  return names;
}

/// Whether `passes` are those of `--tide-plan`, with any options, and no others.
static bool isPlanPipeline(const OpPassManager &passes) {
  OpPassManager planning(passes.getOpAnchorName());
  buildPlanPipeline(planning, "auto");
  return listNames(passes) == listNames(planning);
}

/// Verifying every variant after every pass nearly doubles the time of `--tide-plan`, whose search
/// runs the verifier where a phase ends anyway. So that happens only if `--verify-each` is given.
static void verifyPlansByPhase(MlirOptMainConfig &config) {
  config.setPassPipelineSetupFn([given = config](PassManager &passes) {
    if (failed(given.setupPassPipeline(passes)))
      return failure();
    if (isPlanPipeline(passes) && !isFlagGiven("verify-each"))
      passes.enableVerifier(false);
    return success();
  });
}

static LogicalResult run(int argc, char **argv, DialectRegistry &registry) {
  auto [input, output] =
      registerAndParseCLIOptions(argc, argv, "Plans the memory of training graphs\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return MlirOptMain(argc, argv, input, output, registry);

  llvm::InitLLVM llvm(argc, argv);
  verifyPlansByPhase(config);
  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> file = openGraphFile(input, error);
  if (!file)
    return fail(error);
  if (std::optional<std::string> excess = findExcess(*file))
    return fail(*excess);
  std::unique_ptr<llvm::ToolOutputFile> result = openOutputFile(output, &error);
  if (!result)
    return fail(error);
  if (failed(MlirOptMain(result->os(), std::move(file), registry, config)))
    return failure();
  result->keep();
  return success();
}

int main(int argc, char **argv) {
  DialectRegistry registry;
  registry.insert<TideDialect>();
  registry.addExtension(shortenDiagnostics);
  registerLoweringDialects(registry);
  registerTransformsPasses();
  registerConversionPasses();
  registerPlanPipeline();
  registerConvertToLLVMPipeline();
  registerCleanupPasses();
  llvm::cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "lowtide-opt " LOWTIDE_VERSION "\n"; });
  return asMainReturnCode(run(argc, argv, registry));
}
