//===- Binding.cpp - Sizes and offsets for one call -----------------------===//
//
// Offsets are planned at the bounds of the symbols. For smaller sizes, the
// buffers of a segment keep their order from bottom to top and settle onto
// those below them, so no segment is ever larger than planned.
//
// A symbol that a call defines is set later. That moves no buffer: it shrinks
// those that use it, and the blocks that are allocated for one of them alone.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Executor.h"

#include <algorithm>
#include <map>

using namespace lowtide;
using namespace lowtide::runtime;

namespace {

/// How high the buffers of a segment reach at each time.
class Skyline {
public:
  /// Drops `bytes` onto the times from `begin` up to `end`, and returns where they land.
  int64_t drop(int64_t begin, int64_t end, int64_t bytes) {
    auto first = cutAt(begin), last = cutAt(end);
    int64_t offset = 0;
    for (auto level = first; level != last; ++level)
      offset = std::max(offset, level->second);
    first->second = alignUp(offset + bytes);
    levels.erase(std::next(first), last);
    return offset;
  }

private:
  using Levels = std::map<int64_t, int64_t>; // Each lasts from its time until the next.

  Levels::iterator cutAt(int64_t time) {
    auto next = levels.upper_bound(time);
    return levels.try_emplace(next, time, std::prev(next)->second);
  }

  Levels levels = {{0, 0}};
};

} // namespace

static void settle(const Program &program, Binding &binding) {
  std::vector<std::vector<size_t>> members(program.blocks.size());
  for (size_t buffer = 0; buffer < program.buffers.size(); ++buffer)
    members[program.buffers[buffer].block].push_back(buffer);
  for (size_t block = 0; block < members.size(); ++block) {
    std::ranges::stable_sort(members[block], {},
                             [&](size_t index) { return program.buffers[index].offset; });
    Skyline skyline;
    binding.blockBytes[block] = 0;
    for (size_t index : members[block]) {
      const Buffer &buffer = program.buffers[index];
      int64_t bytes = binding.bufferBytes[index], last = std::max(buffer.first, buffer.last);
      // One without bytes must not lift what lies above it over what lies below.
      int64_t offset = bytes == 0 ? 0 : skyline.drop(buffer.first, last + 1, bytes);
      binding.bufferOffsets[index] = offset;
      binding.blockBytes[block] = std::max(binding.blockBytes[block], offset + bytes);
    }
  }
}

static void visitSymbols(const Size &size, const auto &visit) {
  for (const Size::Term &term : size.getTerms())
    std::ranges::for_each(term.symbols, visit);
}

/// Visits the symbols that decide whether `tensor` lies in its buffer.
static void visitSymbols(const Program &program, const Tensor &tensor, const auto &visit) {
  for (const auto *sizes : {&tensor.sizes, &tensor.strides})
    for (const Size &size : *sizes)
      visitSymbols(size, visit);
  visitSymbols(tensor.offset, visit);
  visitSymbols(program.buffers[tensor.buffer].bytes, visit);
}

std::map<uint32_t, Dependents> runtime::findDependents(const Program &program) {
  std::map<uint32_t, Dependents> found;
  for (const Call &call : program.calls)
    if (call.definedSymbol >= 0)
      found.try_emplace(call.definedSymbol);
  auto addTo = [&](std::vector<uint32_t> Dependents::*member, uint32_t index) {
    return [&found, member, index](uint32_t symbol) {
      auto entry = found.find(symbol);
      if (entry == found.end())
        return;
      if (std::vector<uint32_t> &list = entry->second.*member; list.empty() || list.back() != index)
        list.push_back(index);
    };
  };
  for (uint32_t index = 0; index < program.buffers.size(); ++index)
    visitSymbols(program.buffers[index].bytes, addTo(&Dependents::buffers, index));
  for (uint32_t index = 0; index < program.tensors.size(); ++index)
    visitSymbols(program, program.tensors[index], addTo(&Dependents::tensors, index));
  return found;
}

/// A tensor is checked once all its symbols are known.
static void checkTensor(const Program &program, const Tensor &tensor, const Binding &binding) {
  bool isAwaited = false;
  visitSymbols(program, tensor, [&](uint32_t symbol) { isAwaited |= binding.isAwaited[symbol]; });
  if (isAwaited)
    return;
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
  for (const ProductBound &bound : program.productBounds)
    if (Size product(0, {{bound.symbols, 1}}); (*this)(product) > bound.most)
      throw Error(product.str() + " is " + std::to_string((*this)(product)) + ", above " +
                  std::to_string(bound.most));
  for (const Block &block : program.blocks)
    blockBytes.push_back(block.bytes);
  for (const Buffer &buffer : program.buffers) {
    bufferOffsets.push_back(buffer.offset);
    bufferBytes.push_back(std::clamp<int64_t>((*this)(buffer.bytes), 0, kMaxSize));
  }
  if (symbols != program.bounds)
    settle(program, *this);
  isAwaited.resize(symbols.size());
  for (const Call &call : program.calls)
    if (call.definedSymbol >= 0)
      isAwaited[call.definedSymbol] = true;
  for (const Tensor &tensor : program.tensors)
    checkTensor(program, tensor, *this);
}

void Binding::define(const Program &program, uint32_t symbol, int64_t value,
                     const Dependents &dependents) {
  // A call that runs again after a lack of memory defines its symbol again.
  if (value < 1 || value > symbols[symbol] || (!isAwaited[symbol] && value != symbols[symbol]))
    throw Error("a size that depends on data is " + std::to_string(value - 1) +
                ", and was planned for at most " + std::to_string(symbols[symbol] - 1));
  symbols[symbol] = value;
  isAwaited[symbol] = false;
  for (uint32_t index : dependents.buffers) {
    const Buffer &buffer = program.buffers[index];
    bufferBytes[index] = std::clamp<int64_t>((*this)(buffer.bytes), 0, kMaxSize);
    if (Block::Kind kind = program.blocks[buffer.block].kind;
        kind != Block::Kind::Segment && kind != Block::Kind::Host)
      blockBytes[buffer.block] = bufferOffsets[index] + bufferBytes[index];
    else if (bufferOffsets[index] + bufferBytes[index] > blockBytes[buffer.block])
      throw Error("a buffer of the program has outgrown its segment");
  }
  for (uint32_t index : dependents.tensors)
    checkTensor(program, program.tensors[index], *this);
}
