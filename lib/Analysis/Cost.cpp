//===- Cost.cpp - The predicted time of a graph's ops ---------------------===//

#include "lowtide/Analysis/Cost.h"
#include "lowtide/Nest/Nest.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

static double getAmount(GraphOp graph, SizeAttr size) {
  return size ? std::max(0.0, static_cast<double>(graph.bound(size.getValue()))) : 0;
}

const planning::Device *tide::getDevice(GraphOp graph) {
  if (const planning::Device *device = planning::findDevice(graph.getDevice()))
    return device;
  InFlightDiagnostic error = emitError(graph.getLoc(), "unknown device \"")
                             << graph.getDevice() << "\"; the devices are ";
  llvm::interleaveComma(planning::getDevices(), error,
                        [&](const planning::Device &device) { error << StringRef(device.name); });
  return nullptr;
}

std::optional<planning::Device> tide::getCostModel(GraphOp graph) {
  const planning::Device *named = getDevice(graph);
  if (!named)
    return std::nullopt;
  planning::Device device = *named;
  double eagerRandoms = 0;
  for (NamedAttribute given : graph.getRates().value_or(DictionaryAttr::get(graph.getContext()))) {
    double *rate = llvm::StringSwitch<double *>(given.getName())
                       .Case("bytes", &device.bytesPerSecond)
                       .Case("scalar_ops", &device.scalarOpsPerSecond)
                       .Case("flops", &device.flopsPerSecond)
                       .Case("tf32_flops", &device.tf32FlopsPerSecond)
                       .Case("half_flops", &device.halfFlopsPerSecond)
                       .Case("convolution_flops", &device.convolutionFlopsPerSecond)
                       .Case("attention_flops", &device.attentionFlopsPerSecond)
                       .Case("eager_flops", &device.eagerFlopsPerSecond)
                       .Case("eager_attention_flops", &device.eagerAttentionFlopsPerSecond)
                       .Case("link_bytes", &device.linkBytesPerSecond)
                       .Case("eager_randoms", &eagerRandoms)
                       .Default(nullptr);
    auto number = dyn_cast<FloatAttr>(given.getValue());
    if (!rate || !number || !std::isfinite(number.getValueAsDouble()) ||
        number.getValueAsDouble() < 1) {
      emitError(graph.getLoc(), "invalid rate ")
          << given.getName()
          << "; give bytes, scalar_ops, flops, tf32_flops, half_flops, "
             "convolution_flops, attention_flops, eager_flops, eager_attention_flops, link_bytes "
             "or eager_randoms as a float of at least 1.0";
      return std::nullopt;
    }
    *rate = number.getValueAsDouble();
  }
  if (eagerRandoms > 0)
    device.eagerRandomOps = device.scalarOpsPerSecond / eagerRandoms;
  return device;
}

/// The instructions that `node` takes in the generated PTX. A GPU has units for
/// the exponential, and four random numbers share one Philox.
static double getGpuCost(const Nest::Node &node) {
  if (node.kind != Nest::Node::Kind::Arithmetic)
    return node.kind == Nest::Node::Kind::Random ? (node.isCoarse ? 12 : 22) : node.getCost();
  return llvm::StringSwitch<double>(node.name.getValue())
      .Case("math.exp", 10)
      .Case("math.erf", 25)
      .Default(node.getCost());
}

planning::Work tide::getWork(GraphOp graph, const Nest &nest, const planning::Device &device) {
  planning::Work work = nest.getWork(graph.getBounds(), graph.listProductBounds());
  if (device.isGpu)
    for (auto [node, dims] : llvm::zip_equal(nest.nodes, nest.getVariation()))
      if (double spared = node.getCost() - getGpuCost(node); spared != 0)
        work.scalarOps -= spared * static_cast<double>(graph.bound(nest.count(dims)));
  return work;
}

static planning::Algorithm getAlgorithm(RuleAttr rule) {
  using enum planning::Algorithm;
  if (rule.getKind() != CallKind::Attention)
    return rule.getKind() == CallKind::Other ? Other : Product;
  if (rule.has(CallTraits::Cudnn))
    return CudnnAttention;
  if (rule.has(CallTraits::Flash))
    return FlashAttention;
  return rule.has(CallTraits::Efficient) ? EfficientAttention : Other;
}

