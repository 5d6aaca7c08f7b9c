//===- EmitProgram.cpp - Turn a plan into instructions --------------------===//

#include "lowtide/Analysis/Liveness.h"
#include "lowtide/Dialect/DataSizes.h"
#include "lowtide/Dialect/Reach.h"
#include "lowtide/Target/Compile.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;
using Opcode = runtime::Instruction::Opcode;
using BlockKind = runtime::Block::Kind;
using ArgumentKind = runtime::Argument::Kind;

namespace {

/// Turns the ops of a planned graph into a program's tables and instructions.
class ProgramEmitter {
public:
  ProgramEmitter(GraphOp graph, const LoweredGraph &lowered, runtime::Program &program)
      : graph(graph), lowered(lowered), program(program) {}

  void run() {
    for (Operation &op : *graph.getBody()) {
      // What forward releases as it ends is released before the caller runs.
      if (!isa<ReleaseOp>(op) && std::exchange(forwardEnds, false))
        add(Opcode::Pause);
      emit(&op);
    }
    if (program.instructions.empty() || program.instructions.back().opcode != Opcode::Pause)
      add(Opcode::Pause);
  }

private:
  runtime::Instruction &add(Opcode opcode, size_t subject = 0) {
    return program.instructions.emplace_back(
        runtime::Instruction{.opcode = opcode, .subject = static_cast<uint32_t>(subject)});
  }

  uint32_t addBlock(Value handle, BlockKind kind, const Size &bytes) {
    program.blocks.push_back({kind, graph.bound(bytes)});
    uint32_t block = blocks[handle] = program.blocks.size() - 1;
    if (kind == BlockKind::Segment || kind == BlockKind::Owned || kind == BlockKind::Host)
      add(Opcode::Allocate, block);
    return block;
  }

  void addBuffer(Value handle, uint32_t block, int64_t offset, const Size &bytes) {
    auto now = static_cast<uint32_t>(program.instructions.size());
    buffers[handle] = program.buffers.size();
    program.buffers.push_back({block, offset, bytes, now, now});
  }

  uint32_t getBufferOf(Value tensor) const {
    Value storage = getStorage(tensor), buffer = getBuffer(storage);
    return buffers.at(buffer ? buffer : storage);
  }

  /// The executor checks at each call's sizes that every tensor lies within its buffer.
  void addTensor(Value viewed, const Layout &layout, Type element) {
    runtime::Tensor &tensor = program.tensors.emplace_back(
        runtime::Tensor{.buffer = getBufferOf(viewed),
                        .elementBytes = static_cast<uint32_t>(getElementBytes(element)),
                        .sizes = {layout.sizes.begin(), layout.sizes.end()},
                        .strides = {layout.strides.begin(), layout.strides.end()},
                        .offset = layout.offset});
    llvm::raw_string_ostream(tensor.type) << element;
  }

  uint32_t getTensor(Value value) {
    auto [found, isNew] = tensors.try_emplace(value, program.tensors.size());
    if (isNew)
      addTensor(value, getLayout(value), getElementTypeOrSelf(value));
    return found->second;
  }

  runtime::Parameter addParameter(Value tensor, uint32_t index, BlockKind kind) {
    Size bytes = getStorageBytes(tensor);
    addBuffer(tensor, addBlock(tensor, kind, bytes), 0, bytes);
    return {index, getTensor(tensor),
            isWritten(tensor) || llvm::any_of(tensor.getUsers(), llvm::IsaPred<DonateOp>)};
  }

  runtime::Argument passTensor(Value tensor) {
    return {.kind = ArgumentKind::Tensor, .integer = getTensor(tensor)};
  }

  runtime::Argument pass(CallOp call, Attribute attribute) {
    using runtime::Argument;
    return TypeSwitch<Attribute, Argument>(attribute)
        .Case([&](OperandAttr operand) { return passTensor(call.getInputs()[operand.getIndex()]); })
        .Case([](BoolAttr flag) { return Argument{ArgumentKind::Bool, flag.getValue() ? 1 : 0}; })
        .Case([](IntegerAttr number) { return Argument{ArgumentKind::Int, number.getInt()}; })
        .Case([](SizeAttr size) { return Argument{ArgumentKind::Int, size.getValue()}; })
        .Case([](FloatAttr number) {
          return Argument{.kind = ArgumentKind::Float, .real = number.getValueAsDouble()};
        })
        .Case([](StringAttr text) {
          return Argument{.kind = ArgumentKind::String, .text = text.str()};
        })
        .Case([&](ArrayAttr items) {
          Argument list{ArgumentKind::List};
          for (Attribute item : items)
            list.items.push_back(pass(call, item));
          return list;
        })
        .Default(Argument{});
  }

  void addCall(runtime::Call call) {
    add(Opcode::Call, program.calls.size());
    program.calls.push_back(std::move(call));
  }

  void emitCall(CallOp op) {
    auto [name, overload] = op.getCallee().split('.');
    runtime::Call call{.name = name.str(),
                       .overload = op.getOut().value_or(overload).str(),
                       .writesResults = !op.allocatesResults(),
                       .isPending = op.getPending()};
    if (std::optional<unsigned> dim = findDefiningDim(op)) {
      call.definedSymbol = static_cast<int32_t>(op.getDefinesAttr().getInt());
      call.definingDim = *dim;
    }
    if (op.getArguments())
      call.arguments = pass(op, op.getArgumentsAttr()).items;
    else
      for (Value input : op.getInputs())
        call.arguments.push_back(passTensor(input));
    for (auto [index, result] : llvm::enumerate(op.getResults())) {
      call.results.resize(op.getPositions() ? op.getPositionsAttr()[index] : index, -1);
      call.results.push_back(static_cast<int32_t>(getTensor(result)));
    }
    addCall(std::move(call));
  }

