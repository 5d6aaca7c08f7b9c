//===- FrontierFile.cpp - Keep a search's result for other budgets --------===//
//
// The file is a checksum, and then the numbers that `fields` lists, as they lie
// in memory.
//
//===----------------------------------------------------------------------===//

#include "FrontierFile.h"

#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Appends whatever it is given.
struct Writer {
  template <typename T>
  void operator()(const T &value) {
    static_assert(std::is_trivially_copyable_v<T>);
    bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
  }
  template <typename T>
  void list(const std::vector<T> &items, const auto &each) {
    (*this)(items.size());
    llvm::for_each(items, each);
  }

  std::string bytes;
};

/// Fills whatever it is given. Once the bytes have run out, that stays as it was.
struct Reader {
  template <typename T>
  void operator()(T &value) {
    if (rest.size() >= sizeof value)
      std::memcpy(&value, rest.bytes_begin(), sizeof value);
    rest = rest.substr(sizeof value);
  }
  template <typename T>
  void list(std::vector<T> &items, const auto &each) {
    size_t count = 0;
    (*this)(count);
    for (; count > 0 && !rest.empty(); --count)
      each(items.emplace_back());
  }

  StringRef rest;
};

void fields(auto &io, auto &result, auto &eagerSeconds) {
  auto plain = [&](auto &value) { io(value); };
  io(eagerSeconds);
  io.list(result.variants, plain);
  io.list(result.savedBytes, plain);
  io.list(result.frontier, [&](auto &point) {
    io(point.peakBytes);
    io(point.seconds);
    io(point.problem);
    io(point.overlapBytes);
    io(point.hiddenSeconds);
    io.list(point.sequence, plain);
  });
}

} // namespace

uint64_t tide::identifySearch(GraphOp graph, const VariantRecipe &recipe) {
  std::string text;
  llvm::raw_string_ostream os(text);
  os << recipe.limits.large << ' ' << recipe.limits.held;
  for (ArrayRef<OpPassManager> phase : {recipe.forms, recipe.preparation, recipe.alternatives})
    for (const OpPassManager &pipeline : phase)
      pipeline.printAsTextualPipeline(os);
  graph.print(os, OpPrintingFlags().assumeVerified().useLocalScope());
  return llvm::xxh3_64bits(text);
}

llvm::Error tide::saveFrontier(const SearchResult &result, StringRef path, uint64_t identity) {
  Writer body, header;
  const double eagerSeconds = result.eagerSeconds.value_or(-1);
  fields(body, result, eagerSeconds);
  header(identity ^ llvm::xxh3_64bits(body.bytes));
  // It is written in place, since the path may name a descriptor.
  std::error_code error;
  llvm::raw_fd_ostream file(path, error);
  if (!error) {
    file << header.bytes << body.bytes;
    file.close();
    error = file.error();
    file.clear_error();
  }
  return error ? llvm::createFileError(path, error) : llvm::Error::success();
}

std::optional<SearchResult> tide::loadFrontier(StringRef path, uint64_t identity) {
  llvm::ErrorOr<std::unique_ptr<llvm::MemoryBuffer>> file =
      llvm::MemoryBuffer::getFileAsStream(path);
  if (!file)
    return std::nullopt;
  Reader reader{(*file)->getBuffer()};
  uint64_t checksum = 0;
  reader(checksum);
  if (checksum != (identity ^ llvm::xxh3_64bits(reader.rest)))
    return std::nullopt;
  SearchResult result;
  double eagerSeconds = -1;
  fields(reader, result, eagerSeconds);
  if (eagerSeconds >= 0)
    result.eagerSeconds = eagerSeconds;
  auto hasVariant = [&](const planning::Schedule &point) {
    return point.problem >= 0 && point.problem < std::ssize(result.variants);
  };
  if (result.frontier.empty() || result.frontier.size() != result.savedBytes.size() ||
      !llvm::all_of(result.frontier, hasVariant))
    return std::nullopt;
  return result;
}
