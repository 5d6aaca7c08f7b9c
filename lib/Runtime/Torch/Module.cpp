//===- Module.cpp - The Python extension ----------------------------------===//

#include "Autograd.h"
#include "Gauge.h"
#include "Hooks.h"
#include "OneDnn.h"
#include "Pinned.h"
#include "lowtide/Planning/Arena.h"
#include "lowtide/Planning/Budget.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

using namespace lowtide::runtime;
namespace py = pybind11;

/// What is no tensor becomes an undefined one.
static std::vector<at::Tensor> listTensors(const py::list &list) {
  std::vector<at::Tensor> tensors;
  py::object tensorType = py::module_::import("torch").attr("Tensor");
  for (py::handle item : list)
    tensors.push_back(py::isinstance(item, tensorType) ? item.cast<at::Tensor>() : at::Tensor());
  return tensors;
}

/// Empties `list`, so that the executor's references are the last ones.
static std::vector<at::Tensor> take(py::list &list) {
  std::vector<at::Tensor> tensors = listTensors(list);
  list.attr("clear")();
  return tensors;
}

static bool savesOutputs(const LoadedProgram &program) {
  std::vector<bool> held = program.returned;
  for (const Instruction &step : program.getProgram().instructions) {
    if (step.opcode == Instruction::Opcode::Pause)
      break;
    if (step.opcode == Instruction::Opcode::Release)
      held[step.subject] = false;
  }
  return std::ranges::find(held, true) != held.end();
}

/// Whether the size of any tensor depends on the last of the program's symbols.
static bool usesLastSymbol(const LoadedProgram &loaded) {
  const Program &program = loaded.getProgram();
  return std::ranges::any_of(program.tensors, [&](const auto &tensor) {
    return std::ranges::any_of(tensor.sizes, [&](const lowtide::Size &size) {
      return size.getNumSymbols() == program.bounds.size();
    });
  });
}

/// The position of the peak and the time that a valid `budget` picks from a frontier.
static ptrdiff_t pickPoint(const std::vector<std::pair<int64_t, double>> &points,
                           std::string_view budget, int64_t eagerPeak, double eagerSeconds) {
  using namespace lowtide::planning;
  Frontier frontier;
  for (auto [peakBytes, seconds] : points)
    frontier.push_back({.peakBytes = peakBytes, .seconds = seconds});
  std::optional<Budget> parsed = Budget::parse(budget);
  if (!parsed || frontier.empty())
    throw Error("picking a plan needs a frontier and a valid budget");
  return &pickSchedule(frontier, *parsed, {eagerPeak, eagerSeconds}) - frontier.data();
}

