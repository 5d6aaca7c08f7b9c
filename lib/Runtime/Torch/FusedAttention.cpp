//===- FusedAttention.cpp - PyTorch's fused attention as an Attention -----===//

#include "OneDnn.h"
#include "Products.h"
#include "Tensors.h"

#include <ATen/ExpandUtils.h>
#include <ATen/record_function.h>

using namespace lowtide::runtime;

namespace {

/// The tensors of a call, each of batch, heads, positions and perhaps features.
struct Operands {
  at::Tensor query, key, value, mask, output, logSums, tangent;
  std::array<at::Tensor, 3> results;
  float scale;
  bool isCausal;
  int64_t firstQuery;
};

/// The heads of one sample, from `head` on.
template <typename Element>
Matrices<Element> getHeads(const at::Tensor &tensor, int64_t sample, int64_t head) {
  if (!tensor.defined())
    return {};
  int64_t offset = sample * tensor.stride(0) + head * tensor.stride(1);
  return {static_cast<Element *>(tensor.data_ptr()) + offset, tensor.stride(2), 1,
          tensor.stride(1)};
}

/// Whether each tensor is absent, or has that type and those sizes, and its features side by side.
bool haveRows(std::initializer_list<at::Tensor> tensors, at::ScalarType type,
              at::IntArrayRef sizes) {
  return std::ranges::all_of(tensors, [&](const at::Tensor &tensor) {
    return !tensor.defined() ||
           (tensor.is_cpu() && tensor.scalar_type() == type && tensor.sizes() == sizes &&
            (tensor.dim() == 3 || tensor.stride(3) == 1));
  });
}

template <typename Element>
void attend(const Operands &given, Host &host) {
  int64_t groups = given.key.size(1), heads = given.query.size(1) / groups;
  auto ofKeys = [&](const at::Tensor &tensor, int64_t group) {
    return getHeads<Element>(tensor, group / groups, group % groups);
  };
  auto ofQueries = [&](const at::Tensor &tensor, int64_t group) {
    return getHeads<Element>(tensor, group / groups, group % groups * heads);
  };
  auto describe = [&](int64_t group) {
    return Attention<Element>{
        &multiplyBlocks<Element>,
        heads,
        given.query.size(2),
        given.key.size(2),
        given.key.size(3),
        given.scale,
        given.isCausal,
        given.firstQuery,
        ofQueries(given.query, group).read(),
        ofKeys(given.key, group).read(),
        ofKeys(given.value, group).read(),
        ofQueries(given.mask, group).read(),
        ofQueries(given.output, group),
        getHeads<float>(given.logSums, group / groups, group % groups * heads)};
  };
  // Heads that share their keys add to one gradient, so they are one task in backward.
  int64_t each = given.tangent.defined() ? 1 : describe(0).countTasks();
  auto run = [&](int64_t begin, int64_t end) {
    const auto &[query, key, value] = given.results;
    for (int64_t task = begin; task < end; ++task) {
      if (given.tangent.defined())
        describe(task).backward(ofQueries(given.tangent, task).read(),
                                {ofQueries(query, task), ofKeys(key, task), ofKeys(value, task)});
      else
        describe(task / each).forward(task % each);
    }
  };
  int64_t tasks = given.key.size(0) * groups * each;
  host.parallelFor(tasks, given.query.numel() * given.key.size(2) >= kLeastShared ? 1 : tasks, run);
}

} // namespace

bool lowtide::runtime::tryAttention(const Call &call, torch::jit::Stack &stack, const Frame &frame,
                                    Host &host) {
  // A piece of causal attention must run as the whole does, or outputs would depend on the plan.
  bool isPiece = call.name == "lowtide::flash_attention_for_cpu_piece" ||
                 call.name == "lowtide::flash_attention_for_cpu_backward_piece";
  bool isWhole = call.name == "aten::_scaled_dot_product_flash_attention_for_cpu" ||
                 call.name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward";
  if (!(isPiece || isWhole) || !prefersOneDnn())
    return false;
  bool isBackward = call.name.find("backward") != std::string::npos;
  // Backward takes the tangent ahead of query, key and value, and forward's results after them.
  std::span operands = std::span(stack).subspan(isBackward ? 1 : 0);
  // Dropout, causality, the mask, the scale, and the position of a piece.
  std::span settings = std::span(stack).last(isPiece ? 5 : 4);
  Operands given{operands[0].toTensor(), operands[1].toTensor(), operands[2].toTensor()};
  auto &[query, key, value, mask, output, logSums, tangent, results, scale, isCausal, firstQuery] =
      given;
  at::ScalarType type = query.scalar_type();
  bool isOwnType = type == at::kFloat || type == at::kBFloat16;
  if (settings[0].toDouble() != 0 || !isOwnType || query.dim() != 4 || key.dim() != 4 ||
      query.numel() == 0 || key.numel() == 0 || query.size(1) % key.size(1) != 0)
    return false;
  int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2),
          width = query.size(3);
  std::array scoreSizes{batch, heads, queries, key.size(2)};
  if (!settings[2].isNone()) {
    if (!at::is_expandable_to(settings[2].toTensor().sizes(), scoreSizes))
      return false;
    mask = settings[2].toTensor().expand(scoreSizes);
  }
  isCausal = isPiece || settings[1].toBool();
  firstQuery = isPiece ? settings[4].toInt() : 0;
  scale = static_cast<float>(settings[3].toOptional<double>().value_or(1 / std::sqrt(width)));

  for (size_t position = 0; position < std::min(call.results.size(), results.size()); ++position)
    if (int32_t tensor = call.results[position]; tensor >= 0)
      results[position] =
          allocateLike(frame.getProgram().tensors[tensor], frame.getBinding(), at::kCPU);
  output = isBackward ? operands[3].toTensor() : results[0];
  logSums = isBackward ? operands[4].toTensor() : results[1];
  tangent = isBackward ? stack[0].toTensor() : at::Tensor();
  if (!haveRows({query, output, results[0], tangent}, type, query.sizes()) ||
      !haveRows({key, value, results[2], isBackward ? results[1] : key}, type,
                {batch, key.size(1), key.size(2), width}) ||
      !haveRows({logSums}, at::kFloat, {batch, heads, queries}) ||
      !haveRows({mask}, type, scoreSizes))
    return false;
  RECORD_FUNCTION(call.name, stack);
  (type == at::kFloat ? attend<float> : attend<uint16_t>)(given, host);
  stack.assign(results.begin(), results.end());
  return true;
}
