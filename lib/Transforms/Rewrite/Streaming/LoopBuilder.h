//===- LoopBuilder.h - What all loops over tiles have in common -----------===//

#ifndef LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LOOPBUILDER_H
#define LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LOOPBUILDER_H

#include "Tiling.h"

namespace lowtide::tide {

/// Builds a stream whose graph does one tile of a tiling's ops, and puts it in their place. A
/// subclass says where each op finds its part of a storage.
class LoopBuilder {
public:
  LoopBuilder(GraphOp graph, const Tiling &tiling);
  virtual ~LoopBuilder() = default;

  StreamOp run(llvm::function_ref<void(mlir::Value)> erased);

protected:
  /// The part of a call's work that a tile does.
  struct Part {
    int64_t own, all;
  };

  virtual void copyNest(const Cut &cut) = 0;
  virtual void copyCall(const Cut &cut) = 0;
  /// The tile's own part of what `made` holds of `write`, in the layout of `getUnitLayout`.
  virtual Layout getOwnPart(const Access &write) = 0;

  /// The body's input for a view of `storage`, which is cut along `dim` unless that is -1.
  mlir::Value getOperand(mlir::Value storage, const Layout &layout, int dim);
  /// A storage as its periods, the units of each and their elements. One period is left out.
  static Layout getUnitLayout(const Access &access, const Size &units, const Size &unit);
  /// Builds `nest` in the place of `cut`. Its loads are of `sources`, in order.
  void buildNest(const Cut &cut, Nest nest, llvm::ArrayRef<mlir::Value> sources,
                 llvm::ArrayRef<Layout> layouts);
  /// Builds the call of `cut` with these operands and layouts, for a tile that starts at `first`.
  /// The operands lack a first one that is carried.
  void buildCall(const Cut &cut, llvm::SmallVector<mlir::Value> inputs,
                 llvm::MutableArrayRef<Layout> layouts, Part part, const Size &first);

  /// The operand of a call that `storage` holds with `layout`, which is that of a tile of `read`.
  mlir::Value unfold(const Cut &cut, const Access &read, mlir::Value storage, Layout layout);

  GraphOp graph;
  const Tiling &tiling;
  mlir::Location loc;
  mlir::OpBuilder inner;
  Size count, start; ///< The units in the current tile, and before it.
  /// What the body has made of each storage that the region makes.
  llvm::DenseMap<mlir::Value, mlir::Value> tiles;

private:
  /// An operand or a result of the stream, and the body's input for it.
  struct Edge {
    mlir::Value whole;
    Layout layout;
    int dim;
    InputOp input;
  };

  InputOp addInput(Layout layout, int dim, mlir::Type element);
  InputOp addResult(mlir::Value whole, const Layout &layout, int dim, mlir::Type element);
  InputOp addSum(const Access &write);
  void define(const Access &write, mlir::Value made, Combiner combiner = Combiner::Add);
  mlir::Value startCarrying(const Access &initial, mlir::Value state);
  SizeAttr getShare(SizeAttr whole, const Size &fixed, Part part);
  RuleAttr getRule(const Cut &cut, Part part);
  void useStandIn(CallOp call, const Cut &cut, const Size &first);
  StreamOp createStream();
  mlir::Value finish(const Edge &result, mlir::Value made);

  GraphOp body;
  mlir::OpBuilder outer;
  std::vector<Edge> operands, results;
  llvm::SmallVector<std::pair<mlir::Value, mlir::Value>> writes; ///< These will end the body.
};

/// Like `outline`, for a tiling whose cuts slide.
StreamOp outlineStrips(GraphOp graph, const Tiling &tiling,
                       llvm::function_ref<void(mlir::Value)> erased);

} // namespace lowtide::tide

#endif // LOWTIDE_TRANSFORMS_REWRITE_STREAMING_LOOPBUILDER_H
