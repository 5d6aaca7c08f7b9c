//===- Libdevice.cpp - Link NVIDIA's math library into a kernel -----------===//

#include "Nvidia.h"

#include "llvm/IR/Intrinsics.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/Linker/Linker.h"
#include "llvm/Support/SourceMgr.h"

using namespace llvm;
using namespace lowtide;

/// NVVM's conversion calls libdevice even for what is one instruction, and
/// libdevice's own square root is approximate. Returns the calls that are left.
static SmallVector<std::string> restoreInstructions(Module &module) {
  SmallVector<std::string> left;
  for (Function &function : make_early_inc_range(module)) {
    StringRef name = function.getName();
    if (!name.consume_front("__nv_"))
      continue;
    name.consume_back("f");
    if (!is_contained({"fma", "floor", "ceil", "trunc", "sqrt", "fabs", "copysign"}, name)) {
      left.push_back(function.getName().str());
      continue;
    }
    function.replaceAllUsesWith(Intrinsic::getOrInsertDeclaration(
        &module, Intrinsic::lookupIntrinsicID(("llvm." + name).str()), function.getReturnType()));
    function.eraseFromParent();
  }
  return left;
}

Error tide::linkLibdevice(Module &module, StringRef path) {
  SmallVector<std::string> calls = restoreInstructions(module);
  if (calls.empty())
    return Error::success();
  if (path.empty())
    return createStringError("it would call " + calls.front() + ", and no --libdevice was given");
  SMDiagnostic problem;
  std::unique_ptr<Module> library = getLazyIRFileModule(path, problem, module.getContext());
  if (!library)
    return createStringError("cannot read " + path + ": " + problem.getMessage());
  library->setTargetTriple(module.getTargetTriple());
  library->setDataLayout(module.getDataLayout());
  if (Linker::linkModules(module, std::move(library), Linker::LinkOnlyNeeded))
    return createStringError("cannot link " + path);
  for (const std::string &name : calls)
    if (module.getFunction(name)->isDeclaration())
      return createStringError(path + " does not define " + name);
  for (Function &function : module)
    if (!function.isDeclaration() && function.getCallingConv() != CallingConv::PTX_Kernel)
      function.setLinkage(GlobalValue::InternalLinkage);
  return Error::success();
}
