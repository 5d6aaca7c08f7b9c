//===- OverlapCopies.cpp - Hide copies behind other work ------------------===//
//
// The search places each copy where it costs the least memory, and waits for it
// at once. This pass pulls the start and the wait apart, so that kernels run in
// between. A value that leaves is held longer, and one that arrives comes earlier:
//
//   to the host     make  read  [send]         ->   make [send  read  ....]
//   to the device               [fetch] read   ->   [fetch  ....  ....] read
//
// Each moves only as far as the link needs, and as the ceiling allows. Copies in
// one direction share a stream, so they keep their order.
//
//===----------------------------------------------------------------------===//

#include "../Remarks.h"
#include "../Utils.h"
#include "Rematerializer.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Transforms/Passes.h"

#include <numeric>

namespace lowtide::tide {
#define GEN_PASS_DEF_OVERLAPCOPIESPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A copy is given this many times its predicted time, since kernels may be quicker than predicted.
constexpr double kCaution = 1.25;

/// A copy, with its two ends. A place is the number of ops that do work before it.
struct Move {
  CopyOp copy;
  WaitOp wait;
  int start = 0, end = 0;
  int64_t bytes = 0;
  double seconds = 0;
};

/// Decides where each copy of a graph starts and ends, and then moves the ops there.
class Overlapper {
public:
  Overlapper(GraphOp graph, const planning::Device &device, std::optional<int64_t> given)
      : graph(graph), liveness(graph) {
    std::vector<int64_t> heldByStep = getHeldBytes(graph, liveness);
    ceiling = std::max(given.value_or(0), *llvm::max_element(heldByStep));
    int64_t heldInGap = 0;
    for (auto [op, bytes] : llvm::zip_equal(liveness.getSteps(), heldByStep)) {
      auto place = static_cast<int>(work.size());
      places[op] = place;
      heldInGap = std::max(heldInGap, bytes);
      if (auto copy = dyn_cast<CopyOp>(op)) {
        numbers[copy] = moves.size();
        moves.push_back({copy, nullptr, place, place, alignUp(graph.bound(getStorageBytes(copy))),
                         getSeconds(graph, device, op)});
      } else if (auto wait = dyn_cast<WaitOp>(op)) {
        moves[numbers.at(wait.getCopied())].wait = wait;
      } else {
        work.push_back(op);
        held.push_back(std::exchange(heldInGap, 0));
        times.push_back(times.back() + getSeconds(graph, device, op));
        if (isa<EndForwardOp>(op))
          endOfForward = place;
        if (isa<EndForwardOp, TangentOp>(op))
          startOfBackward = place + 1;
      }
    }
  }

  void run() {
    placeSends();
    placeFetches();
    rewrite();
  }

private:
  /// The first place at which `storage` exists, in the same phase as `place`.
  int findEarliest(Value storage, int place) const {
    int earliest = place > endOfForward ? startOfBackward : 0;
    if (auto number = numbers.find(storage); number != numbers.end())
      return std::max(earliest, moves[number->second].end);
    auto made = places.find(storage.getDefiningOp());
    return made == places.end() ? earliest : std::max(earliest, made->second + 1);
  }

  /// Holds `bytes` more during the op at `place`, if they fit.
  bool tryHolding(int place, int64_t bytes) {
    if (held[place] + bytes > ceiling)
      return false;
    held[place] += bytes;
    return true;
  }

  void placeSends() {
    double idleAt = 0;
    int earliest = 0;
    for (Move &move : moves) {
      if (!move.copy.isToHost())
        continue;
      Value source = move.copy.getInputs()[0];
      earliest = move.start = std::max(earliest, findEarliest(source, move.start));
      idleAt = std::max(idleAt, times[move.start]) + kCaution * move.seconds;

      int latest = move.end <= endOfForward ? endOfForward : static_cast<int>(work.size());
      for (Operation *reader : getReaders(move.copy))
        if (isa<CopyOp>(reader))
          latest = std::min(latest, places.at(reader));
      // The last reader of a source that lives on may overwrite it.
      Operation *last = liveness.getSteps()[liveness.getRange(source).last];
      bool livesOn = last != move.wait;
      latest = livesOn ? std::min(latest, places.at(last)) : latest;
      while (move.end < latest && times[move.end] < idleAt &&
             (livesOn || tryHolding(move.end, move.bytes)))
        ++move.end;
    }
  }

