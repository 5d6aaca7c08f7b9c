//===- SkipRows.cpp - Run a loss head only on the rows that count ---------===//
//
// The head is all that lies between a projection and its loss, with its backward.
// It treats the rows apart, and all that leaves it is zero in the ignored rows. So
// it can run on one tile, whose rows are those that count:
//
//   hidden -> take -> product -> softmax -> loss -> spread among zeros
//
// The tile has `kept` rows, so it may end with some ignored ones. They do no harm.
//
//===----------------------------------------------------------------------===//

#include "../../Remarks.h"
#include "../Streaming/Large.h"
#include "IgnoredValues.h"
#include "lowtide/Dialect/Library.h"
#include "lowtide/Nest/NestBuilder.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/MapVector.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_SKIPROWSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The ops of a head, each with its loop over the rows.
using Head = llvm::MapVector<Operation *, Cut>;

/// Grows the head from the widest storages that meet the labels.
class HeadFinder {
public:
  HeadFinder(GraphOp graph, Value labels, TypedAttr ignored)
      : graph(graph), labels(labels), rows(getLayout(labels).getSpan()),
        values(graph, labels, ignored) {}

  /// Fails if something reads the ignored rows or mixes the rows. `obstacle` is then that op.
  FailureOr<Head> run() {
    addSeeds();
    for (size_t next = 0; next < inner.size(); ++next) {
      Value storage = inner[next];
      SmallVector<Operation *> ops = getReaders(storage);
      ops.push_back(storage.getDefiningOp());
      for (Operation *op : ops) {
        obstacle = op;
        if (failed(add(op, storage)))
          return failure();
      }
    }
    return std::move(head);
  }

  Operation *obstacle = nullptr;

private:
  /// Those of the ops that read the labels, or a mask or the like that is made from them.
  void addSeeds() {
    SmallVector<Value> found;
    llvm::SetVector<Value> vectors;
    vectors.insert(labels);
    for (size_t next = 0; next < vectors.size(); ++next) {
      for (Operation *reader : getReaders(vectors[next])) {
        std::optional<Cut> cut = findRowCut(graph, reader, vectors[next], rows);
        if (!cut || !cut->nest)
          continue;
        for (const Access &access : llvm::concat<Access>(cut->reads, cut->writes))
          if (access.isOutermost())
            found.push_back(access.storage);
        for (const Access &write : cut->writes)
          if (write.getPeriod() == rows && getElementTypeOrSelf(write.storage).isInteger())
            vectors.insert(write.storage);
      }
    }
    for (Value storage : found)
      if (countElements(graph, storage) > graph.bound(wide))
        wide = getLayout(storage).getSpan();
    for (Value storage : found)
      if (getLayout(storage).getSpan() == wide)
        inner.insert(storage);
  }

  LogicalResult add(Operation *op, Value storage) {
    if (auto *known = head.find(op); known != head.end())
      return success(known->second.follows(storage, getLayout(storage).getSpan()));
    std::optional<Cut> cut = findRowCut(graph, op, storage, rows);
    if (!cut || dependsOnPlace(*cut) || !llvm::all_of(getStoragesRead(op), holdsScalars) ||
        !llvm::all_of(op->getResults(), holdsScalars))
      return failure();
    // A product's other matrices may be as large, but they are no part of the head.
    for (const Access &access : llvm::concat<Access>(cut->reads, cut->writes)) {
      if (access.getPeriod() == 0 || isProduct(op))
        continue;
      if (getLayout(access.storage).getSpan() == wide)
        inner.insert(access.storage);
      else if (countElements(graph, access.storage) >= graph.bound(wide))
        return failure();
    }
    for (auto [write, isZero] : llvm::zip_equal(cut->writes, values.findZeros(*cut))) {
      if (write.getPeriod() == 0 ? !isZero : !write.isOutermost())
        return failure();
      if (!isZero)
        inner.insert(write.storage);
    }
    head[op] = std::move(*cut);
    return success();
  }

