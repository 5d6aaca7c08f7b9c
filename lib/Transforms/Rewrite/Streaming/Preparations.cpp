//===- Preparations.cpp - The passes that clear the way for tiling --------===//

#include "Advance.h"
#include "Inflated.h"
#include "Large.h"
#include "Rows.h"
#include "Ties.h"
#include "lowtide/Transforms/Passes.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_MERGEPRODUCTSPASS
#define GEN_PASS_DEF_JOINROWSPASS
#define GEN_PASS_DEF_COPYSLICESPASS
#define GEN_PASS_DEF_COPYTRANSIENTSPASS
#define GEN_PASS_DEF_COPYINFLATEDPASS
#define GEN_PASS_DEF_ADVANCEBACKWARDPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A pass that rewrites what has more elements than its limit, and nothing at a limit of zero.
template <typename Base>
struct LimitedPass : Base {
  using Base::Base;

  virtual void rewrite(GraphOp graph) = 0;

  void runOnOperation() final {
    GraphOp graph = this->getOperation();
    if (failed(requireLimit(graph, this->getArgument(), this->limit)))
      return this->signalPassFailure();
    if (this->limit == 0)
      return;
    eraseDeadOps(graph);
    rewrite(graph);
    eraseDeadOps(graph);
  }
};

struct MergeProductsPass : LimitedPass<tide::impl::MergeProductsPassBase<MergeProductsPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { mergeEqualProducts(graph, limit); }
};

struct JoinRowsPass : LimitedPass<tide::impl::JoinRowsPassBase<JoinRowsPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { widenRows(graph, joinRows(graph, limit), limit); }
};

struct CopySlicesPass : LimitedPass<tide::impl::CopySlicesPassBase<CopySlicesPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { copyThinSlices(graph, limit); }
};

struct CopyTransientsPass : LimitedPass<tide::impl::CopyTransientsPassBase<CopyTransientsPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { keepTransientSources(graph, {limit, held}); }
};

struct CopyInflatedPass : LimitedPass<tide::impl::CopyInflatedPassBase<CopyInflatedPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { copyInflatedToReaders(graph, limit); }
};

struct AdvanceBackwardPass : LimitedPass<tide::impl::AdvanceBackwardPassBase<AdvanceBackwardPass>> {
  using LimitedPass::LimitedPass;
  void rewrite(GraphOp graph) override { advanceBackward(graph, {limit, held}); }
};

} // namespace
