//===- LowerKernels.cpp - Lower each distinct kernel once -----------------===//
//
// A model repeats its layers, and generating code takes most of a compile. So a
// kernel's buffers, sizes and random sequences are arguments of its code, and
// kernels whose nests are then equal share one module.
//
//===----------------------------------------------------------------------===//

#include "BodyEmitter.h"
#include "lowtide/Dialect/DataSizes.h"

#include "llvm/ADT/SetVector.h"

#include <set>

namespace lowtide::tide {
#define GEN_PASS_DEF_LOWERKERNELSPASS
#include "lowtide/Conversion/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

std::optional<Target> tide::parseTarget(StringRef name) {
  if (name == "host" || name == "cuda")
    return name == "host" ? Target::Host : Target::Cuda;
  return std::nullopt;
}

/// Names a kernel after the work in it that a profile's reader would recognize.
static std::string getName(const Nest &nest, size_t number) {
  llvm::SmallSetVector<StringRef, 4> words;
  for (const Nest::Node &node : nest.nodes) {
    if (node.kind == Nest::Node::Kind::Reduce)
      words.insert(nest.isReduced(nest.getRank() - 1) ? "rows" : "columns");
    else if (node.kind == Nest::Node::Kind::Random)
      words.insert("random");
    else if (node.name && node.name.getValue().starts_with("math."))
      words.insert(node.name.getValue().split('.').second);
  }
  return "lowtide_" + std::to_string(number) + "_" +
         (words.empty() ? "map" : llvm::join(words, "_"));
}

/// Makes the nest's buffers and random sequences positions among a launch's arguments.
static Nest readAsCode(KernelOp op, std::vector<uint32_t> &sequences) {
  Nest nest = Nest::read(op);
  nest.renameBuffers([](int input) { return input; },
                     [&](int output) { return output + static_cast<int>(op.getInputs().size()); });
  for (Nest::Node &node : nest.nodes)
    if (node.kind == Nest::Node::Kind::Random)
      sequences.push_back(std::exchange(node.id, static_cast<int>(sequences.size())));
  return nest;
}

/// Numbers the symbols of `nest` from zero, and returns what they were. It keeps at least one.
static std::vector<uint32_t> renumberSymbols(Nest &nest) {
  std::set<uint32_t> used;
  nest.forEachSize([&](const Size &size) {
    for (const Size::Term &term : size.getTerms())
      used.insert(term.symbols.begin(), term.symbols.end());
  });
  nest.forEachSize([&](Size &size) {
    std::vector<Size::Term> terms = size.getTerms();
    for (Size::Term &term : terms)
      for (uint32_t &symbol : term.symbols)
        symbol = std::distance(used.begin(), used.find(symbol));
    size = Size(size.getConstant(), std::move(terms));
  });
  return used.empty() ? std::vector<uint32_t>{0} : std::vector(used.begin(), used.end());
}

/// An operand counts at most once, though the loads of it overlap or stray beyond it under a mask.
static double countLeastBytes(KernelOp op, const Nest &nest, ArrayRef<int64_t> bounds) {
  auto graph = op->getParentOfType<GraphOp>();
  double bytes = nest.getWork(bounds).bytes;
  for (int buffer : nest.getLoadedBuffers()) {
    int64_t excess = -graph.bound(getStorageBytes(op.getOperand(buffer)));
    for (const Nest::Node &node : nest.nodes)
      if (node.loads(buffer))
        excess = saturatingAdd(excess, nest.getFootprint(node.at, node.type).upperBound(bounds));
    bytes -= static_cast<double>(std::max<int64_t>(excess, 0));
  }
  return bytes;
}

LoweredGraph tide::lowerKernels(GraphOp graph, Target target) {
  LoweredGraph lowered;
  lowered.container = ModuleOp::create(graph.getLoc());
  OpBuilder builder = OpBuilder::atBlockEnd(lowered.container->getBody());
  // A stream's kernels take its symbols too, and code depends on their bounds.
  std::vector<std::pair<SmallVector<int64_t>, Nest>> distinct;
  // Each layer then has symbols of its own, and all together may be more than a launch can pass.
  bool hasDataSizes = !DataSizes(graph).empty();
  SmallVector<KernelOp> ops;
  graph.walk([&](KernelOp op) { ops.push_back(op); });
  for (KernelOp op : ops) {
    ArrayRef<int64_t> all = op->getParentOfType<GraphOp>().getBounds();
    SmallVector<int64_t> bounds(all);
    LoweredGraph::Launch &launch = lowered.launches[op];
    Nest nest = readAsCode(op, launch.streams);
    if (hasDataSizes) {
      launch.symbols = renumberSymbols(nest);
      bounds = llvm::map_to_vector(launch.symbols, [&](uint32_t symbol) { return all[symbol]; });
    }
    launch.kernel = llvm::find_if(distinct,
                                  [&](const auto &known) {
                                    return known.first == bounds && known.second == nest;
                                  }) -
                    distinct.begin();
    if (launch.kernel < distinct.size())
      continue;
    LoweredKernel kernel{.name = getName(nest, launch.kernel),
                         .module = ModuleOp::create(builder, op.getLoc()),
                         .numBuffers =
                             static_cast<unsigned>(op.getInputs().size()) + op.getNumResults(),
                         .numStreams = static_cast<unsigned>(launch.streams.size()),
                         .leastBytes = countLeastBytes(op, nest, bounds)};
    (target == Target::Host ? emitHostKernel : emitGpuKernel)(nest, bounds, kernel);
    lowered.kernels.push_back(std::move(kernel));
    distinct.emplace_back(bounds, std::move(nest));
  }
  return lowered;
}

namespace {

struct LowerKernelsPass : tide::impl::LowerKernelsPassBase<LowerKernelsPass> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    registerLoweringDialects(registry);
  }

  void runOnOperation() override {
    std::optional<Target> chosen = parseTarget(target);
    if (!chosen) {
      emitError(getOperation().getLoc(), "unknown target \"") << target << "\"; give host or cuda";
      return signalPassFailure();
    }
    for (GraphOp graph : llvm::make_early_inc_range(getOperation().getOps<GraphOp>())) {
      OpBuilder(graph).insert(lowerKernels(graph, *chosen).container.release());
      graph.erase();
    }
  }
};

} // namespace
