//===- Autograd.cpp - A program as nodes of PyTorch's autograd graph ------===//
//
//   output 0 -> gate --+--> delivery -> gradients of stage 0
//                      +--> delivery -> gradients of stage 1
//   output 1 -> gate --+--> delivery -> those of stage 1 that output 1 reaches
//
// A gate keeps its output's tangent. A delivery runs backward as far as its own
// gradients, so hooks fire and gradients accumulate as backward goes. There is
// a path from an output to an input only where eager has one, so the engine
// leaves alone what only an unused output reaches.
//
// The engine runs the newest of its ready nodes first. So deliveries are made
// last stage first, and gates after them. Only the memory depends on that order.
//
// Under create_graph=True the gradients need a history, which no program leaves.
// The same nodes then hand over those of a replay of the call in eager PyTorch.
//
//===----------------------------------------------------------------------===//

#include "Autograd.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <functional>

using namespace lowtide;
using namespace lowtide::runtime;
namespace autograd = torch::autograd;

namespace {

/// PyTorch has held its nodes by two kinds of pointer over the years.
using NodePointer = decltype(autograd::Edge::function);

template <typename Node, typename Pointer = NodePointer, typename... Args>
Pointer makeNode(Args &&...args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>)
    return std::make_shared<Node>(std::forward<Args>(args)...);
  else
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
}

bool willRun(const autograd::Node *node) {
  auto *key = const_cast<autograd::Node *>(node);
  const auto *plan = autograd::get_current_graph_task_exec_info();
  if (plan->empty())
    return autograd::get_current_graph_task_nodes_in_graph()->contains(key);
  auto found = plan->find(key);
  return found != plan->end() && found->second.needed_;
}

/// What the nodes of one call share.
class Junction : public PausedCall {
public:
  using PausedCall::PausedCall;

  void receive(const autograd::Node *gate, uint32_t output, at::Tensor tangent) {
    Pass &pass = findPass();
    pass.passed.insert(gate);
    if (tangent.defined()) {
      pass.tangents[output] = std::move(tangent);
      pass.run.reset();
    }
  }

  /// Notes where the history of an input goes on, for a replay.
  void offer(uint32_t input, const autograd::Edge &edge, bool isWanted) {
    Pass &pass = findPass();
    pass.edges[input] = edge;
    if (isWanted)
      pass.wanted.insert(input);
  }

  /// A gate on which these inputs do not depend may be late, if another thread of the engine feeds
  /// it. Then they get a backward of their own, which leaves the state for the others.
  autograd::variable_list deliver(const std::vector<uint32_t> &inputs) {
    Pass &pass = findPass();
    if (!pass.run && !pass.tangents.empty() && at::GradMode::is_enabled()) {
      pass.run =
          replay(pass.tangents, pass.wanted, std::bind_front(connect, std::as_const(pass.edges)));
    } else if (!pass.run && !pass.tangents.empty()) {
      SavedState::Taken &taken = pass.taken ? *pass.taken : pass.taken.emplace(take());
      pass.run = isWaiting(pass)
                     ? std::make_shared<Run>(start(taken, pass.tangents, false)->finish())
                     : start(std::move(taken), std::exchange(pass.tangents, {}), true);
    }
    return pass.run ? pass.run->takeGradients(inputs) : autograd::variable_list(inputs.size());
  }

private:
  /// One backward through the call.
  struct Pass {
    std::set<const autograd::Node *> passed;
    TensorMap tangents;
    std::optional<SavedState::Taken> taken;
    std::shared_ptr<Run> run;
    std::map<uint32_t, autograd::Edge> edges;
    std::set<uint32_t> wanted;
  };

  static at::Tensor connect(const std::map<uint32_t, autograd::Edge> &edges, uint32_t input,
                            const at::Tensor &values) {
    at::Tensor tensor = values.tensor_data();
    if (auto found = edges.find(input); found != edges.end())
      autograd::impl::set_gradient_edge(tensor, found->second);
    return tensor;
  }

  Pass &findPass() {
    std::scoped_lock lock(mutex);
    std::erase_if(passes, [](const auto &entry) { return entry.second.expired(); });
    std::weak_ptr<Pass> &known = passes[autograd::get_current_graph_task_id()];
    std::shared_ptr<Pass> pass = known.lock();
    if (!pass) {
      known = pass = std::make_shared<Pass>();
      // So the pass lasts as long as this backward, whether that ends or fails.
      autograd::Engine::get_default_engine().queue_callback([pass] {});
    }
    return *pass;
  }

  bool isWaiting(const Pass &pass) const {
    return getSaved().hasGate(
        [&](const autograd::Node *gate) { return !pass.passed.contains(gate) && willRun(gate); });
  }

  std::mutex mutex;
  std::map<int, std::weak_ptr<Pass>> passes; // By the engine's task.
};

