//===- Ptxas.cpp - Assemble PTX ahead of time -----------------------------===//

#include "Nvidia.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"

using namespace llvm;
using namespace lowtide;

Error tide::assemble(runtime::Kernel &kernel, ArrayRef<unsigned> architectures, StringRef ptxas) {
  if (architectures.empty())
    return Error::success();
  SmallString<64> folder;
  if (std::error_code error = sys::fs::createUniqueDirectory("lowtide", folder))
    return createStringError("cannot make a temporary folder: " + error.message());
  scope_exit removeFolder([&] { std::ignore = sys::fs::remove_directories(folder); });
  std::string source = (folder + "/kernel.ptx").str(), cubin = (folder + "/cubin").str(),
              log = (folder + "/log").str();
  if (std::error_code error = sys::writeFileWithEncoding(source, kernel.code))
    return createFileError(source, error);
  for (unsigned architecture : architectures) {
    std::string flag = "-arch=sm_" + std::to_string(architecture);
    bool hasFailed = sys::ExecuteAndWait(ptxas, {ptxas, flag, source, "-o", cubin}, std::nullopt,
                                         {std::nullopt, log, log}) != 0;
    ErrorOr<std::unique_ptr<MemoryBuffer>> output = MemoryBuffer::getFile(hasFailed ? log : cubin);
    if (hasFailed || !output)
      return createStringError("ptxas " + flag + " failed: " +
                               (output ? (*output)->getBuffer().trim() : "it wrote nothing"));
    kernel.cubins.push_back({architecture, (*output)->getBuffer().str()});
  }
  return Error::success();
}
