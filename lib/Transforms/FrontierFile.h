//===- FrontierFile.h - Keep a search's result for other budgets ----------===//
//
// The search takes most of a compile, and does not know the budget. Its result
// is small: schedules, and which variant each is for. The variants themselves
// are not kept, since the one that a budget picks is soon made again.
//
// The file is a cache and no format. Any other content counts as none, and each
// schedule is checked against its variant before it is used.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_FRONTIERFILE_H
#define LOWTIDE_TRANSFORMS_FRONTIERFILE_H

#include "Variants.h"
#include "lowtide/Planning/Schedule.h"

#include "llvm/Support/Error.h"

namespace lowtide::tide {

/// All that a budget chooses among.
struct SearchResult {
  /// The `problem` of a schedule is its place in `variants`.
  planning::Frontier frontier;
  std::vector<int64_t> savedBytes; ///< What each schedule holds between forward and backward.
  std::vector<VariantKey> variants;
  std::optional<double> eagerSeconds;
};

/// A hash that tells the search of `graph` by `recipe` from others, in any process.
uint64_t identifySearch(GraphOp graph, const VariantRecipe &recipe);

llvm::Error saveFrontier(const SearchResult &result, llvm::StringRef path, uint64_t identity);

/// Gives nothing unless the file was saved with the same `identity`.
std::optional<SearchResult> loadFrontier(llvm::StringRef path, uint64_t identity);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_FRONTIERFILE_H
