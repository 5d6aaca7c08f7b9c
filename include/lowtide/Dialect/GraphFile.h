//===- GraphFile.h - What comes before a graph file is parsed -------------===//

#ifndef LOWTIDE_DIALECT_GRAPHFILE_H
#define LOWTIDE_DIALECT_GRAPHFILE_H

#include "mlir/IR/MLIRContext.h"
#include "llvm/Support/MemoryBuffer.h"

#include <optional>

namespace lowtide::tide {

constexpr size_t kMaxOperators = 500'000;

/// Whether ops of this name count toward `kMaxOperators`. Views and scalars do not.
bool isOperator(llvm::StringRef name);
std::string describeTooManyOperators();

/// Reads a file, or standard input for "-", as UTF-8 without a byte-order mark.
/// Returns null and sets `error` if it cannot.
std::unique_ptr<llvm::MemoryBuffer> openGraphFile(llvm::StringRef path, std::string &error);

/// Returns a diagnostic with its location if `file` is beyond a limit of the format. MLIR's parser
/// has no limits of its own, and would run out of stack, memory or time.
std::optional<std::string> findExcess(llvm::MemoryBufferRef file);

/// Keeps all but the first few errors from the handlers that `context` has so far. Printing one
/// for every op of a large graph would take minutes.
void limitErrors(mlir::MLIRContext &context);

} // namespace lowtide::tide

#endif // LOWTIDE_DIALECT_GRAPHFILE_H
