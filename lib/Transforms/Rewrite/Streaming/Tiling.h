//===- Tiling.h - Ops that run tile by tile in one loop -------------------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_TILING_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_TILING_H

#include "Cut.h"

#include "llvm/ADT/MapVector.h"

namespace lowtide::tide {

/// A region of ops, the loop along which each is cut, and the size of a tile.
struct Tiling {
  llvm::MapVector<mlir::Operation *, Cut> cuts; ///< The ops are in the order of the graph.
  /// It divides the extent of every cut. A tile is `tile` of these units.
  Size units;
  int64_t tile = 0;
  /// If even one unit is too large, the limit for loops within a tile. Otherwise zero.
  int64_t innerLimit = 0;
  /// The elements that no longer exist at once.
  double savings = 0;
  /// The ops that could be cut alike, but need something that only the finished loop gives, such as
  /// a column's maximum. They are left for a later pass over the same tiles.
  llvm::SmallVector<mlir::Operation *> waiting;
  /// The large storages that such a pass must make again, with their periods.
  llvm::MapVector<mlir::Value, Size> remade;

  /// Whether `storage`, which one of the cuts makes, has no reader outside them.
  bool hides(mlir::Value storage) const;
};

/// The best way to keep `seed`, and the `large` storages around it, from ever
/// being whole. Tiles have about `limit` elements, and no op of `otherPhase` joins.
/// `searched` gets the storages of a region so long that it must not be grown from each of them.
std::optional<Tiling> findTiling(GraphOp graph, mlir::Value seed,
                                 const llvm::DenseSet<mlir::Value> &large,
                                 const llvm::DenseSet<mlir::Operation *> &otherPhase, int64_t limit,
                                 llvm::DenseSet<mlir::Value> &searched);

/// The next pass over the tiles of `earlier`, grown from a `seed` with this `period`.
std::optional<Tiling> findNextPass(GraphOp graph, mlir::Value seed, const Size &period,
                                   const llvm::DenseSet<mlir::Value> &large,
                                   const llvm::DenseSet<mlir::Operation *> &otherPhase,
                                   const Tiling &earlier);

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
