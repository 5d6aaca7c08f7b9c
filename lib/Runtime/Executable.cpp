//===- Executable.cpp - Load a program's kernels --------------------------===//

#include "lowtide/Runtime/Executor.h"

#include <cerrno>
#include <cstring>
#include <sys/mman.h>
#include <sys/utsname.h>

using namespace lowtide::runtime;

/// The compiler lays out each kernel for an address with this alignment.
static constexpr size_t kCodeAlignment = 4096;

static size_t paddedSize(const Kernel &kernel) {
  return (kernel.code.size() + kCodeAlignment - 1) / kCodeAlignment * kCodeAlignment;
}

static void checkTarget(const std::string &target) {
  utsname host{};
  uname(&host);
  if (!target.starts_with(host.machine))
    throw Error("the program was compiled for " + target + ", and this executor runs " +
                host.machine + " code");
}

Executable::Executable(Program loaded) : program(std::move(loaded)) {
  checkTarget(program.target);
  size_t bytes = kCodeAlignment;
  for (const Kernel &kernel : program.kernels)
    bytes += paddedSize(kernel);
  void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    throw Error(std::string("cannot map memory for kernels: ") + std::strerror(errno));
  code.reset(mapped, [bytes](void *address) { munmap(address, bytes); });
  char *cursor = static_cast<char *>(mapped);
  for (Kernel &kernel : program.kernels) {
    kernel.code.copy(cursor, kernel.code.size());
    kernels.push_back(reinterpret_cast<HostKernel>(cursor + kernel.entry));
    cursor += paddedSize(kernel);
    std::string().swap(kernel.code);
  }
  if (mprotect(mapped, bytes, PROT_READ | PROT_EXEC) != 0)
    throw Error(std::string("cannot make kernels executable: ") + std::strerror(errno));
  __builtin___clear_cache(static_cast<char *>(mapped), cursor);
}
