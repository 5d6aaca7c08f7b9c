//===- Spill.cpp - Finish a step although the device has run out of memory ===//

#include "Spill.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

using namespace lowtide;
using namespace lowtide::runtime;
using Opcode = Instruction::Opcode;

namespace {

/// A block on the host. It never changes, since a retained graph brings it back several times.
struct Copy {
  explicit Copy(const at::Tensor &owner)
      : type(owner.options()), sizes(owner.sizes().vec()), strides(owner.strides().vec()),
        offset(owner.storage_offset()) {
    auto count = static_cast<int64_t>(owner.storage().nbytes());
    // This is not from PyTorch's allocator, which is the device's own under the emulator.
    void *memory = std::malloc(count);
    if (!memory)
      throw std::bad_alloc();
    bytes = at::from_blob(memory, {count}, std::free, at::kByte);
    bytes.copy_(at::empty({0}, type.dtype(at::kByte)).set_(owner.storage()));
  }

  at::Tensor fetch() const {
    at::Tensor fresh = allocateBytes(bytes.numel(), type.device()).copy_(bytes);
    return at::empty({0}, type).set_(fresh.storage(), offset, sizes, strides);
  }

  at::TensorOptions type;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  at::Tensor bytes;
};

const Copy &getCopy(const Memory &memory) { return *static_cast<const Copy *>(memory.owner.get()); }

/// Whether letting go of the block frees its memory.
bool canSpill(const LoadedProgram &program, Frame &frame, uint32_t block, at::Device device) {
  const Memory &memory = frame.getBlock(block);
  if (memory.owner.use_count() != 1 || program.opaque[block] ||
      program.getProgram().blocks[block].kind == Block::Kind::Input ||
      program.getProgram().blocks[block].kind == Block::Kind::Host)
    return false;
  const at::Tensor &owner = getOwner(memory);
  return owner.device() == device && owner.use_count() == 1 && owner.storage().use_count() == 1 &&
         owner.storage().nbytes() > 0;
}

/// Whether nothing outside the frame can tell that the instruction has run, bar a changed input.
bool isUnseen(const Program &program, const Instruction &step) {
  if (step.opcode != Opcode::Call)
    return true;
  const std::string &name = program.calls[step.subject].name;
  return name.starts_with("aten::") || name.starts_with("prims::");
}

/// An operator of PyTorch's own allocates before it writes. A loop may have done some of its tiles.
bool canRunAgain(const Program &program, const Instruction &step) {
  return step.opcode == Opcode::Allocate ||
         (step.opcode == Opcode::Call && program.calls[step.subject].name.starts_with("aten::"));
}

void fetchBlocks(Frame &frame, const Instruction &step) {
  std::map<uint32_t, Memory> &spilled = frame.getSpilled();
  if (step.opcode == Opcode::Release)
    spilled.erase(step.subject);
  for (uint32_t block : getBlocksUsed(frame.getProgram(), step)) {
    if (auto found = spilled.find(block); found != spilled.end()) {
      frame.getBlock(block) = hold(getCopy(found->second).fetch());
      spilled.erase(found);
    }
  }
}

} // namespace

bool runtime::spillOneBlock(const LoadedProgram &program, Frame &frame, size_t index,
                            const CallOptions &options) {
  // The blocks in the order of their next use, after those that this instruction uses.
  std::set<uint32_t> seen;
  std::optional<uint32_t> last;
  const std::vector<Instruction> &instructions = program.getProgram().instructions;
  for (size_t later = index; later < instructions.size(); ++later)
    for (uint32_t block : getBlocksUsed(program.getProgram(), instructions[later]))
      if (seen.insert(block).second && later > index &&
          canSpill(program, frame, block, options.device))
        last = block;
  if (!last)
    return false;
  frame.getSpilled()[*last] = {std::make_shared<Copy>(getOwner(frame.getBlock(*last)))};
  frame.getBlock(*last) = {};
  int64_t missing = 0;
  for (const auto &entry : frame.getSpilled())
    missing += getCopy(entry.second).bytes.numel();
  options.shortage->bytes = std::max<int64_t>(options.shortage->bytes, missing);
  return true;
}

void runtime::runWithRoom(const LoadedProgram &program, Frame &frame, size_t index,
                          const CallOptions &options, const Action &work) {
  const std::vector<Instruction> &instructions = program.getProgram().instructions;
  const Instruction &step = instructions[index];
  // Checking mode poisons what has retired, which is no reason to bring it back.
  if (step.opcode == Opcode::Retire &&
      frame.getSpilled().contains(program.getProgram().buffers[step.subject].block))
    return;
  // A second try must draw the same numbers as a step that runs again from the same state.
  std::optional<at::Generator> generator;
  if (step.opcode == Opcode::Call &&
      program.operators[step.subject].hasTag(at::Tag::nondeterministic_seeded))
    generator = at::globalContext().defaultGenerator(options.device);
  at::Tensor state = generator ? generator->get_state() : at::Tensor();
  while (true) {
    bool hasStarted = false;
    try {
      if (!frame.getSpilled().empty())
        fetchBlocks(frame, step);
      hasStarted = true;
      return work();
    } catch (const c10::OutOfMemoryError &) {
      if (generator)
        generator->set_state(state);
      if ((!hasStarted || canRunAgain(program.getProgram(), step)) &&
          ((options.spillOutside && options.spillOutside()) ||
           spillOneBlock(program, frame, index, options)))
        continue;
      options.shortage->hasFailed = true;
      // The outermost frame is the last to say so.
      options.shortage->canRestart =
          std::ranges::all_of(std::span(instructions).first(index + 1), [&](const auto &done) {
            return isUnseen(program.getProgram(), done);
          });
      throw;
    }
  }
}
