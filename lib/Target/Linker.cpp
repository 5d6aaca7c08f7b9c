//===- Linker.cpp - Make an object file runnable without a loader ---------===//

#include "Linker.h"

#include "llvm/ExecutionEngine/RuntimeDyld.h"
#include "llvm/Object/ObjectFile.h"

using namespace llvm;
using namespace lowtide;

namespace {

constexpr uintptr_t kPage = 4096;

/// Places every section in one buffer, and resolves nothing outside it.
class Image : public RuntimeDyld::MemoryManager, public LegacyJITSymbolResolver {
public:
  explicit Image(size_t capacity)
      : storage(capacity + kPage), base(reinterpret_cast<uint8_t *>(storage.data()) +
                                        offsetToAlignedAddr(storage.data(), Align(kPage))),
        capacity(capacity) {}

  uint8_t *allocateCodeSection(uintptr_t size, unsigned alignment, unsigned, StringRef) override {
    size_t offset = alignTo(used, std::max(alignment, 1U));
    if (offset + size > capacity)
      return nullptr;
    used = offset + size;
    return base + offset;
  }
  uint8_t *allocateDataSection(uintptr_t size, unsigned alignment, unsigned id, StringRef name,
                               bool) override {
    return allocateCodeSection(size, alignment, id, name);
  }
  void registerEHFrames(uint8_t *, uint64_t, size_t) override {}
  void deregisterEHFrames() override {}
  bool finalizeMemory(std::string *) override { return false; }
  JITSymbol findSymbol(const std::string &) override { return nullptr; }
  JITSymbol findSymbolInLogicalDylib(const std::string &) override { return nullptr; }

  StringRef getBytes() const { return {reinterpret_cast<const char *>(base), used}; }

private:
  std::vector<char> storage;
  uint8_t *base;
  size_t capacity, used = 0;
};

} // namespace

Error tide::linkImage(StringRef object, runtime::Kernel &kernel) {
  auto file = object::ObjectFile::createObjectFile(MemoryBufferRef(object, kernel.name));
  if (!file)
    return file.takeError();
  for (const object::SymbolRef &symbol : (*file)->symbols())
    if (cantFail(symbol.getFlags()) & object::SymbolRef::SF_Undefined)
      return createStringError("it would call " + cantFail(symbol.getName()) +
                               ", and kernels link against nothing");
  Image image(4 * object.size() + kPage);
  RuntimeDyld linker(image, image);
  linker.loadObject(**file);
  linker.resolveRelocations();
  if (linker.hasError())
    return createStringError(linker.getErrorString());
  kernel.code = image.getBytes();
  kernel.entry =
      static_cast<char *>(linker.getSymbolLocalAddress(kernel.name)) - image.getBytes().data();
  return Error::success();
}
