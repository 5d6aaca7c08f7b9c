#include "../ParsedGraph.h"
#include "lowtide/Nest/NestBuilder.h"

#include "mlir/IR/Verifier.h"

#include <gtest/gtest.h>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Kind = Nest::Node::Kind;

namespace {

class NestTest : public testing::Test {
protected:
  /// A nest that copies buffer 0 to buffer 1.
  Nest makeCopy(Sizes extents, Sizes from, Sizes to) {
    Nest nest{.extents = std::move(extents)};
    NestBuilder b(&parsed.context, nest);
    b.store(1, b.load(0, f32, {std::move(from), 0}), {std::move(to), 0});
    return nest;
  }

  ParsedGraph parsed{R"(tide.graph version 2 {
    %x = tide.input 0 <[4, 8]> : tensor<4x8xf32>
    %t = tide.view %x <[8, 4] strides [1, 8]> : tensor<4x8xf32> to tensor<8x4xf32>
    %empty = tide.empty <[8]> : tensor<8xf32>
    %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
                         iterator_types = ["parallel", "reduction"]}
        ins(%t : tensor<8x4xf32>) outs(%empty : tensor<8xf32>) {
    ^bb0(%u: f32, %out: f32):
      %sum = arith.addf %out, %u : f32
      linalg.yield %sum : f32
    } -> tensor<8xf32>
    tide.end_forward %y : tensor<8xf32>
  })"};
  Type f32 = Float32Type::get(&parsed.context);
};

TEST_F(NestTest, AGenericIsReadThroughItsViews) {
  Nest expected{.extents = {8, 4}, .reduced = 0b10};
  NestBuilder b(&parsed.context, expected);
  b.store(0, b.reduce(Combiner::Add, b.load(0, f32, {{1, 8}, 0})), {{1, 0}, 0});
  EXPECT_EQ(Nest::read(parsed.getLastOp()), expected);
}

TEST_F(NestTest, AKernelReadsBackAsTheNestThatBuiltIt) {
  Nest nest{.extents = {34}};
  NestBuilder b(&parsed.context, nest);
  b.store(0, b.load(0, f32, {{1}, -1}, b.isWithin(0, 1, 32)), NestBuilder::flat());
  OpBuilder builder(parsed.getLastOp());
  Value x = *parsed.graph.getOps<InputOp>().begin();
  Value padded = b.createKernel(builder, x.getLoc(), x, Layout::contiguous(Size(34)));
  EXPECT_TRUE(succeeded(verify(parsed.graph)));
  EXPECT_EQ(Nest::read(padded.getDefiningOp()), nest);
}

TEST_F(NestTest, SimplifyMergesEqualNodesAndDropsWhatIsDead) {
  Nest nest{.extents = {1, 8}}, expected{.extents = {8}};
  NestBuilder b(&parsed.context, nest), e(&parsed.context, expected);
  int first = b.load(0, f32, {{8, 1}, 0}), second = b.load(0, f32, {{8, 1}, 0});
  b.load(1, f32, {{8, 1}, 0});
  b.store(2, b.apply<arith::MulFOp>(f32, {first, second}), {{8, 1}, 0});
  nest.simplify();
  int only = e.load(0, f32, NestBuilder::flat());
  e.store(2, e.apply<arith::MulFOp>(f32, {only, only}), NestBuilder::flat());
  EXPECT_EQ(nest, expected);
}

TEST_F(NestTest, ArrangeJoinsLoopsThatEveryAccessWalksAsOne) {
  Nest nest = makeCopy({8, 4}, {1, 8}, {1, 8});
  nest.arrange({});
  EXPECT_EQ(nest, makeCopy({32}, {1}, {1}));
}

TEST_F(NestTest, ArrangeLetsTheStoreOfATransposeBeContiguous) {
  Nest nest = makeCopy({4, 8}, {8, 1}, {1, 4});
  nest.arrange({});
  EXPECT_EQ(nest, makeCopy({8, 4}, {1, 8}, {4, 1}));
}

TEST_F(NestTest, SplitKeepsEveryAccessWhereItWas) {
  Size rows = Size::symbol(0);
  Nest nest = makeCopy({rows * 8}, {2}, {1});
  nest.split(0, rows, 8);
  EXPECT_EQ(nest, makeCopy({rows, 8}, {16, 2}, {8, 1}));
}

TEST_F(NestTest, OnlyWhatIsReadWhereItIsWrittenCanBeOverwritten) {
  auto canOverwrite = [](const Nest &nest) { return nest.canOverwrite(nest.stores[0], 0); };
  EXPECT_TRUE(canOverwrite(makeCopy({8, 8}, {8, 1}, {8, 1})));
  EXPECT_FALSE(canOverwrite(makeCopy({8, 8}, {1, 8}, {8, 1}))) << "a transpose";
  EXPECT_FALSE(canOverwrite(makeCopy({8, 8}, {0, 1}, {8, 1}))) << "a broadcast";
}

TEST_F(NestTest, AReductionVariesOnlyAlongTheLoopsThatItKeeps) {
  Nest nest = Nest::read(parsed.getLastOp());
  ASSERT_EQ(nest.nodes.back().kind, Kind::Reduce);
  EXPECT_EQ(nest.getVariation(), (SmallVector<DimSet>{0b11, 0b01}));
}

TEST_F(NestTest, WorkCountsABroadcastOperandOnceAndSymbolsAtTheirBounds) {
  Nest nest = makeCopy({Size::symbol(0), 8}, {0, 1}, {8, 1});
  EXPECT_EQ(nest.getWork({100}).bytes, 4 * (8 + 100 * 8));
}

} // namespace
