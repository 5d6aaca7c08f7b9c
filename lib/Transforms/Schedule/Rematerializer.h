//===- Rematerializer.h - A graph as a scheduling problem, and back -------===//
//
// The solver in Planning knows only tasks and values. This is the translation:
// each op that runs is a task, and each storage is a value. A kernel with
// several results also gives a task for each of them, the slice that makes it
// alone, so that one result can be made again without the others. A value that
// may wait on the host gives two copies as tasks, and an input on the host one.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_TRANSFORMS_SCHEDULE_REMATERIALIZER_H
#define LOWTIDE_TRANSFORMS_SCHEDULE_REMATERIALIZER_H

#include "lowtide/Dialect/DataSizes.h"
#include "lowtide/Nest/Nest.h"
#include "lowtide/Planning/Schedule.h"

namespace lowtide::tide {

/// The bytes that a schedule may hold, which tide-rematerialize leaves for tide-overlap-copies.
constexpr llvm::StringLiteral kCeilingAttrName = "tide.ceiling";

/// States a fused graph as a `ScheduleProblem`, and rewrites the graph to follow a solution.
class Rematerializer {
public:
  /// A storage that a schedule frees before its last read, and so has to make again.
  struct Eviction {
    mlir::Location loc;
    int64_t bytes;
    int recomputations;
  };

  Rematerializer(GraphOp graph, const planning::Device &device);

  const planning::ScheduleProblem &getProblem() const { return problem; }
  /// The bytes that `sequence` holds between forward and backward.
  int64_t getSavedBytes(const planning::Sequence &sequence) const {
    return planning::getBytesHeldAfter(problem, sequence, endOfForward);
  }
  /// A consumed gradient leaves only after the last read of its weight, which the problem does not
  /// state. These are the bytes by which `sequence` keeps more of them waiting than the given
  /// order.
  int64_t countGradientsHeldBack(const planning::Sequence &sequence) const;
  llvm::SmallVector<Eviction> findEvictions(const planning::Sequence &sequence) const;

  /// Gives the graph a new body, which runs the tasks of `sequence`.
  void apply(const planning::Sequence &sequence);
  /// Gives the graph back the body that it had, so that another sequence can be applied.
  void undo();

private:
  /// What a task stands for: a nest, a transfer of a value, or else ops to copy.
  struct Source {
    llvm::SmallVector<mlir::Operation *, 1> ops;
    std::optional<Nest> nest;
    int transferred = -1;
    /// The graph's inputs that it reads, which its task leaves out.
    llvm::SmallVector<int, 2> inputs = {};
  };

  int addValue(mlir::Value storage, planning::ScheduleProblem::Value facts);
  void addValue(mlir::Value storage);
  int addTask(planning::ScheduleProblem::Task task, Source source,
              const std::vector<int> &repeatable);
  void appendToOrder(int task, bool startsBackward = false);
  int addTransfer(int from, int to, bool isToHost);
  int64_t countWaitingGradients(const planning::Sequence &sequence) const;
  void allowMoving(int value);
  void addHostInput(InputOp input);
  void awaitSizes(mlir::Operation *op, planning::ScheduleProblem::Task &task) const;
  void addOps(llvm::ArrayRef<mlir::Operation *> ops);
  int addNest(KernelOp kernel, Nest nest, const std::vector<int> &repeatable,
              bool staysWhole = false);
  void addKernel(KernelOp kernel);

  llvm::SmallVector<llvm::SmallVector<int>>
  findUnreadOutputs(const planning::Sequence &sequence) const;
  void emitKernel(mlir::OpBuilder &builder, Nest nest, mlir::Location loc,
                  llvm::ArrayRef<int> dropped, llvm::MutableArrayRef<mlir::Value> current);
  void emitTransfer(mlir::OpBuilder &builder, int task, llvm::MutableArrayRef<mlir::Value> current);
  void emitCopy(mlir::OpBuilder &builder, mlir::Operation *op,
                llvm::MutableArrayRef<mlir::Value> current);

  GraphOp graph;
  const planning::Device &device;
  DataSizes dataSizes{graph};
  /// For each call that defines a symbol, an empty value that the users of the symbol read.
  llvm::DenseMap<mlir::Operation *, int> sizeValues;
  /// Holds the ops that the problem was stated from, while the graph follows a schedule.
  mlir::Region statedBody;
  planning::ScheduleProblem problem;
  std::vector<Source> sources;             ///< There is one for each task.
  llvm::SmallVector<mlir::Value> storages; ///< There is one for each value; a milestone's is null.
  llvm::DenseMap<mlir::Value, int> ids;    ///< The value that each storage is.
  llvm::DenseSet<mlir::Value> madeOnce;    ///< The gradients, which are never recomputed.
  llvm::DenseSet<int> forwardOnly;         ///< The inputs that backward may not read.
  llvm::SmallVector<int> milestones;       ///< The latest few milestones, oldest first.
  /// For the device's copy of each input on the host, whether this phase has yet to fetch it.
  llvm::DenseMap<int, bool> isUnfetched;
  /// For each consumed gradient, the weight that it is of.
  llvm::DenseMap<int, int> weights;
  int endOfForward = 0; ///< The task that ends forward.
};

/// The schedule that tide-search has picked for a variant. It is cached as an analysis of that
/// variant, which is how tide-rematerialize receives it.
struct PickedSchedule {
  explicit PickedSchedule(mlir::Operation *) {}

  Rematerializer *rematerializer = nullptr;
  const planning::Schedule *schedule = nullptr;
};

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_SCHEDULE_REMATERIALIZER_H