  /// Whether a row's number goes into its results, as it does into random numbers.
  static bool dependsOnPlace(const Cut &cut) {
    return cut.nest && llvm::any_of(cut.nest->nodes, [&](const Nest::Node &node) {
             return node.isIndexed() && node.kind != Nest::Node::Kind::Load &&
                    node.at.coefficients[cut.loop] != 0;
           });
  }

  GraphOp graph;
  Value labels;
  Size rows, wide; ///< The latter is the number of logits.
  IgnoredValues values;
  llvm::SetVector<Value> inner; ///< The storages that only the head may touch.
  Head head;
};

/// Puts beside each op of the head a copy that works on the kept rows.
class Narrower {
public:
  Narrower(GraphOp graph, Value labels, TypedAttr ignored, Size kept)
      : labels(labels), ignored(ignored), rows(getLayout(labels).getSpan()), kept(std::move(kept)),
        builder(graph.getContext()), loc(labels.getLoc()) {}

  void narrow(const Cut &cut) {
    builder.setInsertionPoint(cut.op);
    loc = cut.op->getLoc();
    Operation *copy = cut.nest ? narrowNest(cut) : narrowCall(cut);
    // The head's own ops read the narrow results, so most of what is spread here stays dead.
    for (auto [write, made] : llvm::zip_equal(cut.writes, copy->getResults())) {
      if (write.getPeriod() != 0)
        narrowed[write.storage] = made;
      Value whole = write.getPeriod() == 0 ? made : spread(made, write.storage);
      replaceStorage(builder, write.storage, whole);
      wholes[write.storage] = whole;
    }
  }

private:
  Size shrink(const Size &size) const { return *size.divideExactly(rows) * kept; }
  Size getWidth(Value storage) const { return *getLayout(storage).getSpan().divideExactly(rows); }

  /// Whether the label of the row that `at` gives is the ignored one.
  int isIgnored(NestBuilder &b, int buffer, Linear at) {
    int label = b.load(buffer, ignored.getType(), std::move(at));
    return b.compare(arith::CmpIPredicate::eq, label, b.constant(ignored));
  }

  /// The rows that count, and then the ignored ones.
  Value getOrder() {
    if (order)
      return order;
    Nest nest{.extents = {rows}};
    NestBuilder b(builder.getContext(), nest);
    int mark = b.apply<arith::ExtUIOp>(builder.getI64Type(), isIgnored(b, 0, NestBuilder::flat()));
    b.store(0, mark, NestBuilder::flat());
    Value marks = b.createKernel(builder, loc, labels, Layout::contiguous({rows}));
    return order = buildOrder(builder, loc, marks);
  }

  /// Where each row lies among the kept ones. For an ignored row that may be any of them.
  Value getPlaces() {
    if (places)
      return places;
    Nest nest{.extents = {rows}};
    NestBuilder b(builder.getContext(), nest);
    Type i64 = builder.getI64Type();
    int rank = b.load(0, i64, NestBuilder::flat());
    b.store(0, b.apply<arith::MinSIOp>(i64, {rank, b.index({{0}, kept - 1})}), NestBuilder::flat());
    Value ranks = buildOrder(builder, loc, getOrder());
    return places = b.createKernel(builder, loc, ranks, Layout::contiguous({rows}));
  }

  Value take(Value storage) {
    Value matrix = viewAs(builder, storage, Layout::contiguous({rows, getWidth(storage)}));
    return buildTake(builder, loc, matrix, viewAs(builder, getOrder(), Layout::contiguous({kept})));
  }

