//===- Binding.cpp - Sizes and offsets for one call -----------------------===//
//
// Offsets are planned at the bounds of the symbols. For smaller sizes, the
// buffers of a segment keep their order from bottom to top and settle onto
// those below them, so no segment is ever larger than planned.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>

using namespace lowtide;
using namespace lowtide::runtime;

static void settle(const Program &program, Binding &binding) {
  std::vector<std::vector<size_t>> members(program.blocks.size());
  for (size_t buffer = 0; buffer < program.buffers.size(); ++buffer)
    members[program.buffers[buffer].block].push_back(buffer);
  for (size_t block = 0; block < members.size(); ++block) {
    std::vector<size_t> &stack = members[block];
    std::ranges::stable_sort(stack, {}, [&](size_t i) { return program.buffers[i].offset; });
    binding.blockBytes[block] = 0;
    for (auto upper = stack.begin(); upper != stack.end(); ++upper) {
      const Buffer &buffer = program.buffers[*upper];
      int64_t offset = 0;
      for (auto lower = stack.begin(); lower != upper; ++lower)
        if (program.buffers[*lower].first <= buffer.last &&
            buffer.first <= program.buffers[*lower].last)
          offset = std::max(offset,
                            alignUp(binding.bufferOffsets[*lower] + binding.bufferBytes[*lower]));
      binding.bufferOffsets[*upper] = offset;
      binding.blockBytes[block] =
          std::max(binding.blockBytes[block], offset + binding.bufferBytes[*upper]);
    }
  }
}

static void checkTensor(const Tensor &tensor, const Binding &binding) {
  int64_t last = binding(tensor.offset);
  bool negative = last < 0, empty = false;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    int64_t size = binding(tensor.sizes[dim]), stride = binding(tensor.strides[dim]);
    negative |= size < 0 || stride < 0;
    empty |= size == 0;
    last = saturatingAdd(last, saturatingMul(saturatingAdd(size, -1), stride));
  }
  if (negative || (!empty && saturatingMul(saturatingAdd(last, 1), tensor.elementBytes) >
                                 binding.bufferBytes[tensor.buffer]))
    throw Error("a tensor of the program lies outside its buffer");
}

Binding::Binding(const Program &program, std::vector<int64_t> values) : symbols(std::move(values)) {
  if (symbols.size() != program.bounds.size())
    throw Error("the program has " + std::to_string(program.bounds.size()) + " symbols, not " +
                std::to_string(symbols.size()));
  for (size_t symbol = 0; symbol < symbols.size(); ++symbol)
    if (symbols[symbol] < 1 || symbols[symbol] > program.bounds[symbol])
      throw Error("s" + std::to_string(symbol) + " is " + std::to_string(symbols[symbol]) +
                  ", outside 1 to " + std::to_string(program.bounds[symbol]));
  for (const Block &block : program.blocks)
    blockBytes.push_back(block.bytes);
  for (const Buffer &buffer : program.buffers) {
    bufferOffsets.push_back(buffer.offset);
    bufferBytes.push_back(std::clamp<int64_t>((*this)(buffer.bytes), 0, kMaxSize));
  }
  if (symbols != program.bounds)
    settle(program, *this);
  for (const Tensor &tensor : program.tensors)
    checkTensor(tensor, *this);
}
