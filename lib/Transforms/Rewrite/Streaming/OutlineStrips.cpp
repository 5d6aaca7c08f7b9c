//===- OutlineStrips.cpp - Turn a tiling that slides into a tide.stream ---===//
//
// Every strip has the same size, so the first and the last reach past the ends of
// their tensors. There, nothing is loaded from a whole tensor, a call is given
// zeros, and a sum gets no term. Whatever else is made there reaches no result,
// since no step within the ends reads it.
//
//===----------------------------------------------------------------------===//

#include "Large.h"
#include "LoopBuilder.h"
#include "lowtide/Nest/Identity.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

class StripOutliner : public LoopBuilder {
public:
  using LoopBuilder::LoopBuilder;

private:
  const Strip &getStrip(Operation *op) const { return tiling.halos->strips.find(op)->second; }

  /// The step of the whole loop at which this tile's strip starts.
  Size getFirst(const Strip &strip) const { return start * strip.steps - strip.before; }

  Size countRows(const Strip &strip, const Access &access) const {
    return strip.count(tiling.tile) * access.rows + access.before + access.after;
  }

  /// The elements that the body has of each period of `write`.
  Size getWidth(const Access &write) const {
    return countRows(getStrip(write.storage.getDefiningOp()), write) *
           write.layout.strides[write.dim];
  }

  Layout getOwnPart(const Access &write) override {
    const Strip &strip = getStrip(write.storage.getDefiningOp());
    Layout own = getUnitLayout(write, count, strip.steps * getStep(write));
    if (own.sizes.size() == 3)
      own.strides[0] = getWidth(write);
    own.offset = strip.before * getStep(write);
    return own;
  }

  /// The layout of `access` in a storage that has only the strip of `write` in each period.
  Layout compact(const Strip &strip, const Access &access, const Access &write) const {
    Layout layout = access.layout;
    Size width = getWidth(write);
    for (auto [dim, stride] : llvm::enumerate(layout.strides))
      if (std::optional<Size> periods = stride.divideExactly(write.slidesIn);
          periods && std::cmp_not_equal(dim, access.dim))
        stride = *periods * width;
    auto [periods, within] = layout.offset.divide(write.slidesIn);
    layout.offset = periods * width + within +
                    getStrip(write.storage.getDefiningOp()).before * getStep(write) -
                    (strip.before * access.rows + access.before) * layout.strides[access.dim];
    layout.sizes[access.dim] = countRows(strip, access);
    return layout;
  }

  /// The storage in the body that `read` reads, and the layout of its strip there.
  std::pair<Value, Layout> locate(const Strip &strip, const Access &read) {
    if (const Access *write = findWrite(tiling.cuts, read))
      return {tiles.at(read.storage), compact(strip, read, *write)};
    Layout layout = read.layout;
    if (read.dim >= 0) {
      layout.offset += (getFirst(strip) * read.rows - read.before) * layout.strides[read.dim];
      layout.sizes[read.dim] = countRows(strip, read);
    }
    return {getOperand(read.storage, getLayout(read.storage), -1), layout};
  }

  bool overruns(const Strip &strip, int64_t steps) const {
    return strip.before > 0 || strip.after > 0 || !count.isStatic() ||
           strip.steps * tiling.units != steps;
  }

  void copyNest(const Cut &cut) override {
    const Strip &strip = getStrip(cut.op);
    Nest nest{.extents = cut.nest->extents, .reduced = cut.nest->reduced};
    nest.extents[cut.loop] = strip.count(tiling.tile);
    NestBuilder b(inner.getContext(), nest);
    std::optional<int> inside;
    if (overruns(strip, cut.extent.getConstant()))
      inside = b.isWithin(cut.loop, 0 - getFirst(strip), cut.extent);
    SmallVector<Value> sources;
    SmallVector<int> renamed;
    for (Nest::Node node : cut.nest->nodes) {
      for (int &operand : node.operands)
        operand = renamed[operand];
      if (node.kind == Kind::Load) {
        const Access &read = cut.reads[sources.size()];
        auto [storage, layout] = locate(strip, read);
        sources.push_back(storage);
        node.at = read.getLinear(layout);
        if (inside && read.getPeriod() != 0 && !findWrite(tiling.cuts, read))
          node.operands = {node.operands.empty() ? *inside : b.conjoin(node.operands[0], *inside)};
      } else if (node.isIndexed()) {
        node.at.offset += getFirst(strip) * node.at.coefficients[cut.loop];
      } else if (node.kind == Kind::Reduce && inside && nest.isReduced(cut.loop)) {
        int identity = b.constant(getIdentityAttr(static_cast<Combiner>(node.id), node.type));
        node.operands = {
            b.apply<arith::SelectOp>(node.type, {*inside, node.operands[0], identity})};
      }
      renamed.push_back(nest.append(std::move(node)));
    }
    SmallVector<Layout, 1> layouts;
    for (auto [store, write] : llvm::zip_equal(cut.nest->stores, cut.writes)) {
      bool isSum = write.getPeriod() == 0;
      b.store(0, renamed[store.node],
              isSum ? store.at : Linear{compact(strip, write, write).strides, 0});
      layouts.push_back(isSum ? getLayout(write.storage)
                              : getUnitLayout(write, strip.count(tiling.tile), getStep(write)));
    }
    dropUnusedMask(nest, inside);
    buildNest(cut, std::move(nest), sources, layouts);
  }

