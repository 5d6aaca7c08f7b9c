//===- GenerateGathers.cpp - Read indexed rows where they are used --------===//
//
// A call that gathers rows stores them all, only for a kernel to load them again.
// As a kernel of its own it fuses into its readers, and backward gathers again
// instead of saving the rows:
//
//   a = x[source]; b = x[target]; m = a * b   ->   m = kernel(x, source, target)
//
// A kernel cannot raise an error, so it reads zeros at a bad index, and a check
// ahead of it raises. No pass that cuts ops knows a gather, so this follows them.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "../Streaming/Cut.h"
#include "Indices.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_GENERATEGATHERSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A smaller result takes less time than the launches of a check.
constexpr int64_t kLeastElements = 1 << 16;
/// Each index must serve this many elements, or its check costs more than the fusion saves.
constexpr int64_t kLeastRow = 8;

/// Where a gather reads its operands, for each element of its result.
struct Accesses {
  Linear source; ///< As if every index were zero.
  SmallVector<Linear> indices;
};

/// The indices broadcast to a block of the result, which stands in place of the dimensions that
/// they index. Gives nothing if the sizes are not those of such a gather.
std::optional<Accesses> locate(CallOp call, IndexedAttr indexed) {
  const Layout &source = getLayout(call.getInputs()[0]);
  const Sizes &sizes = getLayout(call.getResult(0)).sizes;
  size_t rank = sizes.size(), first = indexed.getFrom(), count = indexed.getBy().size();
  size_t after = source.sizes.size() - first - count;
  bool isAlong = indexed.getRole() == IndexedRole::Along;
  if (rank < first + after || (isAlong && rank != source.sizes.size()))
    return std::nullopt;
  Accesses found{{Sizes(rank, 0), source.offset}, {}};
  for (auto [dim, size, stride] : llvm::enumerate(source.sizes, source.strides)) {
    if (dim >= first && dim < first + count)
      continue;
    size_t place = dim < first ? dim : dim + rank - source.sizes.size();
    if (!sizes[place].isAtMost(size))
      return std::nullopt;
    found.source.coefficients[place] = stride;
  }
  size_t end = isAlong ? rank : rank - after;
  for (int32_t operand : indexed.getBy().asArrayRef()) {
    const Layout &index = getLayout(call.getInputs()[operand]);
    if (index.sizes.size() > end)
      return std::nullopt;
    Linear &at = found.indices.emplace_back(Linear{Sizes(rank, 0), index.offset});
    for (auto [dim, size, stride] : llvm::enumerate(index.sizes, index.strides)) {
      size_t place = end - index.sizes.size() + dim;
      if (size != 1 && size != sizes[place])
        return std::nullopt;
      at.coefficients[place] = size == 1 ? 0 : stride;
    }
  }
  return found;
}

/// Whether `call` gathers many rows, all of which a kernel can reach.
bool gathersRows(GraphOp graph, CallOp call) {
  IndexedAttr indexed = call.describe().getIndexed();
  if (!indexed || indexed.getRole() == IndexedRole::Add || !isReplaceable(call))
    return false;
  Value source = call.getInputs()[0], result = call.getResult(0);
  auto isOutOfReach = [](Value tensor) {
    auto input = getStorage(tensor).getDefiningOp<InputOp>();
    return isReinterpreted(tensor) || (input && input.getHost());
  };
  std::optional<Accesses> at = locate(call, indexed);
  if (!at || !holdsScalars(source) || llvm::any_of(call.getInputs(), isOutOfReach) ||
      getElementTypeOrSelf(source) != getElementTypeOrSelf(result) ||
      !getLayout(result).getDenseOrder() || getLayout(result).sizes.size() > kMaxRank)
    return false;
  Nest space{.extents = getLayout(result).sizes};
  DimSet indexedDims = 0;
  for (const Linear &index : at->indices)
    indexedDims |= Nest::getDims(index);
  return graph.bound(space.count(space.getAllDims())) >= kLeastElements &&
         graph.bound(space.count(~indexedDims)) >= kLeastRow;
}

