//===- BodyEmitter.h - The scalar program of a kernel, for any target -----===//
//
// A target builds the loops. This builds what is inside them, for one point or
// for a vector of points along the last dimension.
//
// A kernel with reductions makes several passes over each row. Pass p feeds the
// reductions that depend on p earlier ones, and the last pass stores. Because
// nothing is stored before then, a result may share memory with an operand.
//
//===----------------------------------------------------------------------===//

#ifndef LOWTIDE_CONVERSION_BODYEMITTER_H
#define LOWTIDE_CONVERSION_BODYEMITTER_H

#include "lowtide/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace lowtide::tide {

/// A nest's loads and stores index `buffers`, and its random numbers `sequences`.
struct KernelArguments {
  llvm::SmallVector<mlir::Value> buffers, symbols, sequences;
  mlir::Value seed;
  bool isOnGpu = false;
};

/// Where in the iteration space code is being emitted, and what is known there.
/// A loop body starts from a copy of the point outside it.
struct Point {
  explicit Point(unsigned rank) : indices(rank) {}

  llvm::SmallVector<mlir::Value> indices;
  int64_t lanes = 1;
  mlir::Value laneMask; ///< This is null if every lane is in range.
  mlir::Value scratchIndex;
  llvm::DenseMap<int, mlir::Value> values;
};

/// Emits the nodes and stores of a nest at the points that a target's loops give it.
class BodyEmitter {
public:
  BodyEmitter(mlir::ImplicitLocOpBuilder &builder, const Nest &nest, KernelArguments arguments,
              mlir::Type indexType);

  /// The reductions of each pass before the last.
  llvm::ArrayRef<llvm::SmallVector<int>> getPasses() const { return passes; }
  /// The nodes whose values the reductions `reduces` combine.
  llvm::SmallVector<int> getTerms(llvm::ArrayRef<int> reduces) const;
  /// The stores made once for each row, or else those made at every point.
  llvm::SmallVector<Nest::Store> getStores(bool perRow) const;
  bool variesAlong(int node, DimSet dims) const { return (variation[node] & dims) != 0; }

  /// The value of `node`: a vector if it differs between the point's lanes.
  mlir::Value emit(int node, Point &point);
  /// Emits what `roots` need that does not vary along `dims`.
  void hoist(llvm::ArrayRef<int> roots, DimSet dims, Point &point);
  void emitStores(llvm::ArrayRef<Nest::Store> stores, Point &point);
  /// All the numbers of one Philox, for a `point` whose position is the first of them.
  llvm::SmallVector<mlir::Value> emitRandomGroup(const Nest::Node &node, const Point &point);

  /// Returns the address of the element of `type` at `at` in argument `buffer`.
  mlir::Value getAddress(int buffer, const Linear &at, mlir::Type type, const Point &point);
  /// Moves `address` on by the position of `gather`. The result has lanes if that has.
  mlir::Value shift(mlir::Value address, const Nest::Node &gather, Point &point);
  /// Asks the host's cache for the vectors that are read and written `ahead` along `dim`.
  void prefetch(Point point, unsigned dim, int64_t ahead);
  mlir::Value toMemory(mlir::Value value);
  mlir::Value fromMemory(mlir::Value value, mlir::Type element);

  /// Long sums of f32 accumulate in f64.
  mlir::Type getAccumulatorType(int reduce, bool isLong) const;
  mlir::Value getIdentity(int reduce, mlir::Type type);
  mlir::Value combine(int reduce, mlir::Value a, mlir::Value b);
  /// Adds the point's term of `reduce` to `accumulator`, in parts if that has fewer lanes.
  mlir::Value accumulate(int reduce, mlir::Value accumulator, Point &point);
  /// Converts an accumulator to the type of `reduce`.
  mlir::Value narrow(int reduce, mlir::Value accumulator);