  void placeFetches() {
    // Each must start in time for its reader, and for the copies behind it.
    std::vector<double> deadlines(moves.size());
    double deadline = times.back();
    for (size_t number = moves.size(); number-- > 0;)
      if (Move &move = moves[number]; !move.copy.isToHost())
        deadlines[number] = deadline =
            std::min(deadline, times[move.end]) - kCaution * move.seconds;

    int earliest = 0;
    for (auto [move, due] : llvm::zip_equal(moves, deadlines)) {
      if (move.copy.isToHost())
        continue;
      earliest = std::max(earliest, findEarliest(move.copy.getInputs()[0], move.start));
      while (move.start > earliest && times[move.start] > due &&
             tryHolding(move.start - 1, move.bytes))
        --move.start;
      earliest = move.start;
    }
  }

  /// Within one place, the ops keep their order, which has every wait before what needs it.
  void rewrite() {
    std::vector<SmallVector<Operation *>> arriving(work.size() + 1);
    for (Move &move : moves) {
      arriving[move.start].append({getBuffer(move.copy).getDefiningOp(), move.copy});
      arriving[move.end].push_back(move.wait);
    }
    Operation *lastInput = nullptr;
    for (InputOp input : llvm::make_early_inc_range(graph.getOps<InputOp>())) {
      lastInput ? input->moveAfter(lastInput) : input->moveBefore(&graph.getBody()->front());
      lastInput = input;
    }
    DenseMap<Operation *, Operation *> stageEnds; // By the step that each follows.
    Operation *step = nullptr;
    for (Operation &op : *graph.getBody()) {
      if (isa<EndStageOp>(op))
        stageEnds[step] = &op;
      else if (Liveness::isStep(&op) && !isa<CopyOp, WaitOp>(op))
        step = &op;
    }
    for (auto [place, ops] : llvm::enumerate(arriving)) {
      Operation *after =
          place == 0 ? lastInput : stageEnds.lookup_or(work[place - 1], work[place - 1]);
      for (Operation *op : ops)
        op->moveAfter(std::exchange(after, op));
    }
  }

  GraphOp graph;
  Liveness liveness;
  int64_t ceiling = 0;
  std::vector<Move> moves;
  DenseMap<Value, size_t> numbers; // Of each move, by its result.
  DenseMap<Operation *, int> places;
  std::vector<Operation *> work;
  std::vector<int64_t> held;       // During each op of `work`, and the copies just before it.
  std::vector<double> times = {0}; // At each place, if no wait took any time.
  int endOfForward = 0, startOfBackward = 0;
};

/// Plays the compute stream and both directions of the link. Returns the time of the step, and the
/// part of that for which the compute stream waits.
std::pair<double, double> simulate(GraphOp graph, const planning::Device &device) {
  double now = 0, waited = 0;
  std::array<double, 2> idleAt{};
  DenseMap<Value, double> arrivals;
  for (Operation &op : *graph.getBody()) {
    if (auto copy = dyn_cast<CopyOp>(op)) {
      double &link = idleAt[copy.isToHost() ? 0 : 1];
      arrivals[copy] = link = std::max(link, now) + getSeconds(graph, device, &op);
    } else if (auto wait = dyn_cast<WaitOp>(op)) {
      waited += std::max(arrivals.at(wait.getCopied()) - now, 0.0);
      now = std::max(now, arrivals.at(wait.getCopied()));
    } else if (Liveness::isStep(&op)) {
      now += getSeconds(graph, device, &op);
    }
  }
  return {now, waited};
}

struct OverlapCopiesPass : tide::impl::OverlapCopiesPassBase<OverlapCopiesPass> {
  LogicalResult overlap(GraphOp graph) {
    auto ceiling = dyn_cast_or_null<IntegerAttr>(graph->removeDiscardableAttr(kCeilingAttrName));
    if (graph.getOps<CopyOp>().empty())
      return success();
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireBuffers(graph, getArgument())))
      return failure();
    for (Operation &op : *graph.getBody()) {
      auto copy = dyn_cast<CopyOp>(op);
      auto wait = copy ? dyn_cast_or_null<WaitOp>(op.getNextNode()) : nullptr;
      if (isa<ReleaseOp, SegmentOp>(op) || (copy && (!wait || wait.getCopied() != copy ||
                                                     !getBuffer(copy).getDefiningOp<BufferOp>())))
        return op.emitError() << getArgument() << " must run once, right after tide-assign-buffers";
    }
    Overlapper(graph, *device, ceiling ? std::optional(ceiling.getInt()) : std::nullopt).run();
    auto [seconds, waited] = simulate(graph, *device);
    graph.setSeconds(APFloat(seconds));
    Remarks(graph, getArgument())
        .statistics({{"Copies", llvm::range_size(graph.getOps<CopyOp>())},
                     {"WaitedMicroseconds", std::llround(1e6 * waited)}});
    return success();
  }

  void runOnOperation() override {
    if (failed(overlap(getOperation())))
      signalPassFailure();
  }
};

} // namespace
