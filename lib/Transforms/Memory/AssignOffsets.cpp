//===- AssignOffsets.cpp - Place buffers in the arena ---------------------===//
//
// An allocation for each buffer costs time and fragments the allocator's memory,
// while one arena for the whole step would hold bytes that gradients need later.
// So buffers share a few segments. This pass works out how many bytes may lie idle
// at each step without raising the peak, has Planning pack the buffers within
// that, checks the packing, and replaces each buffer by its slot.
//
//===----------------------------------------------------------------------===//

#include "../Utils.h"
#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Planning/Arena.h"
#include "lowtide/Planning/Packing.h"
#include "lowtide/Transforms/Passes.h"

#include <numeric>

namespace lowtide::tide {
#define GEN_PASS_DEF_ASSIGNOFFSETSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The segments together never exceed the most that their buffers need at one
/// time by more than one part in this many.
constexpr int64_t kIdleShareOfArena = 256;

/// Bytes over time, built from intervals.
struct Profile {
  explicit Profile(size_t steps) : bytes(steps + 1, 0) {}

  void add(int first, int last, int64_t amount) {
    bytes[first] += amount;
    bytes[last + 1] -= amount;
  }
  /// Turns the changes into totals, and returns the largest.
  int64_t finish() {
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    bytes.pop_back();
    return *llvm::max_element(bytes);
  }