/// Says how a GPU's library works through `call`, if that is known.
static void describeTiles(GraphOp graph, CallOp call, planning::Work &work) {
  RuleAttr rule = call.describe();
  planning::Algorithm algorithm = getAlgorithm(rule);
  if (algorithm == planning::Algorithm::Other || work.matrixFlops == 0 ||
      call.getInputs().empty() || call.getResults().empty())
    return;
  // A backward call starts with the gradient of its forward's result, which has that shape.
  bool isBackward = rule.has(CallTraits::Backward);
  Value result = isBackward ? call.getInputs().front() : Value(call.getResults().front());
  auto sizes = llvm::map_to_vector(getLayout(result).sizes, [&](const Size &size) {
    return static_cast<double>(graph.bound(size));
  });
  double elements = llvm::product_of(sizes);
  if (sizes.size() < 2 || elements <= 0)
    return;
  // A convolution is one product, with a row for each position and a column for each channel.
  bool isConvolution = rule.getKind() == CallKind::Convolution;
  work.algorithm = algorithm;
  work.columns = isConvolution ? sizes[1] : sizes.back();
  work.rows = isConvolution ? elements / work.columns : sizes[sizes.size() - 2];
  work.matrices = elements / (work.rows * work.columns);
}

planning::Work tide::getWork(GraphOp graph, Operation *op, const planning::Device &device) {
  if (Nest::describes(op))
    return getWork(graph, Nest::read(op), device);
  auto call = dyn_cast<CallOp>(op);
  if (!call)
    return {};
  // A library writes its workspace and reads it back.
  planning::Work work{.launches = 2,
                      .bytes = 2 * getAmount(graph, call.getWorkspaceAttr()),
                      .matrixFlops = getAmount(graph, call.getFlopsAttr())};
  RuleAttr rule = call.describe();
  if (rule.getKind() == CallKind::Other)
    std::swap(work.scalarOps, work.matrixFlops);
  if (rule.has(CallTraits::Tf32))
    work.precision = planning::Precision::TensorFloat;
  bool hasFastBf16 = !device.isGpu || device.architecture >= 80;
  for (ValueRange tensors : {ValueRange(call.getInputs()), ValueRange(call.getResults())}) {
    for (Value tensor : tensors) {
      Type element = getElementTypeOrSelf(tensor);
      int64_t bytes = graph.bound(product(getLayout(tensor).sizes) * getElementBytes(element));
      work.bytes += static_cast<double>(std::min(bytes, graph.bound(getStorageBytes(tensor))));
      if (element.isF16() || (element.isBF16() && hasFastBf16))
        work.precision = planning::Precision::Half;
    }
  }
  double rate = rule.getKind() == CallKind::Convolution ? device.convolutionFlopsPerSecond
                : rule.getKind() == CallKind::Attention ? device.attentionFlopsPerSecond
                                                        : 0;
  if (rate > 0 && work.precision == planning::Precision::Full)
    work.matrixFlops *= device.flopsPerSecond / rate;
  describeTiles(graph, call, work);
  return work;
}

double tide::countTiles(GraphOp graph, StreamOp stream) {
  // The body is priced with its units at their largest, and there are fewer of those.
  double skew = 1;
  for (auto [edge, dim] : llvm::enumerate(stream.getDims()))
    if (dim >= 0 && graph.getProductsAttr())
      skew = std::max(
          skew, graph.getSkew(product(getLayout(stream.getEdge(edge)).sizes), stream.getUnits()));
  double tiles =
      static_cast<double>(graph.bound(stream.getUnits())) / static_cast<double>(stream.getTile());
  return std::max(tiles / skew, std::min(tiles, 1.0));
}

double tide::getCopySeconds(const planning::Device &device, int64_t bytes) {
  constexpr double kCallsOfACopy = 4; // Besides the copy itself, there are events and waits.
  return kCallsOfACopy * device.launchSeconds +
         static_cast<double>(bytes) / std::max(device.linkBytesPerSecond, 1.0);
}

