//===- GraphFile.cpp - What comes before a graph file is parsed -----------===//
//
// One pass over the tokens measures all that MLIR's parser and printer recurse
// on. An alias counts as its value wherever it is used, since a chain of them
// nests without brackets, and can double in size with every line.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Dialect/GraphFile.h"
#include "lowtide/Support/Text.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Support/FileUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace lowtide;

namespace {

constexpr size_t kMaxDepth = 100;
constexpr size_t kMaxAffineTokens = 1000;
constexpr size_t kMaxAliasTokens = 1'000'000;
constexpr int kMaxErrors = 10;

bool isInName(char letter) { return llvm::isAlnum(letter) || StringRef("._$").contains(letter); }

/// Takes the next token from `text`, which starts with neither a space nor a comment.
StringRef takeToken(StringRef &text) {
  size_t length = 1;
  if (text[0] == '"') {
    while (length < text.size() && text[length] != '"' && text[length] != '\n')
      length += text[length] == '\\' ? 2 : 1;
    ++length;
  } else if (isInName(text[0]) || StringRef("#!%@^").contains(text[0])) {
    // A name that follows a sigil may hold hyphens.
    while (length < text.size() &&
           (isInName(text[length]) || (text[length] == '-' && !isInName(text[0]))))
      ++length;
  } else if (text.starts_with("->") || text.starts_with("<=")) {
    length = 2;
  }
  StringRef token = text.take_front(length);
  text = text.substr(length);
  return token;
}

void skipSpace(StringRef &text) {
  for (text = text.drop_while(llvm::isSpace); text.starts_with("//");)
    text = text.substr(text.find_first_of("\r\n")).drop_while(llvm::isSpace);
}

/// Follows a file token by token, and notices when it passes one of the parser's limits.
class Scanner {
public:
  /// Returns the limit that `token` passes, or nothing. `rest` is the text after it.
  std::string scan(StringRef token, StringRef rest) {
    bool isAlias = token[0] == '#' || token[0] == '!';
    if (open.empty() && isAlias && rest.starts_with("=")) {
      defined = &aliases[token];
      return "";
    }
    StringRef name = token.trim('"');
    if (name == "tide.graph" || name == "module" || name == "builtin.module")
      defined = nullptr;
    operators += tide::isOperator(name) ? 1 : 0;
    if (operators > tide::kMaxOperators)
      return tide::describeTooManyOperators();
    if (!affineDepth && (token == "affine_map" || token == "affine_set"))
      std::tie(affineDepth, affineTokens) = std::pair(open.size(), 0);
    else if (trackBrackets(token); affineDepth && open.size() <= *affineDepth)
      affineDepth.reset();
    if (affineDepth && ++affineTokens > kMaxAffineTokens)
      return llvm::formatv("has an affine map of more than {0} tokens", kMaxAffineTokens);

    Extent extent = isAlias ? aliases.lookup(token) : Extent();
    extent.depth += open.size();
    if (extent.depth > kMaxDepth)
      return llvm::formatv("nests more than {0} levels deep", kMaxDepth);
    if (defined)
      *defined = {std::max(defined->depth, extent.depth), defined->tokens + extent.tokens};
    if (defined && defined->tokens > kMaxAliasTokens)
      return llvm::formatv("has an alias that stands for more than {0} tokens", kMaxAliasTokens);
    return "";
  }

private:
  struct Extent {
    size_t depth = 0, tokens = 1;
  };

  /// A closer that does not match is part of a comparison, or an error for the parser to report.
  void trackBrackets(StringRef token) {
    constexpr StringRef kOpeners = "([{<", kClosers = ")]}>";
    if (token.size() != 1)
      return;
    if (size_t kind = kOpeners.find(token[0]); kind != StringRef::npos)
      open.push_back(kClosers[kind]);
    else if (!open.empty() && open.back() == token[0])
      open.pop_back();
  }

  std::string open; // The closer of each open bracket.
  llvm::StringMap<Extent> aliases;
  Extent *defined = nullptr;         // The alias whose value is being read.
  std::optional<size_t> affineDepth; // Where the current affine map began.
  size_t affineTokens = 0, operators = 0;
};

} // namespace

std::unique_ptr<llvm::MemoryBuffer> tide::openGraphFile(StringRef path, std::string &error) {
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(path, &error);
  if (!file)
    return nullptr;
  StringRef text = file->getBuffer(), name = file->getBufferIdentifier();
  if (text.starts_with(StringRef("LOWTIDE\0", 8))) {
    error = (name + " is a program file; give the graph file it was compiled from").str();
    return nullptr;
  }
  if (std::optional<std::string> decoded = decodeText(text))
    return llvm::MemoryBuffer::getMemBufferCopy(*decoded, name);
  error = (name + " starts as UTF-16, but is not valid as such; save it as UTF-8").str();
  return nullptr;
}

bool tide::isOperator(StringRef name) {
  return llvm::is_contained({"linalg.generic", "tide.call", "tide.kernel", "tide.pad"}, name);
}

std::string tide::describeTooManyOperators() {
  return llvm::formatv("has more than {0} operators, which is the most that Lowtide plans; "
                       "compile the model in parts",
                       kMaxOperators);
}

std::optional<std::string> tide::findExcess(llvm::MemoryBufferRef file) {
  StringRef text = isBytecode(file) ? "" : file.getBuffer();
  Scanner scanner;
  for (skipSpace(text); !text.empty();) {
    StringRef token = takeToken(text);
    skipSpace(text);
    if (std::string excess = scanner.scan(token, text); !excess.empty()) {
      StringRef before = file.getBuffer().take_front(token.begin() - file.getBufferStart());
      size_t lineStart = before.rfind('\n') + 1;
      return llvm::formatv("{0}:{1}:{2}: error: the graph {3}", file.getBufferIdentifier(),
                           before.count('\n') + 1, before.size() - lineStart + 1, excess);
    }
  }
  return std::nullopt;
}

void tide::limitErrors(MLIRContext &context) {
  context.getDiagEngine().registerHandler([errors = 0](Diagnostic &diagnostic) mutable {
    if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
      return failure();
    if (++errors == kMaxErrors)
      diagnostic.attachNote() << "any further errors are left out";
    return success(errors > kMaxErrors);
  });
}