  std::vector<int64_t> bytes;
};

/// A graph's arena buffers, the problem of placing them, and the peak that this must not raise.
struct ArenaPlan {
  SmallVector<BufferOp> buffers;
  planning::ArenaProblem problem;
  int64_t peak = 0;
};

ArenaPlan stateProblem(GraphOp graph, const Liveness &liveness) {
  ArenaPlan plan;
  auto steps = static_cast<int>(liveness.getSteps().size());
  // When gradients accumulate into existing ones, each is freed on hand-over.
  // Idle bytes must not raise the peak in that case either.
  Profile keeping(steps), accumulating(steps), arena(steps);
  auto hold = [&](const Liveness::Range &range, int64_t bytes) {
    keeping.add(range.first, std::max(range.last, range.kept), bytes);
    accumulating.add(range.first, std::max(range.last, range.isGradient ? -1 : range.kept), bytes);
  };
  for (auto [step, op] : llvm::enumerate(liveness.getSteps())) {
    hold({static_cast<int>(step), static_cast<int>(step)}, getScratchBytes(graph, op));
    if (auto tangent = dyn_cast<TangentOp>(op))
      hold(liveness.getRange(tangent), getPlannedBytes(graph, tangent));
  }
  for (auto &[value, range] : liveness.getBuffers()) {
    auto buffer = value.getDefiningOp<BufferOp>();
    if (!buffer || buffer.getOwnership() == Ownership::Host)
      continue;
    int64_t bytes = alignUp(std::max<int64_t>(graph.bound(buffer.getBytes()), 0));
    hold(range, bytes);
    if (buffer.getOwnership() == Ownership::Arena) {
      arena.add(range.first, range.last, bytes);
      plan.buffers.push_back(buffer);
      plan.problem.buffers.push_back({range.first, range.last + 1, bytes});
    }
  }
  plan.peak = keeping.finish();
  int64_t accumulatingPeak = accumulating.finish(), arenaLimit = arena.finish();
  arenaLimit += arenaLimit / kIdleShareOfArena;
  for (auto [kept, accumulated, placed] :
       llvm::zip_equal(keeping.bytes, accumulating.bytes, arena.bytes))
    plan.problem.slack.push_back(
        std::min({plan.peak - kept, accumulatingPeak - accumulated, arenaLimit - placed}));
  int64_t &paused = plan.problem.slack[liveness.getEndOfForward()];
  paused =
      std::min(paused, planning::getSlackWhilePaused(keeping.bytes[liveness.getEndOfForward()]));
  return plan;
}

ReleaseOp findRelease(Value buffer) {
  auto found = llvm::find_if(buffer.getUsers(), llvm::IsaPred<ReleaseOp>);
  return found == buffer.user_end() ? nullptr : cast<ReleaseOp>(*found);
}

void rewrite(const ArenaPlan &plan, const planning::Arena &arena, bool isOnHost = false) {
  struct Extent {
    Operation *first = nullptr, *last = nullptr;
  };
  SmallVector<Extent> extents(arena.segmentBytes.size());
  for (auto [index, slot] : llvm::enumerate(arena.slots)) {
    BufferOp buffer = plan.buffers[index];
    Extent &extent = extents[slot.segment];
    if (!extent.first || buffer->isBeforeInBlock(extent.first))
      extent.first = buffer;
    if (ReleaseOp release = findRelease(buffer);
        !extent.last || extent.last->isBeforeInBlock(release))
      extent.last = release;
  }
  SmallVector<Value> segments;
  for (auto [extent, bytes] : llvm::zip_equal(extents, arena.segmentBytes)) {
    OpBuilder builder(extent.first);
    segments.push_back(SegmentOp::create(builder, extent.first->getLoc(), bytes, isOnHost));
    builder.setInsertionPointAfter(extent.last);
    ReleaseOp::create(builder, extent.last->getLoc(), segments.back());
  }
  for (auto [index, slot] : llvm::enumerate(arena.slots)) {
    BufferOp buffer = plan.buffers[index];
    OpBuilder builder(buffer);
    buffer->replaceAllUsesWith(SlotOp::create(builder, buffer.getLoc(), segments[slot.segment],
                                              slot.offset, buffer.getBytes()));
    buffer.erase();
  }
}

/// Pinning memory is slow, so the host has one segment, which every step takes as a whole.
LogicalResult placeOnHost(GraphOp graph, const Liveness &liveness) {
  constexpr int64_t kPackingWork = 1'000'000;
  ArenaPlan plan;
  planning::PackingProblem problem;
  for (auto &[value, range] : liveness.getBuffers()) {
    auto buffer = value.getDefiningOp<BufferOp>();
    if (!buffer || buffer.getOwnership() != Ownership::Host || range.isGradient)
      continue;
    plan.buffers.push_back(buffer);
    problem.buffers.push_back({range.first, range.last + 1,
                               alignUp(std::max<int64_t>(graph.bound(buffer.getBytes()), 0))});
  }
  int64_t ofGradients = getRemoteGradientRoom(graph);
  if (ofGradients > 0)
    graph.setHostBytes(ofGradients);
  if (plan.buffers.empty())
    return success();
  if (!llvm::all_of(plan.buffers, [](BufferOp buffer) { return bool(findRelease(buffer)); }))
    return emitError(graph.getLoc(), "tide-assign-offsets must run after tide-insert-releases");
  if (planning::checkPackingProblem(problem) || planning::getLiveBytes(problem) > kMaxSize / 2)
    return asLimit(emitError(graph.getLoc(), "the graph moves more than a plan can describe"));
  planning::Packing packing = planning::pack(problem, {.work = kPackingWork});
  planning::Arena arena;
  arena.segmentBytes = {packing.bytes};
  for (int64_t offset : packing.offsets)
    arena.slots.push_back({.segment = 0, .offset = offset});
  rewrite(plan, arena, /*isOnHost=*/true);
  graph.setHostBytes(packing.bytes + ofGradients);
  return success();
}

struct AssignOffsetsPass : tide::impl::AssignOffsetsPassBase<AssignOffsetsPass> {
  LogicalResult assign(GraphOp graph) {
    if (failed(requireBuffers(graph, getArgument())))
      return failure();
    for (SegmentOp segment : graph.getOps<SegmentOp>())
      return segment.emitError() << getArgument() << " must run before segments are added";
    Liveness liveness(graph);
    ArenaPlan plan = stateProblem(graph, liveness);
    for (BufferOp buffer : plan.buffers)
      if (!findRelease(buffer))
        return buffer.emitError() << getArgument() << " must run after tide-insert-releases";
    if (plan.peak > kMaxSize)
      return asLimit(
          emitError(graph.getLoc(), "the graph needs more memory than a plan can describe"));
    planning::Arena arena = planning::packArena(plan.problem);
    if (auto fault = planning::checkArena(plan.problem, arena))
      return emitError(graph.getLoc(), "the arena is wrong: ") << *fault;
    if (failed(placeOnHost(graph, liveness)))
      return failure();
    rewrite(plan, arena);
    graph.setPeakBytes(plan.peak);
    return success();
  }

  void runOnOperation() override {
    if (failed(assign(getOperation())))
      signalPassFailure();
  }
};

} // namespace
