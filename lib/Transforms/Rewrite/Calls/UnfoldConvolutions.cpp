//===- UnfoldConvolutions.cpp - Convolutions as matrix products -----------===//
//
// With channels innermost, an activation is a matrix with a row for each position.
// A pointwise convolution is then one product, which can write into the arena.
//
// The gradient of any weights is a product with the unfolded input, whose rows are
// the patches behind each position. That is made a tile at a time. A CPU library's
// own kernel may be faster, or take six times as long once an image outgrows the
// cache, so the two times are compared.
//
// A GPU keeps its convolutions, since they take TF32 by default and products do not.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "../Streaming/Cut.h"
#include "../Streaming/Large.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Dialect/Library.h"
#include "lowtide/Nest/NestBuilder.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_UNFOLDCONVOLUTIONSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// Fewer channels make the unfolding slow.
constexpr int64_t kLeastChannels = 8;
/// One sample's patches may have this many elements, however small the convolution's operands are.
constexpr int64_t kFewElements = 1 << 18;
/// The products take a launch for each tile, so they must win clearly.
constexpr double kLeastGain = 1.15;
/// A library's workspace may hold this many copies of the weights, and still waste nothing.
constexpr int64_t kWeightCopies = 3;

ArrayRef<Size> getAxes(const Sizes &sizes) { return ArrayRef(sizes).drop_front(2); }

Layout getChannelsLast(const Sizes &sizes) {
  Sizes order = sizes;
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  Layout layout = Layout::contiguous(order);
  std::rotate(layout.strides.begin() + 1, layout.strides.end() - 1, layout.strides.end());
  return {sizes, layout.strides, 0};
}

bool isChannelsLast(Value tensor) {
  const Layout &layout = getLayout(tensor);
  Layout wanted = getChannelsLast(layout.sizes);
  return llvm::all_of(llvm::seq(layout.sizes.size()), [&](size_t dim) {
    return layout.sizes[dim] == 1 || layout.strides[dim] == wanted.strides[dim];
  });
}

/// A channels-last tensor as a matrix with a row for each position.
Layout getRows(Value tensor) {
  const Layout &layout = getLayout(tensor);
  const Size &channels = layout.sizes[1];
  return {
      {layout.sizes[0] * product(getAxes(layout.sizes)), channels}, {channels, 1}, layout.offset};
}

Layout transpose(Layout matrix) {
  std::ranges::reverse(matrix.sizes);
  std::ranges::reverse(matrix.strides);
  return matrix;
}

/// Builds what takes the place of one call. Each method returns a storage with the memory of the
/// call's result, or null if the call is to stay.
class Unfolder {
public:
  Unfolder(CallOp call, const planning::Device &device, bool isInBackward)
      : graph(call.getParentOp()), call(call), device(device), isInBackward(isInBackward),
        window(call.describe().getWindow()), builder(call), loc(call.getLoc()) {}

  Value run() {
    OperandRange inputs = call.getInputs();
    Value result = call.getResult(0);
    auto isPlain = [&](Value tensor) {
      return getElementTypeOrSelf(tensor) == getElementTypeOrSelf(result) &&
             !isReinterpreted(tensor) && !getLayout(tensor).isEmpty();
    };
    if (!llvm::all_of(call.getTensors(), isPlain) || !holdsScalars(result) ||
        !isChannelsLast(inputs[0]) || !isChannelsLast(result))
      return {};
    if (window.getRole() != ConvolutionRole::Weights)
      return multiplyPointwise(inputs[0], inputs[1], inputs.size() > 2 ? inputs[2] : Value());
    if (!isChannelsLast(inputs[1]))
      return {};
    return window.getGroups() == 1 ? multiplyPatches(inputs[0], inputs[1])
                                   : sumDepthwise(inputs[0], inputs[1]);
  }

private:
  bool isPointwise(Value weights, Value one, Value other) {
    auto allAre = [](ArrayRef<Size> sizes, int64_t value) {
      return llvm::all_of(sizes, [&](const Size &size) { return size == value; });
    };
    return window.getGroups() == 1 && allAre(getAxes(getLayout(weights).sizes), 1) &&
           allAre(window.getStride().getValue(), 1) && allAre(window.getPadding().getValue(), 0) &&
           getRows(one).sizes[0] == getRows(other).sizes[0];
  }