/// Keeps the `gathers` that only generated code reads, with no other call ahead of it in the same
/// phase. Any other would be stored all the same.
void keepFusible(GraphOp graph, SmallVector<CallOp> &gathers) {
  DenseSet<Operation *> candidates(gathers.begin(), gathers.end());
  DenseMap<Operation *, int> callsBefore;
  int calls = 0;
  for (Operation &op : *graph.getBody()) {
    callsBefore[&op] = calls;
    calls += isa<CallOp, StreamOp>(op) && op.getNumResults() > 0 && !candidates.contains(&op);
  }
  Operation *end = graph.getEndForward();
  llvm::erase_if(gathers, [&](CallOp gather) {
    return llvm::any_of(getReaders(gather.getResult(0)), [&](Operation *reader) {
      bool isSaved = gather->isBeforeInBlock(end) && end->isBeforeInBlock(reader);
      return !Nest::describes(reader) || (!isSaved && callsBefore[reader] != callsBefore[gather]);
    });
  });
}

/// Replaces gathers by kernels, and checks each tensor of indices once.
class Generator {
public:
  void generate(CallOp call) {
    IndexedAttr indexed = call.describe().getIndexed();
    Value source = call.getInputs()[0], result = call.getResult(0);
    const Layout &layout = getLayout(source), &made = getLayout(result);
    Accesses at = locate(call, indexed).value_or(Accesses());
    ArrayRef<Size> limits = ArrayRef(layout.sizes).drop_front(indexed.getFrom());
    ArrayRef<Size> strides = ArrayRef(layout.strides).slice(indexed.getFrom(), at.indices.size());
    auto isMultiple = [&](const Size &stride) { return stride.divideExactly(strides.back()); };
    Size step = strides.back() != 0 && llvm::all_of(strides, isMultiple) ? strides.back() : 1;

    OpBuilder builder(call);
    Type i64 = builder.getI64Type();
    Nest nest{.extents = made.sizes};
    NestBuilder b(builder.getContext(), nest);
    SmallVector<Value> inputs = {getStorage(source)};
    bool wraps = indexed.getRole() == IndexedRole::Read;
    std::optional<int> mask, position;
    for (auto [operand, access, limit, stride] :
         llvm::zip_first(indexed.getBy().asArrayRef(), at.indices, limits, strides)) {
      check(call, call.getInputs()[operand], limit, wraps);
      int given = b.load(static_cast<int>(inputs.size()), i64, access);
      inputs.push_back(getStorage(call.getInputs()[operand]));
      auto [place, isValid] = buildPlace(b, nest, given, limit, wraps);
      if (Size factor = stride.divide(step).first; factor != 1)
        place = b.apply<arith::MulIOp>(i64, {place, b.index({Sizes(nest.getRank(), 0), factor})});
      position = position ? b.apply<arith::AddIOp>(i64, {*position, place}) : place;
      mask = b.conjoin(mask, isValid);
    }
    int element = nest.append({.kind = Nest::Node::Kind::Load,
                               .type = getElementTypeOrSelf(source),
                               .operands = {mask.value_or(0), position.value_or(0)},
                               .at = at.source,
                               .step = step});
    b.store(0, element, {made.strides, 0});
    replaceStorage(builder, result, b.createKernel(builder, call.getLoc(), inputs, made));
  }

private:
  /// The check goes as early as it can, since fusion moves little across a call.
  void check(CallOp call, Value indices, const Size &limit, bool wraps) {
    MLIRContext *context = call.getContext();
    Value storage = getStorage(indices);
    const Layout &layout = getLayout(indices);
    if (!checked
             .insert({storage, LayoutAttr::get(context, layout), SizeAttr::get(context, limit),
                      static_cast<int>(wraps)})
             .second)
      return;
    auto mustPrecede = [&](Operation *op) {
      auto other = dyn_cast<CallOp>(op);
      return op == storage.getDefiningOp() || isa<InputOp, TangentOp>(op) ||
             (other && other.getDefinesAttr());
    };
    Operation *next = call;
    while (!mustPrecede(next->getPrevNode()))
      next = next->getPrevNode();
    OpBuilder builder(next);
    buildIndexCheck(builder, call.getLoc(), indices, limit, wraps);
  }

  DenseSet<std::tuple<Value, LayoutAttr, SizeAttr, int>> checked;
};

struct GenerateGathersPass : tide::impl::GenerateGathersPassBase<GenerateGathersPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    SmallVector<CallOp> gathers = llvm::filter_to_vector(
        graph.getOps<CallOp>(), [&](CallOp call) { return gathersRows(graph, call); });
    if (gathers.empty())
      return;
    keepFusible(graph, gathers);
    Generator generator;
    for (CallOp call : gathers)
      generator.generate(call);
    eraseDeadOps(graph);
  }
};

} // namespace
