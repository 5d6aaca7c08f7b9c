//===- Ties.cpp - Values that must come from one run of an op -------------===//
//
// A root is a call or a sum that backward copies. One sweep finds the roots that
// each value descends from, and those whose copies it is made from. A second
// goes back from each op that is sensitive to the last bit. Where that op sees
// the copy of a root, all that it takes from the same root becomes a copy too.
//
//===----------------------------------------------------------------------===//

#include "Ties.h"
#include "Large.h"
#include "lowtide/Analysis/Liveness.h"

#include "llvm/ADT/SparseBitVector.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// How an op can turn a difference in the last bit into a large one.
enum class Hazard : uint8_t {
  Branch, ///< It compares or rounds. A sum keeps such a tie, since a masked sum picks one element.
  Slope,  ///< It grows without bound, or has a pole. No sum is close enough to its terms for that.
};

/// Steps, by position.
using Roots = llvm::SparseBitVector<>;

bool canCopy(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  return (call ? call.canRunInPieces() : Nest::describes(op)) &&
         llvm::none_of(getStoragesRead(op), isForwardOnly);
}

ArrayRef<int> getSensitiveOperands(const Nest::Node &node, Hazard hazard) {
  StringRef name = node.name ? node.name.getValue() : "";
  ArrayRef<int> all = node.operands, none;
  if (hazard == Hazard::Slope)
    return name == "arith.divf" ? all.drop_front() : name.starts_with("math.") ? all : none;
  return llvm::StringSwitch<ArrayRef<int>>(name)
      .Cases({"arith.cmpf", "arith.fptosi", "arith.fptoui", "arith.bitcast", "arith.remf"}, all)
      .Cases({"math.floor", "math.ceil", "math.trunc", "math.round", "math.roundeven"}, all)
      .Case("math.copysign", all)
      .Default(none);
}

/// The storages whose last bits matter to `op`. Any call but a product may compare its operands.
SmallVector<Value> getSensitiveReads(Operation *op, Hazard hazard) {
  if (isa<CallOp, StreamOp>(op) && !isProduct(op))
    return getStoragesRead(op);
  SmallVector<Value> reads;
  if (!Nest::describes(op))
    return reads;
  Nest nest = Nest::read(op);
  SmallVector<bool> matters(nest.nodes.size(), false);
  for (size_t index = nest.nodes.size(); index-- > 0;) {
    const Nest::Node &node = nest.nodes[index];
    for (int operand :
         matters[index] ? ArrayRef(node.operands) : getSensitiveOperands(node, hazard))
      matters[operand] = true;
    if (matters[index] && node.kind == Nest::Node::Kind::Load)
      reads.push_back(getStorage(op->getOperand(node.id)));
  }
  return reads;
}

/// Whether `op` divides a sum by a multiple of its number of terms. Such a mean picks no element.
bool takesMean(Operation *op, ArrayRef<Value> reads) {
  if (!Nest::describes(op) || reads.size() != 1 || !Nest::describes(reads[0].getDefiningOp()))
    return false;
  Nest nest = Nest::read(op), sum = Nest::read(reads[0].getDefiningOp());
  Size terms = sum.count(sum.reduced);
  return sumsFloats(sum) && terms != 1 && llvm::any_of(nest.nodes, [&](const Nest::Node &node) {
           if (!node.is<arith::DivFOp>() ||
               nest.nodes[node.operands[0]].kind != Nest::Node::Kind::Load ||
               !nest.nodes[node.operands[1]].is<arith::ConstantOp>() || !terms.isStatic())
             return false;
           double by =
               nest.nodes[node.operands[1]].attributes.getAs<FloatAttr>("value").getValueAsDouble();
           return by > 0 && std::fmod(by, static_cast<double>(terms.getConstant())) == 0;
         });
}

/// Traces which values of backward come from copies, and adds or drops copies until no tie breaks.
class TieFinder {
public:
  explicit TieFinder(GraphOp graph) {
    Liveness liveness(graph);
    endOfForward = liveness.getEndOfForward();
    for (Operation *op : liveness.getSteps()) {
      positions[op] = static_cast<int>(steps.size());
      steps.push_back({op, getStoragesRead(op), Nest::describes(op) && sumsFloats(Nest::read(op))});
      steps.back().averages = takesMean(op, steps.back().reads);
    }
  }

  Copies run(const DenseSet<Value> &large) {
    for (const Step &step : ArrayRef(steps).take_front(endOfForward))
      for (Value result : step.op->getResults())
        if (large.contains(result) && canCopy(step.op))
          copies.storages.insert(result);
    // New copies bring their own ties into backward, and a root that is dropped takes some away.
    for (bool changed = true; changed;) {
      size_t known = copies.reads.size();
      Roots dropped;
      for (Hazard hazard : {Hazard::Branch, Hazard::Slope}) {
        trace(hazard);
        dropped |= copyTied(hazard);
      }
      changed = copies.reads.size() != known || !dropped.empty();
      for (unsigned root : dropped)
        for (Value result : steps[root].op->getResults())
          copies.storages.erase(result);
      if (!dropped.empty())
        copies = {std::move(copies.storages)};
    }
    return std::move(copies);
  }

private:
  struct Step {
    Operation *op;
    SmallVector<Value> reads;
    bool sums = false, averages = false;
    bool runsInBackward = false;
    /// Whether it descends from a tangent. Gradients are made once, so they have no ties.
    bool isGradient = false;
    /// The roots that it descends from, those whose copies it is made from, and those whose copies
    /// a tie wants it to be made from.
    Roots ancestors, copied, wanted;
  };

