#include "lowtide/Analysis/Cost.h"
#include "../ParsedGraph.h"

#include <gtest/gtest.h>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// A graph that takes the exponential of up to 1,000 floats.
std::string makeExponential(const std::string &attributes) {
  return "tide.graph version 2 bounds [1000] attributes {" + attributes + R"(} {
    %x = tide.input 0 <[s0]> : tensor<?xf32>
    %y = tide.kernel(%x) space <[s0]> layouts [#tide.layout<[s0]>]
        : (tensor<?xf32>) -> tensor<?xf32> {
      %u = tide.load 0 at <[1]> : f32
      %v = math.exp %u : f32
      tide.store %v to 0 at <[1]> : f32
    }
    tide.end_forward %y : tensor<?xf32>
  })";
}

/// A graph whose one call reads a row of 8 halves, repeated 100 times.
std::string makeCall(const std::string &device) {
  return "tide.graph version 2 attributes {device = \"" + device + R"("} {
    %x = tide.input 0 <[8]> : tensor<8xbf16>
    %rows = tide.view %x <[100, 8] strides [0, 1]> : tensor<8xbf16> to tensor<100x8xbf16>
    %y = tide.call pure "test::call"(%rows) layouts [#tide.layout<[100]>]
        {flops = #tide.size<1600>, workspace = #tide.size<1000>, rule = #tide.rule<product>}
        : (tensor<100x8xbf16>) -> tensor<100xbf16>
    tide.end_forward %y : tensor<100xbf16>
  })";
}

planning::Work getLastWork(const std::string &text) {
  ParsedGraph parsed(text);
  return getWork(parsed.graph, parsed.getLastOp(), *getDevice(parsed.graph));
}

TEST(Cost, AKernelIsPricedAtTheBounds) {
  planning::Work work = getLastWork(makeExponential(R"(device = "host")"));
  EXPECT_EQ(work.launches, 1);
  EXPECT_EQ(work.bytes, 2 * 4 * 1000);
  EXPECT_EQ(work.scalarOps, 30 * 1000);
}

TEST(Cost, AGpuHasUnitsForTheExponential) {
  EXPECT_EQ(getLastWork(makeExponential(R"(device = "h100")")).scalarOps, 10 * 1000);
}

TEST(Cost, ACallReadsNoMoreThanItsStoragesAndItsWorkspaceTwice) {
  planning::Work work = getLastWork(makeCall("host"));
  EXPECT_EQ(work.bytes, 2 * 8 + 2 * 100 + 2 * 1000);
  EXPECT_EQ(work.matrixFlops, 1600);
}

TEST(Cost, Bf16IsFastOnlyWithTensorCoresForIt) {
  EXPECT_EQ(getLastWork(makeCall("h100")).precision, planning::Precision::Half);
  EXPECT_EQ(getLastWork(makeCall("t4")).precision, planning::Precision::Full);
}

TEST(Cost, AGraphsRatesReplaceThoseOfItsDevice) {
  ParsedGraph parsed(makeExponential("rates = {bytes = 8000.0, scalar_ops = 10000.0}"));
  std::optional<planning::Device> device = getCostModel(parsed.graph);
  ASSERT_TRUE(device);
  EXPECT_DOUBLE_EQ(getSeconds(parsed.graph, *device, parsed.getLastOp()),
                   device->launchSeconds + 1 + 3);
}

TEST(Cost, EagerDoesTheSameArithmeticWithItsOwnTraffic) {
  std::string rates = "rates = {bytes = 8000.0, scalar_ops = 10000.0}";
  ParsedGraph described(makeExponential(rates + ", eager_bytes = #tide.size<16 * s0>"));
  planning::Device device = *getCostModel(described.graph);
  EXPECT_EQ(getEagerSeconds(described.graph, device), 2 + 3);
  ParsedGraph silent(makeExponential(rates));
  EXPECT_EQ(getEagerSeconds(silent.graph, device), std::nullopt);
}

} // namespace
