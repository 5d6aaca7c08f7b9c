//===- Upgrade.cpp - Read the graph files of earlier releases -------------===//
//
// Version 1 had no rules. It spread the same facts over six attributes of a
// call, and left the rest to be told from the callee's name.
//
//===----------------------------------------------------------------------===//

#include "Upgrade.h"
#include "lowtide/Dialect/Tide.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

namespace {

constexpr StringRef kRates[] = {"", "convolution_flops", "attention_flops", "tf32_flops",
                                "scalar_ops"};

class CallUpgrade {
public:
  explicit CallUpgrade(CallOp call) : call(call), builder(call.getContext()) {}

  LogicalResult run() {
    auto adding = take<StringAttr>("adding");
    auto dense = take<DenseI32ArrayAttr>("dense");
    auto rate = take<StringAttr>("rate");
    SmallVector<FactorAttr> factors = takeFactors();
    CallKind kind = findKind(rate ? rate.getValue() : "", adding != nullptr);
    if (!wrong.empty())
      return call.emitOpError("has an invalid `") << wrong << "` for version 1";
    SmallVector<DenseI32ArrayAttr> linear;
    for (int32_t operand = 0; adding && std::cmp_less(operand, call->getNumOperands()); ++operand)
      if (isa<TensorType>(call->getOperand(operand).getType()))
        linear.push_back(builder.getDenseI32ArrayAttr(operand));
    CallTraits traits = kind == CallKind::Other ? CallTraits::None : findTraits();
    if (rate && rate == "tf32_flops")
      traits = traits | CallTraits::Tf32;
    auto rule = RuleAttr::get(call.getContext(), kind, traits, factors, linear, dense, adding);
    if (!call.getRule() && rule != call.describe())
      call.setRuleAttr(rule);
    return success();
  }

private:
  template <typename Kind>
  Kind take(StringRef name) {
    Attribute given = call->removeDiscardableAttr(name);
    if (given && !isa<Kind>(given))
      wrong = name;
    return dyn_cast_or_null<Kind>(given);
  }

  /// A piece belonged to the last loop.
  SmallVector<FactorAttr> takeFactors() {
    auto loops = take<ArrayAttr>("loops"), fixed = take<ArrayAttr>("fixed_workspace");
    auto piece = take<PieceAttr>("piece");
    size_t count = loops ? loops.size() : 0;
    if (loops && !llvm::all_of(loops, llvm::IsaPred<DenseI32ArrayAttr>))
      wrong = "loops";
    if (fixed && (fixed.size() != count || !llvm::all_of(fixed, llvm::IsaPred<SizeAttr>)))
      wrong = "fixed_workspace";
    if (piece && count == 0)
      wrong = "piece";
    SmallVector<FactorAttr> factors;
    for (unsigned loop = 0; wrong.empty() && loop < count; ++loop) {
      auto dims = cast<DenseI32ArrayAttr>(loops[loop]);
      bool sums = llvm::is_contained(dims.asArrayRef().take_back(call.getNumResults()), -1);
      FactorKind kind = sums ? FactorKind::Reduced : FactorKind::Parallel;
      bool isWindow = piece && loop + 1 == count;
      factors.push_back(FactorAttr::get(call.getContext(), isWindow ? FactorKind::Window : kind,
                                        dims, fixed ? cast<SizeAttr>(fixed[loop]) : SizeAttr(),
                                        isWindow ? piece : PieceAttr()));
    }
    return factors;
  }

  CallKind findKind(StringRef rate, bool adds) {
    if (!llvm::is_contained(kRates, rate))
      wrong = "rate";
    if (rate == "attention_flops")
      return CallKind::Attention;
    if (rate == "convolution_flops" || call.getCallee().starts_with("aten::convolution"))
      return CallKind::Convolution;
    bool isProduct = adds || (call.getFlopsAttr() && rate != "scalar_ops");
    return isProduct ? CallKind::Product : CallKind::Other;
  }

  CallTraits findTraits() {
    StringRef name = call.getCallee();
    CallTraits phase = name.ends_with("_backward") ? CallTraits::Backward : CallTraits::None;
    if (!name.consume_front("aten::_scaled_dot_product_") && !name.consume_front("lowtide::"))
      return phase;
    return phase | llvm::StringSwitch<CallTraits>(name)
                       .StartsWith("flash", CallTraits::Flash)
                       .StartsWith("efficient", CallTraits::Efficient)
                       .StartsWith("cudnn", CallTraits::Cudnn)
                       .Default(CallTraits::None);
  }

  CallOp call;
  Builder builder;
  StringRef wrong; // An attribute that version 1 did not allow in this form.
};

} // namespace

LogicalResult tide::upgradeFromVersion1(Block &body) {
  // A call in the generic form may lack even a callee, which the verifier will say.
  return success(llvm::all_of(body.getOps<CallOp>(), [](CallOp call) {
    return !call.getCalleeAttr() || succeeded(CallUpgrade(call).run());
  }));
}
