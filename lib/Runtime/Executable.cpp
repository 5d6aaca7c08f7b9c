//===- Executable.cpp - Load a program ------------------------------------===//

#include "lowtide/Runtime/Executor.h"

using namespace lowtide::runtime;

Executable::Executable(Program loaded, const std::string &emulator) : program(std::move(loaded)) {
  if (program.target == "cuda")
    code = loadCudaCode(program, "libcuda.so.1");
  else if (program.target == "emulated-cuda" && !emulator.empty())
    code = loadCudaCode(program, emulator);
  else
    code = loadHostCode(program);
}

Executable::Executable(std::shared_ptr<const Executable> outer, uint32_t loop)
    : outer(std::move(outer)), loop(loop) {}
