//===- Variants.cpp - The forms of a graph that the planner searches ------===//

#include "Variants.h"
#include "Remarks.h"
#include "Rewrite/Streaming/Long.h"
#include "Utils.h"
#include "lowtide/Dialect/Outcome.h"
#include "lowtide/Transforms/Passes.h"

#include "mlir/IR/Threading.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/Pass.h"
#include "llvm/Support/CrashRecoveryContext.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

std::string VariantKey::getName() const {
  if (alternative > 0)
    return "alternative " + std::to_string(alternative);
  std::string start = form == 0 ? "plain" : "form " + std::to_string(form);
  if (proposed.large == 0)
    return start;
  return (form == 0 ? "" : start + ", ") + "streamed above " + std::to_string(proposed.large) +
         (proposed.held == 0 ? "" : ", holding " + std::to_string(proposed.held));
}

Variant Variants::nest(GraphOp copy, const VariantKey &key) {
  copy->setDiscardableAttr(kVariantAttrName, StringAttr::get(copy.getContext(), key.getName()));
  original.getBody()->push_back(copy);
  // Running a pipeline would make this analysis manager, but threads must not race to do so.
  (void)analyses.nest(copy);
  return {copy, key};
}

LogicalResult Variants::run(ArrayRef<OpPassManager> pipelines, Variant &variant) {
  // A pass has state while it runs, so each run takes its own copy of the pipeline.
  return success(llvm::all_of(pipelines, [&](const OpPassManager &pipeline) {
    OpPassManager copy = pipeline;
    return succeeded(runner(copy, *variant.graph));
  }));
}

LogicalResult Variants::runOrDrop(Variant &variant, function_ref<LogicalResult()> work) {
  if (variant.key.proposed.large == 0)
    return work();
  Location loc = variant.graph->getLoc();
  std::string reason;
  bool works = false;
  {
    // Other variants are at work on other threads, and all share the context's handlers.
    ScopedDiagnosticHandler capture(loc.getContext(), [&, thread = llvm::get_threadid()](
                                                          Diagnostic &diagnostic) {
      if (llvm::get_threadid() != thread || diagnostic.getSeverity() != DiagnosticSeverity::Error)
        return failure();
      if (reason.empty())
        reason = diagnostic.str();
      return success();
    });
    if (!llvm::CrashRecoveryContext().RunSafely([&] { works = succeeded(work()); }))
      reason = "a pass crashed";
  }
  if (works)
    return success();
  variant.isDropped = true;
  withOutcome(emitWarning(loc), {Outcome::Kind::Fault})
      << "the plans that stream above " << variant.key.proposed.large
      << " elements are left out, by a fault of Lowtide's: " << reason;
  return failure();
}

bool Variants::removeDropped() {
  // A broken graph may not survive being erased, so it is leaked.
  size_t before = variants.size();
  for (Variant &variant : variants)
    if (variant.isDropped)
      variant.graph.release()->remove();
  llvm::erase_if(variants, [](const Variant &variant) { return variant.isDropped; });
  return variants.size() < before;
}

/// Runs `work` on all the variants side by side, and keeps those that it does not drop.
LogicalResult Variants::runOnEach(function_ref<LogicalResult(Variant &)> work) {
  LogicalResult result =
      failableParallelForEach(original.getContext(), variants, [&](Variant &variant) {
        return success(succeeded(runOrDrop(variant, [&] { return work(variant); })) ||
                       variant.isDropped);
      });
  removeDropped();
  return result;
}

LogicalResult Variants::stream(const VariantRecipe &recipe) {
  auto findLimit = [&](const Variant &variant) {
    return std::max(variant.key.proposed, recipe.limits);
  };
  for (Limits limit : llvm::map_range(variants, findLimit))
    if (auto [entry, isNew] = streaming.try_emplace(limit, GraphOp::getOperationName()); isNew)
      buildStreamingPhase(entry->second, limit);
  if (failed(runOnEach(
          [&](Variant &variant) { return run(streaming.at(findLimit(variant)), variant); })))
    return failure();
  auto repeats = std::ranges::unique(variants, {}, [](const Variant &variant) {
    SmallVector<uint64_t> tiles = {variant.key.form};
    variant.graph.get().walk(
        [&](StreamOp op) { tiles.append({op.getTile(), op.getDims().size()}); });
    return tiles;
  });
  variants.erase(repeats.begin(), repeats.end());
  return success();
}