  /// Returns the step that makes `storage`, or null if it is an input.
  Step *findMaker(Value storage) {
    auto found = positions.find(storage.getDefiningOp());
    return found == positions.end() ? nullptr : &steps[found->second];
  }

  bool isInForward(const Step &step) const { return &step - steps.data() < endOfForward; }

  bool readsInBackward(const Step &reader, Value storage, const Step &maker) const {
    return !isInForward(maker) || copies.isCopiedFor(reader.op, storage);
  }

  /// Whether no result is bound to equal anything that is made from the operands in another way.
  static bool blends(const Step &step, Hazard hazard) {
    return isProduct(step.op) || step.averages || (step.sums && hazard == Hazard::Slope);
  }

  void trace(Hazard hazard) {
    for (Step &step : steps)
      step = {step.op, std::move(step.reads), step.sums, step.averages,
              /*runsInBackward=*/!isInForward(step)};
    for (Step &step : llvm::reverse(steps))
      for (Value read : step.reads)
        if (step.runsInBackward && copies.isCopiedFor(step.op, read))
          findMaker(read)->runsInBackward = true;
    for (auto [position, step] : llvm::enumerate(steps)) {
      step.isGradient = isa<TangentOp>(step.op) || llvm::any_of(step.reads, [&](Value read) {
                          return findMaker(read) && findMaker(read)->isGradient;
                        });
      for (Value read : step.reads) {
        Step *maker = findMaker(read);
        if (!maker || step.isGradient || blends(step, hazard))
          continue;
        step.ancestors |= maker->ancestors;
        if (readsInBackward(step, read, *maker))
          step.copied |= maker->copied;
      }
      auto isCopied = [&](Value result) { return copies.storages.contains(result); };
      if (step.runsInBackward && (step.sums || isa<CallOp>(step.op)) &&
          llvm::any_of(step.op->getResults(), isCopied)) {
        step.ancestors.set(position);
        step.copied.set(position);
      }
    }
  }

  /// Returns the roots with a tie that copies cannot keep.
  Roots copyTied(Hazard hazard) {
    Roots dropped;
    auto require = [&](Step &reader, ArrayRef<Value> reads, const Roots &roots) {
      for (Value read : reads) {
        Step *maker = findMaker(read);
        if (!maker || !roots.intersects(maker->ancestors))
          continue;
        Roots shared = roots & maker->ancestors;
        maker->wanted |= shared;
        copies.tied.insert(read);
        if (readsInBackward(reader, read, *maker))
          continue;
        if (canCopy(maker->op))
          copies.reads.insert({reader.op, read});
        else
          dropped |= shared;
      }
    };
    for (Step &step : llvm::reverse(steps)) {
      if (!step.wanted.empty() && !blends(step, hazard))
        require(step, step.reads, step.wanted);
      if (!step.runsInBackward)
        continue;
      SmallVector<Value> sensitive = getSensitiveReads(step.op, hazard);
      Roots seen;
      for (Value read : sensitive)
        if (Step *maker = findMaker(read); maker && readsInBackward(step, read, *maker))
          seen |= maker->copied;
      require(step, sensitive, seen);
    }
    return dropped;
  }

  std::vector<Step> steps;
  DenseMap<Operation *, int> positions;
  int endOfForward;
  Copies copies;
};

} // namespace

Copies tide::chooseCopies(GraphOp graph, const DenseSet<Value> &large) {
  return TieFinder(graph).run(large);
}

void tide::mergeEqualProducts(GraphOp graph, int64_t limit) {
  DenseMap<Value, Value> firsts; // This maps a value to the first that equals it.
  DenseMap<llvm::hash_code, SmallVector<Operation *, 1>> distinct;
  auto findFirst = [&](Value value) { return firsts.lookup_or(value, value); };
  auto areEqual = [&](Operation *a, Operation *b) {
    DenseMap<Value, Value> scalars;
    return OperationEquivalence::isEquivalentTo(
        a, b,
        [&](Value x, Value y) {
          return success(findFirst(x) == findFirst(y) || scalars.lookup(x) == y);
        },
        [&](Value x, Value y) { scalars[x] = y; }, OperationEquivalence::IgnoreLocations);
  };
  auto isMergeable = [&](Value result) {
    return countElements(graph, result) > limit &&
           llvm::none_of(getReaders(result), llvm::IsaPred<EndForwardOp, GradientOp>);
  };
  for (Operation &op : *graph.getBody()) {
    auto call = dyn_cast<CallOp>(op);
    if (call ? !call.isRepeatable() : !Nest::describes(&op) && !isa<ViewOp, EmptyOp>(op))
      continue;
    auto &alike = distinct[OperationEquivalence::computeHash(
        &op, [&](Value operand) { return hash_value(findFirst(operand)); },
        OperationEquivalence::ignoreHashValue, OperationEquivalence::IgnoreLocations)];
    auto *first = llvm::find_if(alike, [&](Operation *other) { return areEqual(other, &op); });
    if (first == alike.end()) {
      alike.push_back(&op);
      continue;
    }
    for (auto [result, earlier] : llvm::zip_equal(op.getResults(), (*first)->getResults()))
      firsts[result] = earlier;
    if (isProduct(&op) && llvm::all_of(op.getResults(), isMergeable))
      op.replaceAllUsesWith(*first);
  }
  eraseDeadOps(graph);
}
