//===- CsvFuzzer.cpp - Whatever is read as a table can be packed ----------===//

#include "../../tools/lowtide-pack/BufferTable.h"

using namespace lowtide;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  llvm::Expected<BufferTable> table = BufferTable::parse({data, size});
  if (!table) {
    llvm::consumeError(table.takeError());
    return 0;
  }
  planning::Packing packing = planning::pack(table->problem, {.work = 1000});
  if (planning::checkPacking(table->problem, packing.offsets, packing.bytes))
    std::abort();
  table->write(llvm::nulls(), packing.offsets);
  return 0;
}
