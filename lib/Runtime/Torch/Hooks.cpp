//===- Hooks.cpp - The hooks that a backward will call --------------------===//

#include "Hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_hook.h>

namespace autograd = torch::autograd;
namespace py = pybind11;

/// PyTorch does not export these types, so they are told by their names.
template <typename Python, typename Hook>
static bool appendIfOf(const char *name, const Hook &hook, py::list &found) {
  if (!std::string_view(typeid(hook).name()).ends_with(name))
    return false;
  for (auto entry : py::reinterpret_borrow<py::dict>(static_cast<const Python &>(hook).dict))
    found.append(entry.second);
  return true;
}

static void appendHooks(autograd::Node &node, py::list &found) {
  bool areKnown = node.retains_grad_hooks().empty();
  for (const auto &hook : node.tensor_pre_hooks())
    areKnown &=
        appendIfOf<autograd::PyFunctionTensorPreHook>("PyFunctionTensorPreHookE", *hook, found);
  for (const auto &hook : node.pre_hooks())
    areKnown &= appendIfOf<autograd::PyFunctionPreHook>("PyFunctionPreHookE", *hook, found);
  for (const auto &hook : node.post_hooks())
    areKnown &= appendIfOf<autograd::PyFunctionPostHook>("PyFunctionPostHookE", *hook, found);
  if (const auto &hook = node.tensor_post_acc_grad_hooks())
    areKnown &= appendIfOf<autograd::PyFunctionTensorPostAccGradHooks>(
        "PyFunctionTensorPostAccGradHooksE", *hook, found);
  if (!areKnown)
    found.append(py::none());
}

py::list lowtide::runtime::listHooks(const at::Tensor &root) {
  py::list found;
  std::vector<autograd::Node *> pending = {root.grad_fn().get()};
  std::unordered_set<autograd::Node *> seen = {nullptr};
  while (!pending.empty()) {
    autograd::Node *node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second)
      continue;
    appendHooks(*node, found);
    for (const autograd::Edge &edge : node->next_edges())
      pending.push_back(edge.function.get());
  }
  return found;
}