/// Only Hopper and the largest Blackwell cards have a kernel for all the groups, and only in bf16.
/// Elsewhere the host reads their sizes, and then starts a product for each.
static double getGroupedSeconds(GraphOp graph, const planning::Device &device, CallOp call) {
  constexpr double kLaunchesOfWait = 8, kLaunchesOfGroup = 4;
  Value stack = call.getStack();
  const Sizes &sizes = getLayout(stack).sizes;
  Type element = getElementTypeOrSelf(call.getInputs()[call.getInPlace() ? 1 : 0]);
  auto groups = static_cast<double>(call.describe().getGroups().getCount());
  auto matrix = static_cast<double>(graph.bound(sizes[1] * sizes[2]));
  double matrixBytes = matrix * static_cast<double>(getElementBytes(getElementTypeOrSelf(stack)));

  planning::Work work = getWork(graph, call, device);
  double rows = work.matrixFlops / std::max(2 * matrix, 1.0);
  groups = std::clamp(rows, 1.0, groups);
  bool isRemote = call.describe().isRemote(), makesStack = stack.getDefiningOp() == call;
  bool isOneKernel = llvm::is_contained({90, 100}, device.architecture) && element.isBF16() &&
                     !isRemote && !call.getInPlace();
  double calls = isOneKernel ? 1 : groups;
  work.matrices = groups / calls;
  work.rows = makesStack ? work.rows : rows / groups;
  work.matrixFlops /= calls;
  work.bytes =
      (rows * static_cast<double>(graph.bound(sizes[1] + sizes[2]) * getElementBytes(element)) +
       groups * matrixBytes * (call.getInPlace() ? 3 : 1)) /
      calls;
  double each = std::max(device.seconds(work), kLaunchesOfGroup * device.launchSeconds);
  double copy = isRemote ? getCopySeconds(device, static_cast<int64_t>(matrixBytes)) : 0;
  return kLaunchesOfWait * device.launchSeconds + calls * std::max(each, copy) +
         std::min(each, copy);
}

double tide::getSeconds(GraphOp graph, const planning::Device &device, Operation *op) {
  if (auto copy = dyn_cast<CopyOp>(op))
    return getCopySeconds(device, graph.bound(getStorageBytes(copy)));
  if (auto call = dyn_cast<CallOp>(op); call && call.getStack())
    return getGroupedSeconds(graph, device, call);
  auto stream = dyn_cast<StreamOp>(op);
  if (!stream)
    return device.seconds(getWork(graph, op, device));
  // Cutting a tile from a tensor costs about as much as a launch.
  planning::Work each{.launches = static_cast<double>(stream.getDims().size())}, zeroing;
  GraphOp body = stream.getGraph();
  double seconds = 0;
  for (Operation &inner : *body.getBody()) {
    seconds += getSeconds(body, device, &inner);
    auto write = dyn_cast<WriteOp>(inner);
    if (!write)
      continue;
    Value target = write.getTarget();
    double bytes = static_cast<double>(body.bound(product(getLayout(target).sizes) *
                                                  getElementBytes(getElementTypeOrSelf(target))));
    if (llvm::none_of(target.getUsers(), llvm::IsaPred<DonateOp>))
      each.bytes += 2 * bytes;
    if (stream.getDims()[target.getDefiningOp<InputOp>().getIndex()] < 0)
      zeroing.bytes += bytes;
  }
  return (seconds + device.seconds(each)) * countTiles(graph, stream) + device.seconds(zeroing);
}

std::optional<double> tide::getEagerSeconds(GraphOp graph, const planning::Device &device) {
  if (!graph.getEagerBytesAttr())
    return std::nullopt;
  // Eager does the same arithmetic as the kernels, and moves more bytes for it.
  double scalarOps = device.eagerRandomOps * getAmount(graph, graph.getEagerRandomsAttr());
  for (KernelOp kernel : graph.getOps<KernelOp>())
    scalarOps += getWork(graph, kernel, device).scalarOps;
  double seconds = device.seconds({
      .launches = static_cast<double>(graph.getEagerLaunches().value_or(0)),
      .bytes = getAmount(graph, graph.getEagerBytesAttr()),
      .scalarOps = scalarOps,
  });
  planning::Device library = device;
  if (device.eagerFlopsPerSecond > 0)
    library.flopsPerSecond = device.eagerFlopsPerSecond;
  if (device.eagerAttentionFlopsPerSecond > 0)
    library.attentionFlopsPerSecond = device.eagerAttentionFlopsPerSecond;
  for (Operation &op : *graph.getBody())
    if (isa<CallOp, StreamOp>(op))
      seconds += getSeconds(graph, library, &op);
  return seconds;
}