  /// A storage like `whole`, with the rows of `made` and zeros in the ignored ones.
  Value spread(Value made, Value whole) {
    Size width = getWidth(whole);
    Value matrix = viewAs(builder, made, Layout::contiguous({kept, width}));
    Value picked = buildTake(builder, loc, matrix, getPlaces());
    Type type = getElementTypeOrSelf(whole);
    Nest nest{.extents = {rows, width}};
    NestBuilder b(builder.getContext(), nest);
    Linear at{{width, 1}, 0};
    int isZero = isIgnored(b, 1, {{1, 0}, 0}), zero = b.constant(builder.getZeroAttr(type));
    b.store(0, b.apply<arith::SelectOp>(type, {isZero, zero, b.load(0, type, at)}), at);
    return b.createKernel(builder, loc, {picked, labels}, getLayout(whole));
  }

  /// The storage that the narrow op reads for `read`, and its layout there.
  std::pair<Value, Layout> locate(const Access &read) {
    Value storage = wholes.lookup_or(read.storage, read.storage);
    Layout layout = read.layout;
    if (read.isOutermost()) {
      if (!narrowed.contains(read.storage))
        narrowed[read.storage] = take(storage);
      storage = narrowed.at(read.storage);
    } else if (read.getPeriod() != 0) {
      // Its rows are not each in one piece, so they are copied first.
      Sizes sizes = layout.sizes;
      std::swap(sizes[0], sizes[read.dim]);
      Layout dense{layout.sizes, Layout::contiguous(sizes).strides, 0};
      std::swap(dense.strides[0], dense.strides[read.dim]);
      storage = take(buildCopy(builder, loc, storage, layout, dense));
      layout = dense;
    }
    if (read.dim >= 0 && layout.sizes[read.dim] != 1)
      layout.sizes[read.dim] = shrink(layout.sizes[read.dim]);
    return {storage, layout};
  }

  Operation *narrowNest(const Cut &cut) {
    Nest nest = *cut.nest;
    SmallVector<Value> inputs;
    const Access *read = cut.reads.data();
    for (Nest::Node &node : nest.nodes) {
      if (node.kind != Nest::Node::Kind::Load)
        continue;
      auto [storage, layout] = locate(*read++);
      node.id = static_cast<int>(llvm::find(inputs, storage) - inputs.begin());
      if (std::cmp_equal(node.id, inputs.size()))
        inputs.push_back(storage);
      node.at = {layout.strides, layout.offset};
    }
    nest.split(cut.loop, kept, *cut.extent.divideExactly(rows));
    nest.simplify();
    auto getResultLayout = [&](int id) {
      const Access &write = cut.writes[id];
      return write.getPeriod() == 0 ? getLayout(write.storage)
                                    : Layout::contiguous({kept, getWidth(write.storage)});
    };
    return nest.build(builder, loc, [&](int id) { return inputs[id]; }, getResultLayout);
  }

  Operation *narrowCall(const Cut &cut) {
    auto call = cast<CallOp>(cut.op);
    SmallVector<Value> inputs;
    for (const Access &read : cut.reads) {
      auto [storage, layout] = locate(read);
      inputs.push_back(viewAs(builder, storage, layout));
    }
    SmallVector<Layout, 2> layouts;
    for (const Access &write : cut.writes)
      if (Layout &layout = layouts.emplace_back(write.layout); write.dim >= 0)
        layout.sizes[write.dim] = shrink(layout.sizes[write.dim]);
    CallOp copy = cloneCall(builder, call, inputs, layouts);
    copy.setRuleAttr(call.describe().resize(call.describe().getFactors()));
    if (SizeAttr flops = call.getFlopsAttr(); flops && flops.getValue().divideExactly(rows))
      copy.setFlopsAttr(SizeAttr::get(builder.getContext(), shrink(flops.getValue())));
    return copy;
  }

  Value labels, order, places;
  TypedAttr ignored;
  Size rows, kept;
  OpBuilder builder;
  Location loc;
  DenseMap<Value, Value> narrowed; ///< The kept rows of each storage that has been asked for.
  DenseMap<Value, Value> wholes;   ///< What stands for each result of the head outside it.
};

