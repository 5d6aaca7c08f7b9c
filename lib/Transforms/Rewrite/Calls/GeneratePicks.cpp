//===- GeneratePicks.cpp - Pick one element of each row in a kernel -------===//
//
// An indexed call may read any element for any result, so it cannot run in tiles.
// But in x[arange(n), columns] each result needs only its own row. A kernel picks
// it by comparing the row's positions with the index. That fuses with the softmax
// beside it, so the row need never be stored. The backward adds in the same way.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "../Streaming/Cut.h"
#include "Indices.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_GENERATEPICKSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Whether the vector `indices` is 0, 1, 2 and so on.
bool counts(Value indices) {
  Operation *maker = getStorage(indices).getDefiningOp();
  const Layout &layout = getLayout(indices);
  if (!Nest::describes(maker) || maker->getNumResults() != 1 ||
      layout != Layout::contiguous(layout.sizes))
    return false;
  Nest nest = Nest::read(maker);
  const Nest::Node &stored = nest.nodes[nest.stores[0].node];
  return stored.kind == Nest::Node::Kind::Index && stored.at == nest.stores[0].at;
}

/// Whether `call` reads or adds to one element of each row of a matrix.
bool picksFromRows(CallOp call) {
  IndexedAttr indexed = call.describe().getIndexed();
  if (!indexed || indexed.getBy().size() != 2 || indexed.getRole() == IndexedRole::Take ||
      getLayout(call.getInputs()[0]).sizes.size() != 2 || !isReplaceable(call))
    return false;
  Value matrix = call.getInputs()[0], result = call.getResult(0);
  Value rows = call.getInputs()[indexed.getBy()[0]], columns = call.getInputs()[indexed.getBy()[1]];
  bool adds = indexed.getRole() == IndexedRole::Add;
  Value values = adds ? call.getInputs().back() : result;
  const Layout &layout = getLayout(matrix);
  Type type = getElementTypeOrSelf(matrix);
  auto hasOneForEachRow = [&](Value vector) {
    return getLayout(vector).sizes == Sizes{layout.sizes[0]};
  };
  // The rows of a broadcast table may be far more than were ever stored.
  bool isStored = !layout.isEmpty() && (adds || !llvm::is_contained(layout.strides, Size(0)));
  return isStored && type.isFloat() && holdsScalars(matrix) &&
         llvm::none_of(call.getInputs(), isReinterpreted) &&
         llvm::all_equal({type, getElementTypeOrSelf(values), getElementTypeOrSelf(result)}) &&
         llvm::all_of(ValueRange{rows, columns, values}, hasOneForEachRow) &&
         (!adds || getLayout(result).sizes == layout.sizes) && getLayout(result).getDenseOrder() &&
         counts(rows);
}

void generate(CallOp call) {
  OpBuilder builder(call);
  Location loc = call.getLoc();
  IndexedAttr indexed = call.describe().getIndexed();
  Value matrix = call.getInputs()[0], values = call.getInputs().back(), result = call.getResult(0);
  const Layout &layout = getLayout(matrix), &made = getLayout(result);
  Value columns = call.getInputs()[indexed.getBy()[1]];
  const Layout &given = getLayout(columns);
  buildIndexCheck(builder, loc, columns, layout.sizes[1], /*wraps=*/true);

  Type type = getElementTypeOrSelf(matrix), wide = type.isF64() ? type : builder.getF32Type();
  Nest nest{.extents = layout.sizes};
  NestBuilder b(builder.getContext(), nest);
  auto widen = [&](int node) { return type == wide ? node : b.apply<arith::ExtFOp>(wide, node); };
  int element = widen(b.load(0, type, {layout.strides, layout.offset}));
  int column = b.load(1, builder.getI64Type(), {{given.strides[0], 0}, given.offset});
  int place = buildPlace(b, nest, column, layout.sizes[1], /*wraps=*/true).index;
  int isChosen = b.compare(arith::CmpIPredicate::eq, b.index({{0, 1}, 0}), place);
  SmallVector<Value> inputs = {getStorage(matrix), getStorage(columns), getStorage(values)};
  if (indexed.getRole() == IndexedRole::Add) {
    const Layout &added = getLayout(values);
    int value = widen(b.load(2, type, {{added.strides[0], 0}, added.offset}));
    int sum = b.apply<arith::AddFOp>(wide, {element, value});
    sum = b.apply<arith::SelectOp>(wide, {isChosen, sum, element});
    b.store(0, type == wide ? sum : b.apply<arith::TruncFOp>(type, sum), {made.strides, 0});
    return replaceStorage(builder, result, b.createKernel(builder, loc, inputs, made));
  }
  int zero = b.constant(builder.getZeroAttr(wide));
  nest.reduced = 2;
  int term = b.apply<arith::SelectOp>(wide, {isChosen, element, zero});
  b.store(0, b.reduce(Combiner::Add, term), {{1, 0}, 0});
  // A reduction can be cut only if its kernel does nothing more, so the cast is another.
  Value picked = b.createKernel(builder, loc, inputs, made);
  replaceStorage(builder, result,
                 type == wide ? picked : buildCopy(builder, loc, picked, made, made, type));
}

struct GeneratePicksPass : tide::impl::GeneratePicksPassBase<GeneratePicksPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    SmallVector<CallOp> picks = llvm::filter_to_vector(graph.getOps<CallOp>(), picksFromRows);
    llvm::for_each(picks, generate);
    if (!picks.empty())
      eraseDeadOps(graph);
  }
};

} // namespace
