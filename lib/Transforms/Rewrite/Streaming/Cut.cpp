//===- Cut.cpp - The loops along which an op can run in pieces ------------===//

#include "Cut.h"

#include "mlir/IR/TypeUtilities.h"

#include <numeric>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

bool Access::staysInTile() const {
  if (getPeriod() == 0)
    return false;
  // The access lies within its storage, so it cannot reach beyond one step.
  if (isOutermost())
    return true;
  Size reach = layout.offset.divide(getPeriod()).second;
  if (!Size(0).isAtMost(reach))
    return false;
  for (auto [other, size, stride] : llvm::enumerate(layout.sizes, layout.strides))
    if (std::cmp_not_equal(other, dim) && !stride.divideExactly(getPeriod()))
      reach += (size - 1) * stride;
  return (reach + 1).isAtMost(layout.strides[dim]) &&
         getLayout(storage).getSpan().divideExactly(getPeriod());
}

bool Cut::follows(Value storage, const Size &period) const {
  return llvm::all_of(llvm::concat<const Access>(reads, writes), [&](const Access &access) {
    return access.storage != storage || (access.getPeriod() == period && access.staysInTile());
  });
}

bool tide::isReinterpreted(Value tensor) {
  return getElementTypeOrSelf(tensor) != getElementTypeOrSelf(getStorage(tensor));
}

std::optional<Linear> tide::findAccess(Operation *op, const Nest &nest, Value storage) {
  std::optional<Linear> at;
  for (const Nest::Node &node : nest.nodes)
    if (node.kind == Kind::Load && getStorage(op->getOperand(node.id)) == storage)
      at = node.at;
  for (const Nest::Store &store : nest.stores)
    if (op->getResult(store.buffer) == storage)
      at = store.at;
  return at;
}

/// A reduction can be cut only if the nest does nothing with it but store it.
static bool storesOnlyReductions(const Nest &nest) {
  auto isReduce = [&](int node) { return nest.nodes[node].kind == Kind::Reduce; };
  return llvm::none_of(
             nest.nodes,
             [&](const Nest::Node &node) { return llvm::any_of(node.operands, isReduce); }) &&
         llvm::all_of(nest.stores, [&](const Nest::Store &store) { return isReduce(store.node); });
}

static std::optional<Cut> cutNest(Operation *op, Nest nest, unsigned loop) {
  if (nest.isReduced(loop) && !storesOnlyReductions(nest))
    return std::nullopt;
  Cut cut{.op = op, .loop = loop, .extent = nest.extents[loop]};
  auto locate = [&](Value storage, const Linear &at) {
    Access access{storage, {nest.extents, at.coefficients, at.offset}, static_cast<int>(loop)};
    for (auto [size, stride] : llvm::zip_equal(access.layout.sizes, access.layout.strides))
      if (stride == 0)
        size = 1;
    return access;
  };
  SmallVector<DimSet> variation = nest.getVariation();
  for (const Nest::Node &node : nest.nodes) {
    if (node.kind != Kind::Load)
      continue;
    Access read = locate(getStorage(op->getOperand(node.id)), node.at);
    // A masked load strays outside its storage, and only its mask says where it does not.
    bool isSafe = node.operands.empty() || ((variation[node.operands[0]] >> loop & 1) == 0 &&
                                            (read.getPeriod() == 0 || read.isOutermost()));
    if (!isSafe || node.type != getElementTypeOrSelf(read.storage))
      return std::nullopt;
    cut.reads.push_back(std::move(read));
  }
  for (const Nest::Store &store : nest.stores)
    cut.writes.push_back(locate(op->getResult(store.buffer), store.at));
  cut.nest = std::move(nest);
  return cut;
}

static std::optional<Cut> findNestCut(GraphOp graph, Operation *op, Value storage,
                                      const Size &period) {
  // Joined loops can be cut more finely: by tokens, say, and not only by samples.
  Nest nest = Nest::read(op);
  nest.simplify();
  nest.arrange(graph.getBounds());
  std::optional<Linear> at = findAccess(op, nest, storage);
  for (unsigned loop = 0; at && loop < nest.getRank(); ++loop) {
    std::optional<Size> steps = period.divideExactly(at->coefficients[loop]);
    std::optional<Size> periods = steps ? nest.extents[loop].divideExactly(*steps) : std::nullopt;
    if (!periods || *steps == 1 || nest.getRank() == kMaxRank)
      continue;
    if (*periods != 1) {
      nest.split(loop, *periods, *steps);
      loop = nest.getRank() - 1;
    }
    return cutNest(op, std::move(nest), loop);
  }
  return std::nullopt;
}

static std::optional<Cut> findCallCut(CallOp call, Value storage, const Size &period) {
  if (!call.isRepeatable())
    return std::nullopt;
  SmallVector<Value> tensors = call.getTensors();
  if (llvm::any_of(tensors, isReinterpreted))
    return std::nullopt;
  for (FactorAttr factor : call.describe().getFactors()) {
    Cut cut{.op = call, .factor = factor};
    for (auto [tensor, dim] : llvm::zip_equal(tensors, factor.getDims().asArrayRef())) {
      (tensor.getDefiningOp() == call ? cut.writes : cut.reads)
          .push_back({getStorage(tensor), getLayout(tensor), dim});
      if (dim >= 0)
        cut.extent = cut.extent == 0 || cut.extent.divideExactly(getLayout(tensor).sizes[dim])
                         ? getLayout(tensor).sizes[dim]
                         : cut.extent;
    }
    // What a loop around this one has cut to a single step has the period of the next loop.
    if (cut.extent != 1 && cut.follows(storage, period))
      return cut;
  }
  return std::nullopt;
}

std::optional<Cut> tide::findCut(GraphOp graph, Operation *op, Value storage, const Size &period) {
  std::optional<Cut> cut;
  if (auto call = dyn_cast<CallOp>(op))
    cut = findCallCut(call, storage, period);
  else if (Nest::describes(op))
    cut = findNestCut(graph, op, storage, period);
  auto isEmpty = [](const Access &access) { return access.layout.isEmpty(); };
  auto isTileable = [](const Access &write) {
    return getLayout(write.storage).getDenseOrder() &&
           (write.getPeriod() == 0 || write.staysInTile());
  };
  if (!cut || !cut->follows(storage, period) || !llvm::all_of(cut->writes, isTileable) ||
      llvm::any_of(llvm::concat<Access>(cut->reads, cut->writes), isEmpty))
    return std::nullopt;
  return cut;
}

Size tide::getCommonFactor(const Size &a, const Size &b) {
  // A size that may be zero is a symbol less one, which is no factor of any single term.
  for (const Size::Term &term : b.getTerms()) {
    for (uint32_t symbol : term.symbols) {
      Size count = Size::symbol(symbol) - 1;
      if (auto left = a.divideExactly(count), right = b.divideExactly(count); left && right)
        return count * getCommonFactor(*left, *right);
    }
  }
  std::optional<Size::Term> common;
  auto meet = [&](const Size::Term &term) {
    if (term.coefficient == 0)
      return;
    Size::Term both{{}, std::gcd(term.coefficient, common ? common->coefficient : 0)};
    std::ranges::set_intersection(term.symbols, common ? common->symbols : term.symbols,
                                  std::back_inserter(both.symbols));
    common = std::move(both);
  };
  for (const Size *size : {&a, &b}) {
    meet({{}, size->getConstant()});
    llvm::for_each(size->getTerms(), meet);
  }
  return common ? Size(0, {*common}) : Size(0);
}