  /// The mask's nodes come first. They would keep loops from being joined.
  static void dropUnusedMask(Nest &nest, std::optional<int> mask) {
    if (!mask || llvm::any_of(nest.nodes, [&](const Nest::Node &node) {
          return llvm::is_contained(node.operands, *mask);
        }))
      return;
    nest.nodes.erase(nest.nodes.begin(), nest.nodes.begin() + *mask + 1);
    for (Nest::Node &node : nest.nodes)
      for (int &operand : node.operands)
        operand -= *mask + 1;
    for (Nest::Store &store : nest.stores)
      store.node -= *mask + 1;
  }

  /// The strip of a call's operand, without gaps and with zeros past its ends. The copy is mostly
  /// fused with the op before it.
  Value fetch(const Cut &cut, const Access &read) {
    const Strip &strip = getStrip(cut.op);
    auto [storage, layout] = locate(strip, read);
    if (read.dim < 0)
      return viewAs(inner, storage, layout);
    bool isOfTile = findWrite(tiling.cuts, read) != nullptr;
    Layout dense = getDenseLike(graph, layout.sizes, read.layout);
    // A product's rows do not mix, so those past the ends may hold anything.
    bool mixes = !isProduct(cut.op) || !cut.is(FactorKind::Parallel);
    bool needsZeros = read.before > 0 || read.after > 0 ||
                      overruns({strip.steps * read.rows, strip.before, strip.after},
                               read.layout.sizes[read.dim].getConstant());
    if (isOfTile && !(mixes && needsZeros) && layout.strides == dense.strides)
      return unfold(cut, read, storage, layout);

    Type type = getElementTypeOrSelf(storage);
    Nest nest{.extents = layout.sizes};
    NestBuilder b(inner.getContext(), nest);
    std::optional<int> inside;
    if (needsZeros)
      inside = b.isWithin(read.dim, read.before - getFirst(strip) * read.rows,
                          read.layout.sizes[read.dim]);
    int value = b.load(0, type, {layout.strides, layout.offset}, isOfTile ? std::nullopt : inside);
    if (isOfTile && inside)
      value = b.apply<arith::SelectOp>(type, {*inside, value, b.constant(inner.getZeroAttr(type))});
    b.store(0, value, {dense.strides, 0});
    return unfold(cut, read, b.createKernel(inner, cut.op->getLoc(), storage, dense), dense);
  }

  void copyCall(const Cut &cut) override {
    const Strip &strip = getStrip(cut.op);
    auto inputs =
        llvm::map_to_vector<6>(cut.reads, [&](const Access &read) { return fetch(cut, read); });
    auto layouts = llvm::map_to_vector<1>(cut.writes, [&](const Access &write) {
      return write.getPeriod() == 0 ? write.layout : compact(strip, write, write);
    });
    int64_t halo = 0;
    for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes))
      halo = std::max(halo, llvm::divideCeilSigned(access.before + access.after, access.rows));
    Part part{strip.count(tiling.tile) + halo, cut.extent.getConstant()};
    buildCall(cut, std::move(inputs), layouts, part, getFirst(strip));
  }
};

} // namespace

StreamOp tide::outlineStrips(GraphOp graph, const Tiling &tiling,
                             function_ref<void(Value)> erased) {
  return StripOutliner(graph, tiling).run(erased);
}
