//===- FusionGraph.h - The nests of a graph while they are fused ----------===//

#ifndef LOWTIDE_TRANSFORMS_FUSION_FUSIONGRAPH_H
#define LOWTIDE_TRANSFORMS_FUSION_FUSIONGRAPH_H

#include "lowtide/Nest/Nest.h"

#include <deque>
#include <set>

namespace lowtide::tide {

/// Nests and the storages between them. The other ops keep their places, at
/// whole-numbered positions, and nests move between them. The IR is untouched
/// until `rewrite`.
class FusionGraph {
public:
  struct Storage {
    mlir::Value value; ///< This is null for the partial results of a split reduction.
    Layout layout;
    int64_t bytes = 0;
    int producer = -1;     ///< A group, or -1 if an op that is no nest defines it.
    double definedAt = -1; ///< The position of that op.
    std::set<std::pair<double, int>> readers; ///< Groups, after their positions.
    llvm::SmallVector<double, 2> otherReads;
  };

  struct Group {
    Nest nest;
    double position = 0;
    mlir::Location loc;

    bool isDead() const { return nest.stores.empty(); }
  };

  explicit FusionGraph(GraphOp graph);

  int addStorage(Storage storage);
  int addGroup(Group group);
  /// Gives `group` another nest. An empty one removes the group.
  void replace(int group, Nest nest);
  void move(int group, double position);
  /// Drops the stores of `group` that nothing reads.
  void prune(int group);

  double getDefinition(int storage) const;
  /// The position of the last call that defines a symbol which `group` uses, or -1.
  double getSizesKnown(int group) const;
  double getLastRead(int storage) const;
  bool hasCallBetween(double from, double to) const;
  /// Whether the end of forward or a write to an input lies between.
  bool hasBarrierBetween(double from, double to) const;

  /// Replaces the graph's nests by one kernel for each live group.
  void rewrite();

  std::deque<Storage> storages;
  std::deque<Group> groups;

private:
  GraphOp graph;
  llvm::SmallVector<mlir::Operation *> ops;
  std::set<double> calls, barriers;
  llvm::DenseMap<uint32_t, double> symbolDefinitions;
};

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_FUSION_FUSIONGRAPH_H
