//===- WidenCalls.cpp - Run a call of halves in fp32 where that pays ------===//
//
// A processor without arithmetic for a half type emulates it at a quarter of the
// speed or less, and a library may pad halves to a huge workspace. The casts around
// a wide call change no operand, and round each result once. They are marked, so
// that tide-tile-temporaries makes the wide tensors only a tile at a time.
//
//===----------------------------------------------------------------------===//

#include "../../Utils.h"
#include "../Streaming/Cut.h"
#include "../Streaming/Large.h"
#include "lowtide/Analysis/Cost.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace lowtide::tide {
#define GEN_PASS_DEF_WIDENCALLSPASS
#include "lowtide/Transforms/Passes.h.inc"
} // namespace lowtide::tide

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

/// The wide call alone must be this many times as fast, since its tiles take time too.
constexpr double kLeastGain = 1.5;
/// A call that is widened to save memory may take this many times as long.
constexpr double kMostLoss = 2;

bool holdsHalves(Value tensor) {
  return isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(tensor));
}

/// With one element along each dimension that `like` broadcasts, so that a mask stays small.
Layout withoutBroadcasts(Layout layout, const Layout &like) {
  for (auto [size, stride] : llvm::zip_equal(layout.sizes, like.strides))
    if (stride == 0)
      size = 1;
  return layout;
}

bool canWiden(CallOp call, FormAttr form) {
  for (auto [tensor, attribute] : llvm::zip_equal(call.getTensors(), form.getLayouts())) {
    const Layout &wide = attribute.getValue();
    bool isResult = tensor.getDefiningOp() == call;
    Layout stored = isResult ? wide : withoutBroadcasts(wide, getLayout(tensor));
    if (isReinterpreted(tensor) || (isResult && !getLayout(tensor).getDenseOrder()) ||
        (holdsHalves(tensor) ? !stored.getDenseOrder() : isResult && wide != getLayout(tensor)))
      return false;
  }
  return isReplaceable(call);
}

/// A call in its wide form, with its casts. They are dead until their results take the call's
/// place.
struct Widened {
  CallOp call;
  SmallVector<Value> casts, results;
};

Widened widen(OpBuilder &builder, CallOp call, FormAttr form) {
  Widened wide;
  auto cast = [&](Value tensor, const Layout &from, const Layout &to, Type type) {
    Value copy = buildCopy(builder, call.getLoc(), getStorage(tensor), from, to, type);
    copy.getDefiningOp()->setDiscardableAttr(kWidened, builder.getUnitAttr());
    return wide.casts.emplace_back(copy);
  };
  SmallVector<Value> inputs(call.getInputs());
  for (auto [tensor, attribute] : llvm::zip_first(inputs, form.getLayouts())) {
    if (!holdsHalves(tensor))
      continue;
    const Layout &given = getLayout(tensor), &wanted = attribute.getValue();
    Value copy = cast(tensor, withoutBroadcasts(given, given), withoutBroadcasts(wanted, given),
                      builder.getF32Type());
    tensor = viewAs(builder, copy, wanted);
  }
  wide.call = cloneInForm(builder, call, inputs, form);
  for (auto [old, made] : llvm::zip_equal(call.getResults(), wide.call.getResults())) {
    wide.results.push_back(made);
    if (!holdsHalves(old))
      continue;
    made.setType(getTensorType(getLayout(made), builder.getF32Type()));
    wide.results.back() = cast(made, getLayout(made), getLayout(old), getElementTypeOrSelf(old));
  }
  return wide;
}

bool isBetter(Widened wide, CallOp narrow, const planning::Device &device) {
  GraphOp graph = narrow.getParentOp();
  double before = getSeconds(graph, device, narrow), after = getSeconds(graph, device, wide.call);
  double casting = 0;
  for (Value cast : wide.casts)
    casting += getSeconds(graph, device, cast.getDefiningOp());
  if (kLeastGain * after < before && after + casting < before)
    return true;
  // The library wastes memory if it takes twice of all that the wide call needs.
  int64_t operand = 0, needed = graph.bound(wide.call.getScratch());
  for (Value tensor : wide.call.getInputs())
    operand = std::max(operand, graph.bound(getStorageBytes(tensor)));
  for (Value tensor : wide.call.getResults())
    needed += graph.bound(getStorageBytes(tensor));
  return after < kMostLoss * before && graph.bound(narrow.getScratch()) > 2 * (operand + needed);
}

struct WidenCallsPass : tide::impl::WidenCallsPassBase<WidenCallsPass> {
  void runOnOperation() override {
    GraphOp graph = getOperation();
    std::optional<planning::Device> device = getCostModel(graph);
    if (!device || failed(requireValues(graph, getArgument())))
      return signalPassFailure();
    bool hasBuilt = false;
    for (CallOp call : graph.getOps<CallOp>()) {
      FormAttr form = call.describe().findForm(FormKind::Wide);
      if (!form || !canWiden(call, form))
        continue;
      OpBuilder builder(call);
      Widened wide = widen(builder, call, form);
      hasBuilt = true;
      if (isBetter(wide, call, *device))
        for (auto [old, now] : llvm::zip_equal(call.getResults(), wide.results))
          replaceStorage(builder, old, now);
    }
    if (hasBuilt)
      eraseDeadOps(graph);
  }
};

} // namespace
