//===- Modules.cpp - Turn loaded modules into kernels that the host can run ===//
//
// The work is left to child processes, since the process under test must not
// load LLVM.
//
//===----------------------------------------------------------------------===//

#include "Modules.h"

#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

using namespace lowtide::emulator;
namespace fs = std::filesystem;

static bool run(std::vector<std::string> command) {
  std::vector<char *> words(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index)
    words[index] = command[index].data();
  pid_t child = 0;
  int status = 1;
  return posix_spawnp(&child, words[0], nullptr, nullptr, words.data(), environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

bool lowtide::emulator::compileModules(std::span<Module *const> modules) {
  Dl_info self{};
  std::string folder = fs::temp_directory_path() / "lowtide-XXXXXX";
  if (dladdr(reinterpret_cast<void *>(&run), &self) == 0 || !mkdtemp(folder.data()))
    return false;
  fs::path emulator = self.dli_fname;
  std::string library = folder + "/kernels.so";
  std::vector<std::string> compile = {emulator.parent_path() / "lowtide-emulate"};
  std::vector<std::string> link = {"cc", "-shared", "-o", library};
  for (size_t index = 0; index < modules.size(); ++index) {
    compile.push_back(folder + "/" + std::to_string(index) + ".ll");
    link.push_back(compile.back() + ".o");
    std::ofstream(compile.back()) << modules[index]->source;
  }
  link.insert(link.end(), {emulator, "-lm"});
  void *handle = run(compile) && run(link) ? dlopen(library.c_str(), RTLD_NOW) : nullptr;
  if (const char *problem = handle ? nullptr : dlerror())
    std::cerr << problem << "\n";
  fs::remove_all(folder);
  for (size_t index = 0; handle && index < modules.size(); ++index)
    modules[index]->kernel =
        static_cast<const Kernel *>(dlsym(handle, ("kernel" + std::to_string(index)).c_str()));
  return handle != nullptr;
}