LogicalResult Variants::addAlternativesAndVerify(ArrayRef<OpPassManager> alternatives) {
  for (size_t number = 1; number <= alternatives.size(); ++number)
    variants.insert(variants.begin() + number,
                    nest(variants.front().graph->clone(), {.alternative = number}));
  SmallVector<bool> isUnchanged(alternatives.size() + 1, false);
  if (failed(runOnEach([&](Variant &variant) {
        size_t number = &variant - variants.begin();
        if (number == 0 || number > alternatives.size())
          return verify(*variant.graph);
        OperationFingerPrint before(*variant.graph);
        if (failed(run(alternatives[number - 1], variant)))
          return failure();
        isUnchanged[number] = OperationFingerPrint(*variant.graph) == before;
        return isUnchanged[number] ? success() : verify(*variant.graph);
      })))
    return failure();
  for (size_t number = alternatives.size(); number > 0; --number)
    if (isUnchanged[number])
      variants.erase(variants.begin() + number);
  return success();
}

/// The original's own variants come first, and its plain one is the very first.
LogicalResult Variants::addForms(const VariantRecipe &recipe) {
  // All copies are made before any is nested, or the later ones would contain the earlier.
  SmallVector<GraphOp> copies(recipe.forms.size() + 1);
  std::ranges::generate(copies, [&] { return original.clone(); });
  for (auto [form, copy] : llvm::enumerate(copies)) {
    Variant whole = nest(copy, {form});
    if (form > 0) {
      OperationFingerPrint before(copy);
      if (failed(run(recipe.forms[form - 1], whole)))
        return failure();
      if (OperationFingerPrint(copy) == before)
        continue;
    }
    variants.push_back(std::move(whole));
    if (recipe.preparation.empty() || recipe.limits.large >= 0)
      continue;
    for (Limits limits : proposeVariants(copy))
      variants.push_back(nest(copy.clone(), {form, limits}));
  }
  return success();
}

LogicalResult Variants::prepare(const VariantRecipe &recipe) {
  if (!recipe.preparation.empty() && failed(stream(recipe)))
    return failure();
  return runOnEach([&](Variant &variant) {
    if (failed(run(recipe.preparation, variant)) ||
        failed(requireFused(*variant.graph, "tide-rematerialize")))
      return failure();
    // A plan that streams is short of memory, so it takes every alternative.
    return variant.key.proposed.large == 0 ? success() : run(recipe.alternatives, variant);
  });
}

LogicalResult Variants::make(const VariantRecipe &recipe) {
  clear();
  return success(succeeded(addForms(recipe)) && succeeded(prepare(recipe)) &&
                 succeeded(addAlternativesAndVerify(recipe.alternatives)));
}

Variant *Variants::remake(const VariantRecipe &recipe, const VariantKey &key) {
  clear();
  if (key.form > recipe.forms.size() || key.alternative > recipe.alternatives.size())
    return nullptr;
  variants.push_back(nest(original.clone(), key));
  auto runOne = [&](ArrayRef<OpPassManager> pipelines, size_t number) {
    return number == 0 || succeeded(run(pipelines[number - 1], variants.front()));
  };
  bool isMade = runOne(recipe.forms, key.form) && succeeded(prepare(recipe)) && !variants.empty() &&
                runOne(recipe.alternatives, key.alternative);
  return isMade ? &variants.front() : nullptr;
}

void Variants::clear() {
  removeDropped();
  variants.clear();
}

void Variants::replaceOriginalBy(Variant &winner) {
  OwningOpRef<GraphOp> plan = std::move(winner.graph);
  plan.get()->remove();
  clear();
  original.getProperties() = plan->getProperties();
  original.getRegion().takeBody(plan->getRegion());
}