  void emitLaunch(KernelOp op) {
    const LoweredGraph::Launch &launch = lowered.launches.at(op);
    runtime::Instruction &instruction = add(Opcode::Launch, launch.kernel);
    for (Value tensor : llvm::concat<Value>(op.getInputs(), op.getResults()))
      instruction.operands.push_back(getBufferOf(tensor));
    instruction.numWrites = op.getNumResults();
    instruction.streams = launch.streams;
    instruction.symbols = launch.symbols;
    program.usesSeed |= !launch.streams.empty();
    for (LoadOp load : op.getOps<LoadOp>())
      if (std::optional<Layout> reach = findReach(load); reach && !isProvedInside(load, *reach))
        addTensor(op.getInputs()[load.getInput()], *reach, load.getType());
  }

  void emitLoop(StreamOp op) {
    runtime::Loop loop{.units = op.getUnits(), .tile = static_cast<int64_t>(op.getTile())};
    for (auto [index, dim] : llvm::enumerate(op.getDims()))
      loop.edges.push_back({getTensor(op.getEdge(index)), dim, index >= op.getInputs().size()});
    runtime::Program body{.target = program.target,
                          .bounds = op.getGraph().getBounds(),
                          .productBounds = program.productBounds,
                          .architecture = program.architecture};
    ProgramEmitter(op.getGraph(), lowered, body).run();
    program.usesSeed |= body.usesSeed;
    add(Opcode::Loop, program.loops.size());
    program.loops.push_back(std::move(loop));
    program.bodies.push_back(std::move(body));
  }

  void emitWrite(WriteOp op) {
    if (getBufferOf(op.getSource()) != getBufferOf(op.getTarget()) ||
        getLayout(op.getSource()) != getLayout(op.getTarget()))
      addCall({.name = runtime::Call::kCopy,
               .arguments = {passTensor(op.getTarget()), passTensor(op.getSource())}});
  }

  void emitRelease(Value subject) {
    if (auto found = buffers.find(subject); found != buffers.end())
      program.buffers[found->second].last = program.instructions.size();
    if (subject.getDefiningOp<SlotOp>())
      add(Opcode::Retire, buffers.at(subject));
    else
      add(Opcode::Release, blocks.at(subject));
  }

  void emit(Operation *operation) {
    TypeSwitch<Operation *>(operation)
        .Case([&](InputOp op) {
          program.inputs.push_back(addParameter(op, op.getIndex(), BlockKind::Input));
        })
        .Case([&](TangentOp op) {
          program.tangents.push_back(addParameter(op, op.getIndex(), BlockKind::Tangent));
        })
        .Case([&](BufferOp op) {
          BlockKind placed =
              op.getOwnership() == Ownership::Host ? BlockKind::Host : BlockKind::Owned;
          BlockKind kind = op.getOwnership() == Ownership::Adopted ? BlockKind::Adopted : placed;
          addBuffer(op, addBlock(op, kind, op.getBytes()), 0, op.getBytes());
        })
        .Case([&](SegmentOp op) {
          addBlock(op, op.getHost() ? BlockKind::Host : BlockKind::Segment,
                   static_cast<int64_t>(op.getBytes()));
        })
        .Case([&](SlotOp op) {
          addBuffer(op, blocks.at(op.getSegment()), static_cast<int64_t>(op.getOffset()),
                    op.getBytes());
        })
        .Case([&](DonateOp op) { buffers[op] = getBufferOf(op.getInput()); })
        .Case([&](ReleaseOp op) { emitRelease(op.getSubject()); })
        .Case([&](KernelOp op) { emitLaunch(op); })
        .Case([&](CallOp op) { emitCall(op); })
        .Case([&](StreamOp op) { emitLoop(op); })
        .Case([&](CopyOp op) {
          add(op.isToHost() ? Opcode::Send : Opcode::Fetch, getBufferOf(op)).operands = {
              getBufferOf(op.getInputs()[0])};
        })
        .Case([&](WaitOp op) {
          add(Opcode::Wait, getBufferOf(op.getCopied())).operands = {getBufferOf(op.getSource())};
        })
        .Case([&](WriteOp op) { emitWrite(op); })
        .Case([&](EndForwardOp op) {
          for (auto [index, output] : llvm::enumerate(op.getOutputs()))
            add(Opcode::Output, getTensor(output)).operands = {static_cast<uint32_t>(index)};
          forwardEnds = true;
        })
        .Case([&](GradientOp op) {
          add(Opcode::Gradient, getTensor(op.getValue())).operands = {op.getIndex()};
        })
        .Case([&](EndStageOp) { add(Opcode::Pause); });
  }

  GraphOp graph;
  const LoweredGraph &lowered;
  runtime::Program &program;
  DenseMap<Value, uint32_t> blocks, buffers, tensors;
  bool forwardEnds = false;
};

} // namespace

FailureOr<runtime::Program> tide::compileProgram(GraphOp graph, LoweredGraph &lowered,
                                                 const CodeOptions &options) {
  FailureOr<std::vector<runtime::Kernel>> kernels = generateCode(lowered, options);
  if (failed(kernels))
    return failure();
  runtime::Program program{.target = options.describeTarget(),
                           .bounds = graph.getBounds(),
                           .productBounds = graph.listProductBounds(),
                           .summary = summarizePlan(graph),
                           .kernels = std::move(*kernels),
                           .architecture =
                               options.target == Target::Cuda ? options.getPtxArchitecture() : 0};
  ProgramEmitter(graph, lowered, program).run();
  return program;
}