  Value view(Value tensor, const Layout &layout) {
    return viewAs(builder, getStorage(tensor), layout);
  }

  Value multiplyPointwise(Value source, Value weights, Value bias) {
    const Layout &given = getLayout(weights);
    Layout matrix{{given.sizes[0], given.sizes[1]}, {given.strides[0], given.strides[1]}, 0};
    if (!isPointwise(weights, source, call.getResult(0)) || !matrix.getDenseOrder())
      return {};
    matrix.offset = given.offset;
    Value left = view(source, getRows(source));
    Value right =
        view(weights, window.getRole() == ConvolutionRole::Plain ? transpose(matrix) : matrix);
    return buildProduct(builder, loc, left, right, bias, isInBackward);
  }

  /// A view of the patch of `source` behind each position of `tangent`. Its dimensions are the
  /// samples, the positions, the taps and the channels.
  Value viewPatches(Value tangent, Value source) {
    const Sizes &padding = window.getPadding().getValue();
    if (llvm::any_of(padding, [](const Size &width) { return width != 0; })) {
      Sizes sizes = getLayout(source).sizes, low = {0, 0};
      low.append(padding);
      for (auto [size, width] : llvm::zip_equal(sizes, low))
        size += 2 * width;
      Layout padded = getChannelsLast(sizes);
      source = PadOp::create(builder, loc, getTensorType(padded, getElementTypeOrSelf(source)),
                             source, low, padded);
    }
    const Layout &whole = getLayout(source);
    Layout patches{{whole.sizes[0]}, {whole.strides[0]}, whole.offset};
    auto append = [&](Value sized, SizesAttr steps) {
      llvm::append_range(patches.sizes, getAxes(getLayout(sized).sizes));
      for (auto [stride, step] : llvm::zip_equal(getAxes(whole.strides), steps.getValue()))
        patches.strides.push_back(stride * step);
    };
    append(tangent, window.getStride());
    append(call.getResult(0), window.getDilation());
    patches.sizes.push_back(whole.sizes[1]);
    patches.strides.push_back(1);
    return view(source, patches);
  }

  /// Where the product's time is not known, it is the safer choice.
  bool isUnfoldingFaster() {
    if (!window.getUnfolded())
      return true;
    auto flops = static_cast<double>(graph.bound(window.getUnfolded().getValue()));
    return kLeastGain * flops / device.flopsPerSecond < getSeconds(graph, device, call);
  }

  bool isWorthUnfolding(Value tangent, Value source, const Size &columns) {
    const Sizes &given = getLayout(source).sizes, &made = getLayout(tangent).sizes;
    // In a half type, each tile would round its share of the sum.
    if (getElementBytes(getElementTypeOrSelf(source)) < 4 || !given[0].isStatic() ||
        graph.bound(given[1]) < kLeastChannels)
      return false;
    // A tile is at least one sample's patches, which must not dwarf the convolution's operands.
    int64_t patches = graph.bound(product(getAxes(made)) * columns);
    return patches <= std::max(graph.bound(product(given) + product(made)), kFewElements) &&
           isUnfoldingFaster();
  }

  Value multiplyPatches(Value tangent, Value source) {
    Value weights = call.getResult(0), right;
    Layout rows = getRows(tangent);
    Size columns = product(ArrayRef(getLayout(weights).sizes).drop_front());
    if (isPointwise(weights, tangent, source)) {
      right = view(source, getRows(source));
    } else if (isWorthUnfolding(tangent, source, columns)) {
      Value patches = viewPatches(tangent, source), padded = getStorage(patches);
      Value copy = buildCopy(builder, loc, padded, getLayout(patches),
                             Layout::contiguous(getLayout(patches).sizes));
      for (Value temporary : {copy, padded})
        if (countElements(graph, copy) > kUnfoldedTile && temporary != getStorage(source))
          temporary.getDefiningOp()->setDiscardableAttr(kUnfolded, builder.getUnitAttr());
      right = view(copy, Layout::contiguous({rows.sizes[0], columns}));
    } else {
      return {};
    }
    return buildProduct(builder, loc, view(tangent, transpose(rows)), right, {}, isInBackward);
  }

