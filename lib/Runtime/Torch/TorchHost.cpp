//===- TorchHost.cpp - Run a program on PyTorch's allocator and threads ---===//

#include "TorchHost.h"
#include "Pinned.h"
#include "Products.h"
#include "Segments.h"
#include "Spill.h"
#include "Unsaved.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/stable/c/shim.h>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

/// Finds the blocks that kernels touch, and those that only library calls do.
static void classifyBlocks(LoadedProgram &loaded) {
  const Program &program = loaded.getProgram();
  loaded.launched.resize(program.blocks.size());
  for (const Block &block : program.blocks)
    loaded.opaque.push_back(block.kind == Block::Kind::Adopted);
  for (uint32_t tensor = 0; tensor < program.tensors.size(); ++tensor)
    if (uint32_t block = getBlockOf(program, tensor);
        std::cmp_not_equal(loaded.wholeTensors[block], tensor))
      loaded.opaque[block] = false;
  for (const Loop &loop : program.loops)
    for (const Loop::Edge &edge : loop.edges)
      loaded.opaque[getBlockOf(program, edge.tensor)] = false;
  for (const Instruction &step : program.instructions) {
    if (step.opcode == Opcode::Output || step.opcode == Opcode::Gradient)
      loaded.opaque[getBlockOf(program, step.subject)] = false;
    if (step.opcode == Opcode::Gradient &&
        program.blocks[getBlockOf(program, step.subject)].kind == Block::Kind::Host)
      loaded.pinnedGradients.insert(getBlockOf(program, step.subject));
    if (step.opcode != Opcode::Launch && step.opcode != Opcode::Send &&
        step.opcode != Opcode::Fetch)
      continue;
    for (uint32_t buffer : step.operands) {
      loaded.launched[program.buffers[buffer].block] = true;
      loaded.opaque[program.buffers[buffer].block] = false;
    }
  }
}

static std::map<uint32_t, uint32_t> findFetchedInputs(const Program &program) {
  std::map<uint32_t, uint32_t> byBlock, byTarget;
  for (const Parameter &input : program.inputs)
    byBlock[getBlockOf(program, input.tensor)] = input.index;
  for (const Instruction &step : program.instructions)
    if (step.opcode == Opcode::Fetch)
      if (auto input = byBlock.find(program.buffers[step.operands[0]].block);
          input != byBlock.end())
        byTarget[step.subject] = input->second;
  return byTarget;
}

LoadedProgram::LoadedProgram(std::string_view bytes, const std::string &emulator)
    : LoadedProgram(std::make_shared<Executable>(readProgram(bytes), emulator)) {
  signature = std::hash<std::string_view>()(bytes);
}

LoadedProgram::LoadedProgram(std::shared_ptr<const Executable> loaded)
    : executable(std::move(loaded)) {
  const Program &program = getProgram();
  for (uint32_t loop = 0; loop < program.loops.size(); ++loop)
    bodies.push_back(
        std::make_unique<LoadedProgram>(std::make_shared<Executable>(executable, loop)));
  wholeTensors.resize(program.blocks.size(), -1);
  for (const Call &call : program.calls) {
    auto found = c10::Dispatcher::singleton().findSchema({call.name, call.overload});
    if (!found)
      throw Error("PyTorch has no operator " + call.name + " with overload \"" + call.overload +
                  '"');
    operators.push_back(*found);
    for (int32_t result : call.results)
      if (result >= 0 && !call.writesResults)
        wholeTensors[getBlockOf(program, result)] = result;
  }
  for (const Parameter &input : program.inputs)
    wholeTensors[getBlockOf(program, input.tensor)] = static_cast<int32_t>(input.tensor);
  classifyBlocks(*this);
  fetchedInputs = findFetchedInputs(program);
  for (const Call &call : program.calls)
    for (int32_t result : call.results)
      if (call.isPending && result >= 0 && !opaque[getBlockOf(program, result)])
        throw Error("the program uses a result of " + call.name + " before waiting for it");
  returned.resize(program.blocks.size());
  for (const Block &block : program.blocks)
    overwritten.push_back(block.kind == Block::Kind::Segment);
  for (const Instruction &step : program.instructions) {
    if (step.opcode == Opcode::Pause)
      stages.emplace_back();
    else if (step.opcode == Opcode::Output)
      returned[getBlockOf(program, step.subject)] = true;
    else if (step.opcode == Opcode::Gradient && !stages.empty())
      stages.back().push_back(step.operands[0]);
    else if (!stages.empty())
      for (uint32_t buffer : getBuffersWritten(program, step))
        overwritten[program.buffers[buffer].block] = true;
  }
  stages.pop_back();
  for (size_t stage = 0; stage < stages.size(); ++stage)
    for (uint32_t input : stages[stage])
      stageOfGradient[input] = stage;
}