PYBIND11_MODULE(_runtime, module) {
  module.def("choose_own_products", &chooseOneDnn);
  module.def("has_own_products", &prefersOneDnn);
  py::enum_<Axis>(module, "Axis")
      .value("NONE", Axis::None)
      .value("STACK", Axis::Stack)
      .value("ROWS", Axis::Rows)
      .value("DEPTH", Axis::Depth);
  module.def("multiply", &multiply, py::call_guard<py::gil_scoped_release>());
  module.def("list_hooks", &listHooks);

  // Python divides one budget among several graphs, and must do so by the planner's own rules.
  module.attr("LEAN_SLOWDOWN") = lowtide::planning::kLeanSlowdown;
  module.def("pick_point", &pickPoint);
  module.def("slack_while_paused", &lowtide::planning::getSlackWhilePaused);

  py::class_<Summary>(module, "Summary")
      .def_readonly("peak_bytes", &Summary::peakBytes)
      .def_readonly("arena_bytes", &Summary::arenaBytes)
      .def_readonly("input_bytes", &Summary::inputBytes)
      .def_readonly("placed_bytes", &Summary::placedBytes)
      .def_readonly("adopted_bytes", &Summary::adoptedBytes)
      .def_readonly("host_bytes", &Summary::hostBytes)
      .def_readonly("seconds", &Summary::seconds)
      .def_readonly("frontier_bytes", &Summary::frontierBytes)
      .def_readonly("eager_seconds", &Summary::eagerSeconds)
      .def_readonly("frontier_saved", &Summary::frontierSaved)
      .def_readonly("frontier_seconds", &Summary::frontierSeconds);

  py::class_<Shortage, std::shared_ptr<Shortage>>(module, "Shortage")
      .def(py::init<>())
      .def_property_readonly("bytes", [](const Shortage &self) { return self.bytes.load(); })
      .def_property_readonly("has_failed",
                             [](const Shortage &self) { return self.hasFailed.load(); })
      .def_property_readonly("can_restart",
                             [](const Shortage &self) { return self.canRestart.load(); });

  py::class_<Limit, std::shared_ptr<Limit>>(module, "Limit")
      .def(py::init<int64_t, bool, decltype(Limit::report)>(), py::arg("bytes"),
           py::arg("keeps_gradients"), py::arg("report"));

  py::class_<Meter>(module, "Meter")
      .def_property_readonly("peak", &Meter::getPeak)
      .def_property_readonly("held", &Meter::getHeld)
      .def("reset", &Meter::reset);
  module.def("with_meter", [](at::Device device, const py::function &work) {
    Meter meter(device.type());
    return work(py::cast(meter, py::return_value_policy::reference));
  });

  py::class_<Gauge>(module, "Gauge")
      .def(py::init<>())
      .def("adopt", &Gauge::adopt)
      .def_property_readonly("peak", &Gauge::getPeak)
      .def_property_readonly("held", &Gauge::getHeld);

  py::class_<Link::Transfer, std::shared_ptr<Link::Transfer>> transfer(module, "Transfer");
  py::class_<TensorLink>(module, "Link")
      .def(py::init<std::string, at::Device>())
      .def("pin", &TensorLink::pin)
      .def("start", &TensorLink::start)
      .def("wait", &TensorLink::wait);

  py::class_<FetchedValues, std::shared_ptr<FetchedValues>>(module, "FetchedValues")
      .def(py::init<std::set<uint32_t>>());

  py::class_<CallOptions>(module, "CallOptions")
      .def(py::init<std::vector<int64_t>, at::Device, std::optional<at::Tensor>, bool, Recorder>(),
           py::arg("symbols"), py::arg("device"), py::arg("seed"), py::arg("checking"),
           py::arg("recorder").none())
      .def_readwrite("shortage", &CallOptions::shortage)
      .def_readwrite("limit", &CallOptions::limit)
      .def_readwrite("fetched", &CallOptions::fetched);

  // Each takes a lock that backward may hold while it calls a hook in Python.
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<Pause, std::shared_ptr<Pause>>(module, "Pause")
      .def(py::init<>())
      .def("is_held", &Pause::isHeld, Unlocked())
      .def("is_awaited", &Pause::isAwaited, Unlocked())
      .def("list_kept_outputs", &Pause::listKeptOutputs, Unlocked())
      .def("evict", &Pause::evict, Unlocked())
      .def("find_input", &Pause::findInput, Unlocked());

  py::class_<WeakTensors>(module, "WeakTensors")
      .def(py::init([](const py::list &values) { return WeakTensors(listTensors(values)); }))
      .def("find", &WeakTensors::find)
      .def("imitate", &WeakTensors::imitate)
      .def("requires_grad", &WeakTensors::requiresGrad)
      .def("find_same", &WeakTensors::findSame);

  py::class_<Unsaved>(module, "Unsaved")
      .def(py::init<std::vector<uint32_t>, std::vector<uint32_t>,
                    std::function<std::string(uint32_t)>>());

  std::ignore = py::class_<Run, std::shared_ptr<Run>>(module, "Run");
  py::class_<Differentiation>(module, "Differentiation")
      .def(py::init<>())
      .def_readwrite("outputs", &Differentiation::outputs)
      .def_readwrite("reached", &Differentiation::reached)
      .def_readwrite("weights", &Differentiation::weights)
      .def_readwrite("is_checkpointed", &Differentiation::isCheckpointed)
      .def_readwrite("spends_state", &Differentiation::spendsState)
      .def_readwrite("unsaved", &Differentiation::unsaved)
      .def_readwrite("observe", &Differentiation::observe)
      .def_readwrite("prepare", &Differentiation::prepare)
      .def_readwrite("replay", &Differentiation::replay)
      .def_readwrite("pause", &Differentiation::pause)
      .def("set_rerun",
           [](Differentiation &self, decltype(Differentiation::rerun) rerun, py::list inputs) {
             self.rerun = std::move(rerun);
             self.rerunInputs = take(inputs);
           });

  using Pointer = std::shared_ptr<LoadedProgram>;
  py::class_<LoadedProgram, Pointer>(module, "Program")
      .def(py::init<std::string_view, std::string>())
      .def_property_readonly("summary",
                             [](const Pointer &self) { return self->getProgram().summary; })
      .def_property_readonly("uses_seed",
                             [](const Pointer &self) { return self->getProgram().usesSeed; })
      .def_property_readonly("num_loops", [](const Pointer &self) { return self->bodies.size(); })
      .def_property_readonly("uses_last_symbol", &usesLastSymbol)
      .def_property_readonly("saves_outputs", savesOutputs)
      .def("forward", torch::wrap_pybind_function([](const Pointer &self, py::list inputs,
                                                     const CallOptions &options,
                                                     Differentiation &differentiation) {
             std::vector<at::Tensor> tensors = take(inputs);
             py::gil_scoped_release unlocked;
             return runForward(self, std::move(tensors), options, std::move(differentiation));
           }))
      .def("start", torch::wrap_pybind_function(
                        [](const Pointer &self, py::list inputs, const CallOptions &options) {
                          std::vector<at::Tensor> tensors = take(inputs);
                          py::gil_scoped_release unlocked;
                          Frame frame = runFirstStage(*self, std::move(tensors), options).first;
                          return std::make_shared<Run>(self, options, std::move(frame));
                        }));
}