  /// A library pads the depthwise shapes that it has no kernel for, up to 256-fold. Generated code
  /// sums each sample first, so that all the taps read that from the cache.
  Value sumDepthwise(Value tangent, Value source) {
    const Layout &weights = getLayout(call.getResult(0)), &given = getLayout(tangent);
    Type type = getElementTypeOrSelf(source), wide = type.isF64() ? type : builder.getF32Type();
    int64_t room =
        graph.bound(product(getLayout(source).sizes) + kWeightCopies * product(weights.sizes));
    // Where the library has no kernel for halves, it is the call in fp32 that would run.
    FormAttr form = call.describe().findForm(FormKind::Wide);
    bool isWasteful =
        graph.bound(call.getScratch()) > room * getElementBytes(type) ||
        (form && graph.bound(form.getWorkspace().getValue()) > room * getElementBytes(wide));
    if (weights.sizes[0] != window.getGroups() || weights.sizes[1] != 1 || !type.isFloat() ||
        !isWasteful)
      return {};
    Value patches = viewPatches(tangent, source);
    const Layout &read = getLayout(patches);
    size_t axes = weights.sizes.size() - 2;

    Nest nest{.extents = read.sizes, .reduced = ((DimSet{1} << axes) - 1) << 1};
    Sizes kept = read.sizes;
    kept.erase(kept.begin() + 1, kept.begin() + 1 + axes);
    Layout shares = Layout::contiguous(kept);
    Linear ofTangent{{given.strides[0]}, given.offset}, ofShares{shares.strides, 0};
    llvm::append_range(ofTangent.coefficients, getAxes(given.strides));
    ofTangent.coefficients.append(axes, 0);
    ofTangent.coefficients.push_back(1);
    ofShares.coefficients.insert(ofShares.coefficients.begin() + 1, axes, 0);
    NestBuilder b(builder.getContext(), nest);
    auto widen = [&](int node) { return type == wide ? node : b.apply<arith::ExtFOp>(wide, node); };
    int element = widen(b.load(0, type, {read.strides, read.offset}));
    int term = b.apply<arith::MulFOp>(wide, {element, widen(b.load(1, type, ofTangent))});
    b.store(0, b.reduce(Combiner::Add, term), ofShares);
    Value bySample =
        b.createKernel(builder, loc, {getStorage(patches), getStorage(tangent)}, shares);

    Nest across{.extents = kept, .reduced = 1};
    Linear ofWeights{{0}, 0};
    llvm::append_range(ofWeights.coefficients, getAxes(weights.strides));
    ofWeights.coefficients.push_back(weights.strides[0]);
    NestBuilder a(builder.getContext(), across);
    int total = a.reduce(Combiner::Add, a.load(0, wide, {shares.strides, 0}));
    a.store(0, type == wide ? total : a.apply<arith::TruncFOp>(type, total), ofWeights);
    return a.createKernel(builder, loc, bySample, weights);
  }

  GraphOp graph;
  CallOp call;
  const planning::Device &device;
  bool isInBackward;
  WindowAttr window;
  OpBuilder builder;
  Location loc;
};

struct UnfoldConvolutionsPass : tide::impl::UnfoldConvolutionsPassBase<UnfoldConvolutionsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireLinearLoads(graph, getArgument())))
      return signalPassFailure();
    bool isInBackward = false, hasChanged = false;
    for (Operation &op : *graph.getBody()) {
      isInBackward |= isa<EndForwardOp>(op);
      auto call = dyn_cast<CallOp>(op);
      if (device->isGpu || !call || !isReplaceable(call) || !call.describe().getWindow())
        continue;
      if (Value storage = Unfolder(call, *device, isInBackward).run()) {
        OpBuilder builder(call);
        replaceStorage(builder, call.getResult(0), storage);
        hasChanged = true;
      }
    }
    if (hasChanged)
      eraseDeadOps(graph);
  }
};

} // namespace