std::shared_ptr<const Binding> LoadedProgram::bind(const std::vector<int64_t> &symbols) const {
  std::scoped_lock lock(mutex);
  if (!latest || latest->symbols != symbols)
    latest = std::make_shared<Binding>(getProgram(), symbols);
  return latest;
}

at::Tensor LoadedProgram::accept(at::Tensor given, uint32_t index, const Binding &binding,
                                 at::Device device, std::string_view what) const {
  const Tensor &expected = getProgram().tensors[index];
  uint32_t block = getBlockOf(getProgram(), index);
  if (opaque[block] && !hasShape(given, expected, binding))
    return given;
  if (launched[block] && given.device() != device)
    throw Error(c10::str(what, " is on ", given.device(), ", but was traced on ", device));
  bool needsVectors = launched[block] && getProgram().architecture != 0;
  return conform(std::move(given), expected, binding, what, needsVectors ? kVectorBytes : 1);
}

namespace {

/// What a call's arguments refer to.
struct Scope {
  at::Tensor getTensor(int64_t index) const {
    uint32_t block = getBlockOf(frame.getProgram(), index);
    const Memory &memory = frame.getBlock(block);
    return program.opaque[block] && memory.owner ? getOwner(memory) : lend(frame, index);
  }

  const LoadedProgram &program;
  Frame &frame;
  at::Device device;
};

c10::IValue convert(const Argument &argument, const c10::TypePtr &type, const Scope &scope);

c10::IValue convertString(const std::string &text, c10::TypeKind kind, at::Device device) {
  if (kind == c10::TypeKind::DeviceObjType)
    return text == "cuda" ? device : c10::Device(text);
  if (kind == c10::TypeKind::ScalarTypeType)
    return parseScalarType(text);
  if (kind == c10::TypeKind::LayoutType && text == "strided")
    return at::kStrided;
  if (kind != c10::TypeKind::MemoryFormatType)
    return text;
  static const std::map<std::string, at::MemoryFormat> kFormats = {
      {"contiguous_format", at::MemoryFormat::Contiguous},
      {"preserve_format", at::MemoryFormat::Preserve},
      {"channels_last", at::MemoryFormat::ChannelsLast},
      {"channels_last_3d", at::MemoryFormat::ChannelsLast3d}};
  return kFormats.at(text);
}

c10::IValue convertNumber(const at::Scalar &number, c10::TypeKind kind) {
  if (kind == c10::TypeKind::FloatType)
    return number.toDouble();
  if (kind == c10::TypeKind::BoolType)
    return number.toBool();
  if (kind != c10::TypeKind::TensorType)
    return number;
  // A Python number in the place of a tensor takes part in promotion as a number.
  at::Tensor wrapped = at::scalar_tensor(number, number.type());
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

c10::IValue convertList(const Argument &argument, const c10::TypePtr &type, const Scope &scope) {
  c10::TypePtr element = type->expectRef<c10::ListType>().getElementType();
  c10::impl::GenericList list(element->kind() == c10::TypeKind::SymIntType ? c10::IntType::get()
                                                                           : element);
  for (const Argument &item : argument.items)
    list.push_back(convert(item, element, scope));
  return list;
}

c10::IValue convert(const Argument &argument, const c10::TypePtr &type, const Scope &scope) {
  if (auto *optional = type->castRaw<c10::OptionalType>())
    return argument.kind == Argument::Kind::None
               ? c10::IValue()
               : convert(argument, optional->getElementType(), scope);
  switch (argument.kind) {
  case Argument::Kind::None:
    return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
  case Argument::Kind::Bool:
    return convertNumber(argument.integer != 0, type->kind());
  case Argument::Kind::Int:
    return convertNumber(scope.frame.getBinding()(argument.integer), type->kind());
  case Argument::Kind::Float:
    return convertNumber(argument.real, type->kind());
  case Argument::Kind::String:
    return convertString(argument.text, type->kind(), scope.device);
  case Argument::Kind::Tensor:
    if (type->kind() == c10::TypeKind::FloatType || type->kind() == c10::TypeKind::NumberType)
      return convertNumber(scope.getTensor(argument.integer.getConstant()).item(), type->kind());
    return scope.getTensor(argument.integer.getConstant());
  case Argument::Kind::List:
    break;
  }
  return convertList(argument, type, scope);
}

std::vector<at::Tensor> flatten(torch::jit::Stack stack) {
  std::vector<at::Tensor> tensors;
  for (c10::IValue &value : stack) {
    if (!value.isList()) {
      tensors.push_back(value.isTensor() ? std::move(value).toTensor() : at::Tensor());
      continue;
    }
    for (const c10::IValue &item : value.toListRef())
      tensors.push_back(item.isTensor() ? item.toTensor() : at::Tensor());
  }
  return tensors;
}

/// Serves a frame with PyTorch's allocator, threads and operators.
class TorchHost final : public Host {
public:
  TorchHost(const LoadedProgram &program, const CallOptions &options)
      : program(program), options(options), where(options.device) {
    device = std::max<int>(where.index(), 0);
    followCudaStream();
    if (!options.recorder)
      return;
    // A recorder makes a CUDA stream of its own the current one.
    recorder = [this](const Action &work) {
      Action replay = this->options.recorder([&] {
        followCudaStream();
        work();
      });
      followCudaStream();
      return replay;
    };
  }

  Memory allocate(int64_t bytes) override { return hold(allocateBytes(bytes, where)); }

  void profile(const Kernel &kernel, const Action &launch) override {
    RECORD_FUNCTION(kernel.name, c10::ArrayRef<const c10::IValue>());
    launch();
  }

  void parallelFor(int64_t tasks, int64_t grain,
                   const std::function<void(int64_t, int64_t)> &body) override {
    const auto *pointer = &body;
    auto forward = [](int64_t begin, int64_t end, void *context) {
      (**static_cast<decltype(pointer) *>(context))(begin, end);
    };
    if (torch_parallel_for(0, tasks, grain, forward, static_cast<void *>(&pointer)) != 0)
      throw Error("PyTorch's threads failed to run a kernel");
  }

  void call(Frame &frame, uint32_t index) override {
    const Call &call = program.getProgram().calls[index];
    torch::jit::Stack stack = pushArguments(frame, index);
    if (tryProduct(call, stack, frame, *this))
      return;
    torch::jit::Stack changed = copyChangedArguments(stack, index);
    // PyTorch 2.11 returns several `out=` tensors through references to the arguments after it
    // has dropped those, so they must have another owner.
    torch::jit::Stack kept = call.writesResults ? stack : torch::jit::Stack();
    if (!tryAttention(call, stack, frame, *this) && !tryEmbeddingGradient(call, stack, *this))
      program.operators[index].callBoxed(stack);
    std::ranges::move(std::exchange(changed, {}), std::back_inserter(stack));
    std::vector<at::Tensor> results = flatten(std::move(stack));
    if (results.size() < call.results.size())
      throw Error(call.name + " returned fewer results than were traced");
    if (call.definedSymbol >= 0)
      define(frame, call, results);
    for (size_t position = 0; position < call.results.size(); ++position) {
      if (call.results[position] < 0)
        continue;
      if (call.isPending)
        frame.getBlock(getBlockOf(frame.getProgram(), call.results[position])) =
            hold(std::move(results[position]));
      else if (!call.writesResults)
        adopt(frame, call, std::move(results[position]), call.results[position]);
      else if (!conform(results[position], program.getProgram().tensors[call.results[position]],
                        frame.getBinding(), call.name)
                    .is_same(results[position]))
        throw Error(call.name + " changed the layout of its planned result");
    }
  }

  void loop(Frame &frame, uint32_t index) override {
    CallOptions inner = options;
    if (options.shortage)
      inner.spillOutside = [&] {
        return (options.spillOutside && options.spillOutside()) ||
               spillOneBlock(program, frame, current, options);
      };
    if (options.limit)
      inner.heldOutside += countHeldBytes(frame, current, *options.limit);
    runLoop(program, frame, index, inner);
  }

  void supervise(Frame &frame, size_t index, const Action &work) override {
    current = index;
    const Instruction &step = program.getProgram().instructions[index];
    auto watched = [&] {
      if (!options.limit || step.opcode != Opcode::Call)
        return work();
      runWithin(*options.limit, options.heldOutside + countHeldBytes(frame, index, *options.limit),
                program.getProgram().calls[step.subject].name, where.type(), work);
    };
    std::optional<SegmentChoice> shareable;
    if (allocatesOutput(step))
      shareable.emplace(where, SegmentChoice::Ordinary);
    if (options.shortage)
      runWithRoom(program, frame, index, options, std::ref(watched));
    else
      watched();
    if (step.opcode == Opcode::Allocate && program.pinnedGradients.contains(step.subject)) {
      Memory &memory = frame.getBlock(step.subject);
      memory = hold(wrapPinned({memory.owner, memory.data},
                               frame.getBinding().blockBytes[step.subject], where));
    }
    if (step.opcode == Opcode::Wait && options.fetched)
      if (auto input = program.fetchedInputs.find(step.subject);
          input != program.fetchedInputs.end())
        options.fetched->see(input->second, lendBytes(frame, step.subject));
  }

  void deliver(Frame &frame, uint32_t tensor, uint32_t position) override {
    at::Tensor result = share(frame, tensor);
    // A change through any tensor over this block must show on all of them.
    const at::Tensor &owner = getOwner(frame.getBlock(getBlockOf(frame.getProgram(), tensor)));
    if (!result.is_inference() && !owner.is_inference())
      result.unsafeGetTensorImpl()->set_version_counter(
          owner.unsafeGetTensorImpl()->version_counter());
    delivered[position] = std::move(result);
  }

  std::map<uint32_t, at::Tensor> delivered;

private:
  void followCudaStream() { stream = getCurrentStream(where); }

  static void define(Frame &frame, const Call &call, const std::vector<at::Tensor> &results) {
    auto kept = std::ranges::find_if(call.results, [](int32_t result) { return result >= 0; });
    if (kept == call.results.end())
      throw Error(call.name + " defines a symbol, and has no result");
    frame.define(call.definedSymbol,
                 results[kept - call.results.begin()].size(call.definingDim) + 1);
  }

  bool allocatesOutput(const Instruction &step) const {
    if (step.opcode != Opcode::Call)
      return step.opcode == Opcode::Allocate && program.returned[step.subject];
    const Call &call = program.getProgram().calls[step.subject];
    return !call.writesResults && std::ranges::any_of(call.results, [&](int32_t result) {
      return result >= 0 && program.returned[getBlockOf(program.getProgram(), result)];
    });
  }

  torch::jit::Stack pushArguments(Frame &frame, uint32_t index) const {
    const Call &call = program.getProgram().calls[index];
    torch::jit::Stack stack;
    auto given = call.arguments.begin();
    auto result = call.results.begin();
    for (const c10::Argument &formal : program.operators[index].schema().arguments()) {
      if (call.writesResults && formal.is_out() && result != call.results.end())
        stack.emplace_back(lend(frame, *result++));
      else if (given != call.arguments.end())
        stack.push_back(convert(*given++, formal.real_type(), {program, frame, where}));
      else if (const std::optional<c10::IValue> &fallback = formal.default_value())
        stack.push_back(*fallback);
      else
        throw Error(call.name + " is given no argument " + formal.name());
    }
    return stack;
  }

  /// An operator that changes its arguments gets copies, which follow its results.
  torch::jit::Stack copyChangedArguments(torch::jit::Stack &stack, uint32_t index) const {
    const Call &call = program.getProgram().calls[index];
    const c10::FunctionSchema &schema = program.operators[index].schema();
    torch::jit::Stack copies;
    if (call.writesResults || call.results.empty())
      return copies;
    for (size_t position = 0; position < stack.size(); ++position) {
      const c10::AliasInfo *alias = schema.arguments()[position].alias_info();
      if (alias && alias->isWrite() && stack[position].isTensor())
        copies.push_back(stack[position] = stack[position].toTensor().clone());
    }
    return copies;
  }

  /// The plan may overwrite or hand over a result, so it must own it outright.
  void adopt(Frame &frame, const Call &call, at::Tensor result, uint32_t index) const {
    const Tensor &expected = frame.getProgram().tensors[index];
    const Binding &binding = frame.getBinding();
    if (!result.defined())
      result = allocateLike(expected, binding, where).zero_();
    // Fake tensors give a few results in another precision than the library's own.
    if (at::ScalarType traced = parseScalarType(expected.type);
        result.is_floating_point() && at::isFloatingType(traced) &&
        !program.opaque[getBlockOf(frame.getProgram(), index)])
      result = result.to(traced);
    std::string what = "a result of " + call.name;
    result = claim(program.accept(std::move(result), index, binding, where, what));
    if (result.storage_offset() != 0 ||
        std::cmp_greater(result.storage().nbytes(), alignUp(binding.bufferBytes[expected.buffer])))
      result = result.clone();
    result = program.accept(std::move(result), index, binding, where, what);
    frame.getBlock(getBlockOf(frame.getProgram(), index)) = hold(std::move(result));
  }

  const LoadedProgram &program;
  const CallOptions &options;
  at::Device where;
  size_t current = 0; // The instruction that is running.
};

} // namespace

std::map<uint32_t, at::Tensor> runtime::resume(const LoadedProgram &program, Frame &frame,
                                               const CallOptions &options) {
  RECORD_FUNCTION("lowtide::run", c10::ArrayRef<const c10::IValue>());
  c10::DeviceGuard onDevice(options.device);
  // The graph already holds autograd's and autocast's work.
  at::NoGradGuard noGrad;
  c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  SegmentChoice segments(options.device, SegmentChoice::Expandable);
  TorchHost host(program, options);
  frame.resume(host);
  return std::move(host.delivered);
}

std::pair<Frame, std::map<uint32_t, at::Tensor>>
runtime::runFirstStage(const LoadedProgram &loaded, std::vector<at::Tensor> inputs,
                       const CallOptions &options) {
  const Program &program = loaded.getProgram();
  if (options.device.is_cuda() != (program.target == "cuda"))
    throw Error(c10::str("a program for ", program.target, " cannot run on ", options.device));
  if (options.seed && (options.seed->device() != options.device || options.seed->nbytes() != 8))
    throw Error(c10::str("the seed is not one int64 on ", options.device));
  Frame frame(loaded.executable, loaded.bind(options.symbols),
              options.seed ? hold(*options.seed) : Memory(), options.checking);
  /// The inputs that forward updates, paired with copies of them.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (const Parameter &parameter : program.inputs) {
    std::string what = "input " + std::to_string(parameter.index);
    if (parameter.index >= inputs.size() || !inputs[parameter.index].defined())
      throw Error(what + " is not a tensor");
    const at::Tensor &given = inputs[parameter.index];
    at::Tensor tensor =
        loaded.accept(given, parameter.tensor, frame.getBinding(), options.device, what);
    if (parameter.written && !tensor.is_same(given))
      copies.emplace_back(given, tensor);
    frame.getBlock(getBlockOf(program, parameter.tensor)) = hold(std::move(tensor));
  }
  inputs.clear();
  std::map<uint32_t, at::Tensor> outputs = resume(loaded, frame, options);
  // Through `.data`, like a kernel's own write, so that only AOTAutograd counts the change.
  for (auto &[original, copy] : copies)
    original.variable_data().copy_(copy);
  return {std::move(frame), std::move(outputs)};
}