  /// From now on, `node` is read from `memory` at each point's `scratchIndex`.
  void readFromScratch(int node, mlir::Value memory, mlir::Type type);
  mlir::Value loadScratch(mlir::Value memory, mlir::Type type, const Point &point);
  void storeScratch(mlir::Value memory, mlir::Value value, const Point &point);

  mlir::Type getIndexType() const { return indexType; }
  mlir::Value constant(int64_t value);
  /// Truncates an integer to `bits`, or extends it with zeros.
  mlir::Value resize(mlir::Value value, unsigned bits);
  mlir::Value evaluate(const Size &size);
  /// Sets the indices `dims`, outermost first, from their flattened position.
  void unflatten(mlir::Value position, llvm::ArrayRef<unsigned> dims, Point &point);
  /// `value` in each of `lanes` lanes, unless it is a vector already.
  mlir::Value widen(mlir::Value value, int64_t lanes);

  using LoopBody =
      llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::Value, mlir::ValueRange)>;
  llvm::SmallVector<mlir::Value> loop(mlir::Value begin, mlir::Value end, mlir::Value step,
                                      mlir::ValueRange carried, LoopBody body);

private:
  mlir::Value create(int index, Point &point);
  mlir::Value evaluate(const Linear &at, const Point &point);
  mlir::Value evaluateLanes(const Linear &at, const Point &point, int64_t lanes);
  mlir::Value emitLoad(const Nest::Node &node, Point &point, int64_t lanes);
  mlir::Value emitRandom(const Nest::Node &node, const Point &point, int64_t lanes);
  mlir::Value getAddress(mlir::Value base, mlir::Type element, mlir::Value index);
  mlir::Value getAllLanes(int64_t lanes);
  mlir::Value evaluateWide(const Linear &at, const Point &point, int64_t lanes);
  std::array<mlir::Value, 4> drawWords(const Nest::Node &node, mlir::Value position);
  mlir::Value toUniform(const Nest::Node &node, mlir::Value bits);

  mlir::ImplicitLocOpBuilder &b;
  const Nest &nest;
  KernelArguments arguments;
  mlir::Type indexType;
  llvm::SmallVector<DimSet> variation;
  llvm::SmallVector<llvm::SmallVector<int>> passes;
  llvm::DenseMap<int, std::pair<mlir::Value, mlir::Type>> scratch;
};

/// `type`, in `lanes` lanes if that is more than one.
mlir::Type withLanes(mlir::Type type, int64_t lanes);

/// Booleans are bytes in memory. Half types move as integers, because LLVM
/// would otherwise call conversion routines on some processors.
mlir::Type getMemoryType(mlir::Type element);

llvm::SmallVector<int> getNodes(llvm::ArrayRef<Nest::Store> stores);

/// The type of the bits that make one random number, and how many of those one Philox gives.
mlir::IntegerType getRandomBitsType(const Nest::Node &node);
int64_t getRandomGroupSize(const Nest::Node &node);

/// The four 32-bit words of Philox4x32-10, each in an i64 as wide as `counter`.
std::array<mlir::Value, 4> emitPhilox(mlir::ImplicitLocOpBuilder &builder, mlir::Value seed,
                                      mlir::Value sequence, mlir::Value counter,
                                      bool hasNarrowWords);

/// Emits the tasks from `begin` up to `end`, if `nest` is a pointwise one that transposes.
bool tryHostTranspose(mlir::ImplicitLocOpBuilder &builder, const Nest &nest,
                      llvm::ArrayRef<int64_t> bounds, const KernelArguments &arguments,
                      mlir::Value begin, mlir::Value end, LoweredKernel &kernel);

/// These fill `kernel.module` and set the kernel's launch sizes.
void emitHostKernel(const Nest &nest, llvm::ArrayRef<int64_t> bounds, LoweredKernel &kernel);
void emitGpuKernel(const Nest &nest, llvm::ArrayRef<int64_t> bounds, LoweredKernel &kernel);

} // namespace lowtide::tide

#endif // LOWTIDE_CONVERSION_BODYEMITTER_H
