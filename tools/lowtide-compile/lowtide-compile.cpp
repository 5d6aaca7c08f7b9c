//===- lowtide-compile.cpp - From a graph file to a program file ----------===//

#include "lowtide/Analysis/Cost.h"
#include "lowtide/Target/Compile.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
namespace cl = llvm::cl;

namespace {

struct Options {
  cl::OptionCategory category{"lowtide-compile options"};
  cl::opt<std::string> input{cl::Positional, cl::desc("<graph file>"), cl::init("-"),
                             cl::cat(category)};
  cl::opt<std::string> output{"o", cl::desc("The program file to write"), cl::Required,
                              cl::cat(category)};
  cl::opt<std::string> budget{"budget", cl::desc("auto, lean, min, or a size such as 12GiB"),
                              cl::init("auto"), cl::cat(category)};
  cl::opt<Target> target{"target",
                         cl::desc("What runs the kernels; by default, the graph's device"),
                         cl::values(clEnumValN(Target::Host, "host", "this processor"),
                                    clEnumValN(Target::Cuda, "cuda", "an NVIDIA GPU")),
                         cl::cat(category)};
  cl::opt<std::string> kernels{"save-kernels", cl::value_desc("folder"),
                               cl::desc("Also write each kernel's PTX or machine code here"),
                               cl::cat(category)};
};

LogicalResult fail(const Twine &message) {
  llvm::WithColor::error(llvm::errs(), "lowtide-compile") << message << "\n";
  return failure();
}

/// Leaves an existing file as it was unless the whole write succeeds.
LogicalResult save(const std::string &path, StringRef bytes) {
  if (llvm::Error error = llvm::writeToOutput(path, [&](raw_ostream &stream) {
        stream << bytes;
        return llvm::Error::success();
      }))
    return fail("cannot write " + llvm::toString(std::move(error)));
  return success();
}

LogicalResult saveKernels(const runtime::Program &program, const std::string &folder) {
  if (std::error_code error = llvm::sys::fs::create_directories(folder))
    return fail("cannot create " + folder + ": " + error.message());
  const char *suffix = program.target == describeTarget(Target::Cuda) ? ".ptx" : ".bin";
  return success(llvm::all_of(program.kernels, [&](const runtime::Kernel &kernel) {
    return succeeded(save(folder + "/" + kernel.name + suffix, kernel.code));
  }));
}

LogicalResult compile(ModuleOp module, const Options &options) {
  if (!llvm::hasSingleElement(*module.getBody()) || !isa<GraphOp>(module.getBody()->front()))
    return emitError(module.getLoc(), "a graph file must hold exactly one tide.graph");
  auto graph = cast<GraphOp>(module.getBody()->front());
  const planning::Device *device = getDevice(graph);
  if (!device)
    return failure();

  // A graph that lowtide-opt has planned already is only verified.
  PassManager passes(module.getContext());
  if (graph.getOps<ReleaseOp>().empty())
    buildPlanPipeline(passes, options.budget);
  else if (options.budget.getNumOccurrences() > 0)
    return emitError(graph.getLoc(), "this graph is planned already, so --budget cannot apply");
  else
    passes.addNestedPass<GraphOp>(createVerifyPlanPass());
  if (failed(passes.run(module)))
    return failure();

  Target native = device->isGpu ? Target::Cuda : Target::Host;
  FailureOr<runtime::Program> program =
      compileProgram(graph, options.target.getNumOccurrences() > 0 ? options.target : native);
  if (failed(program) ||
      (!options.kernels.empty() && failed(saveKernels(*program, options.kernels))))
    return failure();
  return save(options.output, runtime::writeProgram(*program));
}

LogicalResult run(const Options &options) {
  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(options.input, &error);
  if (!file)
    return fail(error);
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(file), SMLoc());
  DialectRegistry registry;
  registerCompilerDialects(registry);
  MLIRContext context(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  SourceMgrDiagnosticHandler diagnostics(sources, &context);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  return module ? compile(*module, options) : failure();
}

} // namespace

int main(int argc, char **argv) {
  llvm::InitLLVM llvm(argc, argv);
  Options options;
  cl::HideUnrelatedOptions(options.category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles a training graph to a program file\n");
  return failed(run(options)) ? 1 : 0;
}