class CallNode : public autograd::Node {
public:
  CallNode(std::shared_ptr<Junction> junction, autograd::edge_list edges)
      : Node(std::move(edges)), junction(std::move(junction)) {}

  std::string name() const override { return "LowtideBackward"; }

protected:
  std::shared_ptr<Junction> junction;
};

class Delivery final : public CallNode {
public:
  Delivery(std::shared_ptr<Junction> shared, autograd::edge_list edges,
           std::vector<uint32_t> inputs)
      : CallNode(std::move(shared), std::move(edges)), inputs(std::move(inputs)) {}

  void offerInputs() const {
    for (size_t position = 0; position < inputs.size(); ++position)
      if (const autograd::Edge &edge = next_edge(position); edge.is_valid())
        junction->offer(inputs[position], edge, task_should_compute_output(position));
  }

private:
  autograd::variable_list apply(autograd::variable_list &&) override {
    return junction->deliver(inputs);
  }

  std::vector<uint32_t> inputs;
};

class Gate final : public CallNode {
public:
  Gate(std::shared_ptr<Junction> shared, autograd::edge_list edges, uint32_t output)
      : CallNode(std::move(shared), std::move(edges)), output(output) {
    junction->getSaved().addGate(this);
  }

  ~Gate() override { junction->getSaved().removeGate(this); }

private:
  autograd::variable_list apply(autograd::variable_list &&given) override {
    if (at::GradMode::is_enabled())
      for (const autograd::Edge &edge : next_edges())
        static_cast<const Delivery &>(*edge.function).offerInputs();
    junction->receive(this, output, std::move(given[0]));
    return autograd::variable_list(num_outputs());
  }

  uint32_t output;
};

} // namespace

/// The edges of each output's gate. Inputs that the program gives no gradient, and only a rerun
/// may, come after its last stage.
static std::map<uint32_t, autograd::edge_list>
makeDeliveries(const std::shared_ptr<Junction> &junction, const LoadedProgram &program,
               const decltype(Differentiation::reached) &reached,
               std::map<uint32_t, autograd::Edge> edges, at::Device device) {
  std::map<std::pair<size_t, size_t>, std::vector<uint32_t>, std::greater<>> byStageAndKind;
  for (size_t kind = 0; kind < reached.size(); ++kind) {
    for (uint32_t input : reached[kind].second) {
      auto found = program.stageOfGradient.find(input);
      size_t stage = found == program.stageOfGradient.end() ? program.stages.size() : found->second;
      byStageAndKind[{stage, kind}].push_back(input);
    }
  }
  // The engine picks a node's thread and CUDA stream by the device of what it takes.
  at::Tensor token = at::empty({0}, device);
  std::map<uint32_t, autograd::edge_list> ofGates;
  for (auto &[place, inputs] : byStageAndKind) {
    autograd::edge_list own;
    for (uint32_t input : inputs)
      own.push_back(std::move(edges[input]));
    NodePointer delivery = makeNode<Delivery>(junction, std::move(own), std::move(inputs));
    delivery->add_input_metadata(token);
    for (uint32_t output : reached[place.second].first)
      ofGates[output].emplace_back(delivery, 0);
  }
  return ofGates;
}

std::vector<at::Tensor> runtime::runForward(const std::shared_ptr<const LoadedProgram> &program,
                                            std::vector<at::Tensor> inputs,
                                            const CallOptions &options,
                                            Differentiation differentiation) {
  auto reached = std::move(differentiation.reached);
  std::map<uint32_t, autograd::Edge> edges;
  for (const auto &kind : reached)
    for (uint32_t input : kind.second)
      edges[input] = autograd::impl::gradient_edge(inputs.at(input));
  // An alias keeps the old values if the caller assigns to `.data`, as an averaged teacher's does.
  for (uint32_t input : differentiation.unsaved.inputs)
    for (std::vector<at::Tensor> *list : {&inputs, &differentiation.rerunInputs})
      if (input < list->size() && !edges.contains(input))
        (*list)[input] = (*list)[input].tensor_data();
  auto [frame, delivered] = runFirstStage(*program, std::move(inputs), options);
  std::vector<at::Tensor> outputs;
  for (auto &entry : delivered)
    outputs.push_back(std::move(entry.second));
  std::vector<uint32_t> differentiable = std::move(differentiation.outputs);
  if (differentiable.empty())
    return outputs;

  auto junction = std::make_shared<Junction>(program, std::move(frame), options,
                                             std::move(differentiation), outputs);
  auto ofGates = makeDeliveries(junction, *program, reached, std::move(edges), options.device);
  for (uint32_t output : differentiable)
    autograd::set_history(outputs.at(output),
                          makeNode<Gate>(junction, std::move(ofGates[output]), output));
  return outputs;
}