/// A storage with just the elements of `labels`, which lasts through backward. Generated code that
/// read those elements now reads it.
Value makeDense(Value labels) {
  Value storage = getStorage(labels);
  Layout given = getLayout(labels), dense = Layout::contiguous(given.sizes);
  if (given == dense && getLayout(storage).getSpan() == dense.getSpan() && !isForwardOnly(storage))
    return storage;
  SmallVector<Operation *> readers = getReaders(storage);
  OpBuilder builder(storage.getContext());
  builder.setInsertionPointAfterValue(storage);
  Value copy = buildCopy(builder, labels.getLoc(), storage, given, dense);
  for (Operation *reader : llvm::make_filter_range(readers, llvm::IsaPred<linalg::GenericOp>)) {
    builder.setInsertionPoint(reader);
    for (OpOperand &operand : reader->getOpOperands()) {
      Layout layout = getLayout(operand.get());
      if (getStorage(operand.get()) == storage && !isReinterpreted(operand.get()) &&
          !layout.sizes.empty() && layout.sizes[0] == given.sizes[0] &&
          product(layout.sizes) == given.sizes[0] && layout.strides[0] == given.strides[0] &&
          layout.offset == given.offset)
        operand.set(viewAs(builder, copy, Layout::contiguous(layout.sizes)));
    }
  }
  return copy;
}

/// A model may shift its labels after it has made the logits, which now need them.
LogicalResult hoist(Value labels, const Head &head) {
  Operation *first = head.front().first;
  llvm::SetVector<Operation *> late;
  for (SmallVector<Value> pending = {labels}; !pending.empty();) {
    Operation *op = pending.pop_back_val().getDefiningOp();
    if (op->isBeforeInBlock(first) || !late.insert(op))
      continue;
    auto call = dyn_cast<CallOp>(op);
    if (head.contains(op) || (call && !call.isRepeatable()) || isa<CopyOp>(op))
      return failure();
    llvm::append_range(pending, op->getOperands());
  }
  SmallVector<Operation *> ops = late.takeVector();
  llvm::sort(ops, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  for (Operation *op : ops)
    op->moveBefore(first);
  return success();
}

void skipRows(IgnoredRowsOp promise, const Remarks &remarks) {
  GraphOp graph = promise.getParentOp();
  Location loc = promise.getLoc();
  TypedAttr ignored = promise.getIgnoredAttr();
  Size kept = promise.getKept();
  Value given = promise.getLabels();
  promise.erase();
  if (isReinterpreted(given))
    return remarks.missed(loc, "NotSkipped", "the labels are stored as another type");
  Value labels = makeDense(given);
  HeadFinder finder(graph, labels, ignored);
  FailureOr<Head> head = finder.run();
  if (failed(head))
    return remarks.missed(finder.obstacle->getLoc(), "NotSkipped",
                          "this op needs the ignored rows, or mixes the rows");
  auto ordered = head->takeVector();
  llvm::sort(ordered,
             [](const auto &a, const auto &b) { return a.first->isBeforeInBlock(b.first); });
  for (auto &entry : ordered)
    head->insert(std::move(entry));
  if (llvm::none_of(head->keys(), isProduct) || failed(hoist(labels, *head)))
    return remarks.missed(loc, "NotSkipped", "no product would wait for the labels");
  Narrower narrower(graph, labels, ignored, kept);
  for (const Cut &cut : head->values())
    narrower.narrow(cut);
  remarks.passed(loc, "Skipped", Twine(head->size()) + " ops run on the rows that count");
}

struct SkipRowsPass : tide::impl::SkipRowsPassBase<SkipRowsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    if (failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    for (IgnoredRowsOp promise : llvm::to_vector(graph.getOps<IgnoredRowsOp>())) {
      eraseDeadOps(graph);
      skipRows(promise, Remarks(graph, getArgument()));
      eraseDeadOps(graph);
    }
  }
};

} // namespace
