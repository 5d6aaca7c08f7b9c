//===- Text.h - Text as people save it ------------------------------------===//

#ifndef LOWTIDE_SUPPORT_TEXT_H
#define LOWTIDE_SUPPORT_TEXT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/ConvertUTF.h"

#include <optional>

namespace lowtide {

/// `bytes` as UTF-8 without a byte-order mark, or nothing if they start as UTF-16 and are not that.
inline std::optional<std::string> decodeText(llvm::StringRef bytes) {
  llvm::ArrayRef<char> units(bytes.data(), bytes.size());
  if (!llvm::hasUTF16ByteOrderMark(units)) {
    bytes.consume_front("\xEF\xBB\xBF");
    return bytes.str();
  }
  std::string text;
  if (units.size() % 2 != 0 || !llvm::convertUTF16ToUTF8String(units, text))
    return std::nullopt;
  return text;
}

} // namespace lowtide

#endif // LOWTIDE_SUPPORT_TEXT_H
