//===- Tiling.h - Ops that run tile by tile in one loop -------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_TILING_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_TILING_H

#include "Halos.h"
#include "Long.h"

namespace lowtide::tide {

/// On the body of a long region's loop, the part of its peak that it should keep to.
constexpr llvm::StringLiteral kShare = "tide.share";

/// A region of ops, the loop along which each is cut, and the size of a tile.
struct Tiling {
  Cuts cuts;
  /// Unless the cuts slide, it divides the extent of each. A tile is `tile` of these units.
  Size units;
  int64_t tile = 0;
  /// If even one unit is too large, the limit for loops within a tile. Otherwise zero.
  int64_t innerLimit = 0;
  /// In a long region, the part of what a tile holds that it was meant to. Otherwise zero.
  double share = 0;
  /// If the cuts slide, the steps that each op runs in a tile.
  std::optional<Halos> halos;
  /// The elements that no longer exist at once.
  double savings = 0;
  /// The ops that could be cut alike, but need something that only the finished loop gives, such as
  /// a column's maximum. They are left for a later pass over the same tiles.
  llvm::SmallVector<mlir::Operation *> waiting;
  /// The large storages that such a pass must make again, with their periods.
  llvm::MapVector<mlir::Value, Size> remade;

  /// Whether `storage`, which one of the cuts makes, has no reader outside them.
  bool hides(mlir::Value storage) const;
  bool isNeverWhole(mlir::Value storage) const {
    return hides(storage) || remade.contains(storage);
  }
  bool slides() const { return !cuts.empty() && cuts.front().second.slides; }
  /// The most that `GraphOp::getSkew` is for a storage that it cuts.
  double getSkew(GraphOp graph) const;
};

/// What the loops of one phase may hide, and what may not join them.
struct Scope {
  GraphOp graph;
  const Streamed &streamed;
  const llvm::DenseSet<mlir::Operation *> &otherPhase;
  Limits limits;
  bool isForward = false;
};

/// Gives `tiling` its tile and its savings. Fails if a loop would save nothing.
mlir::LogicalResult chooseTile(const Scope &scope, Tiling &tiling);

/// The size of `trips` tiles of at `most` this many `units`.
int64_t roundTile(const Size &units, int64_t most, int64_t trips);

/// The best way to keep `seed`, and the large storages around it, from ever being whole.
/// `searched` gets the storages of a region so long that it must not be grown from each of them.
std::optional<Tiling> findTiling(const Scope &scope, mlir::Value seed,
                                 llvm::DenseSet<mlir::Value> &searched);

/// The next pass over the tiles of `earlier`, grown from a `seed` with this `period`. If it
/// `isLast`, it leaves no op waiting.
std::optional<Tiling> findNextPass(const Scope &scope, mlir::Value seed, const Size &period,
                                   const Tiling &earlier, bool slides, bool isLast);

/// A loop around `call` alone, if that brings its workspace down from over `bytes` to about that.
std::optional<Tiling> findLoneTiling(GraphOp graph, CallOp call, int64_t bytes);

/// Erases `op`, whose only users are views.
void eraseWithViews(mlir::Operation *op);

/// Replaces the ops by a `tide.stream`, whose body is not planned yet. `erased`
/// is told of each storage before it goes.
StreamOp outline(GraphOp graph, const Tiling &tiling, llvm::function_ref<void(mlir::Value)> erased);

/// Whether `op` must keep its place among others of its kind.
bool keepsOrder(mlir::Operation *op);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_TILING_H
