//===- ProgramFile.cpp - Read and write program files ---------------------===//
//
// `fields` lists each structure's members once, in file order, for the reader
// and the writer alike. Changing that list changes the format: raise
// kProgramVersion and keep reading the old one.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Runtime/Program.h"

#include <bit>
#include <type_traits>

using namespace lowtide;
using namespace lowtide::runtime;

static_assert(std::endian::native == std::endian::little, "program files are little-endian");

namespace {

constexpr std::string_view kMagic{"LOWTIDE\0", 8};
constexpr int kMaxNesting = 16;

template <typename T, typename U>
concept Is = std::is_same_v<std::remove_const_t<T>, U>;

void fields(auto &io, Is<Size::Term> auto &x) { io(x.symbols, x.coefficient); }
void fields(auto &io, Is<ProductBound> auto &x) { io(x.symbols, x.most); }
void fields(auto &io, Is<Block> auto &x) { io(x.kind, x.bytes); }
void fields(auto &io, Is<Buffer> auto &x) { io(x.block, x.offset, x.bytes, x.first, x.last); }
void fields(auto &io, Is<Tensor> auto &x) {
  io(x.buffer, x.type, x.elementBytes, x.sizes, x.strides, x.offset);
}
void fields(auto &io, Is<Kernel::Extent> auto &x) { io(x.points, x.perBlock); }
void fields(auto &io, Is<Kernel::Cubin> auto &x) { io(x.architecture, x.image); }
void fields(auto &io, Is<Kernel> auto &x) {
  io(x.name, x.code, x.entry, x.numBuffers, x.numStreams, x.tasks, x.taskElements, x.blockThreads);
  if (io.version >= 2)
    io(x.grid, x.cubins);
}
void fields(auto &io, Is<Argument> auto &x) { io(x.kind, x.integer, x.real, x.text, x.items); }
void fields(auto &io, Is<Call> auto &x) {
  io(x.name, x.overload, x.arguments, x.writesResults, x.results);
  if (io.version >= 3)
    io(x.isPending);
  if (io.version >= 5)
    io(x.definedSymbol, x.definingDim);
}
void fields(auto &io, Is<Loop::Edge> auto &x) { io(x.tensor, x.dim, x.isResult); }
void fields(auto &io, Is<Loop> auto &x) { io(x.units, x.tile, x.edges); }
void fields(auto &io, Is<Instruction> auto &x) {
  io(x.opcode, x.subject, x.operands, x.numWrites, x.streams);
  if (io.version >= 5)
    io(x.symbols);
}
void fields(auto &io, Is<Parameter> auto &x) { io(x.index, x.tensor, x.written); }
void fields(auto &io, Is<Summary> auto &x) {
  io(x.peakBytes, x.arenaBytes, x.inputBytes, x.placedBytes, x.adoptedBytes, x.seconds);
  if (io.version >= 2)
    io(x.frontierBytes, x.frontierSeconds);
  if (io.version >= 3)
    io(x.frontierSaved, x.eagerSeconds);
  if (io.version >= 4)
    io(x.hostBytes);
}
void fields(auto &io, Is<Program> auto &x) {
  io(x.target, x.bounds, x.usesSeed, x.summary, x.blocks, x.buffers, x.tensors, x.kernels, x.calls,
     x.inputs, x.tangents, x.instructions);
  if (io.version >= 2)
    io(x.architecture, x.loops, x.bodies);
  if (io.version >= 6)
    io(x.productBounds);
}

/// 64-bit FNV-1a.
uint64_t checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (char byte : bytes)
    hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

/// Appends each field that it is given to the bytes of a file.
struct Writer {
  void operator()(const auto &...values) { (write(values), ...); }

  template <typename T>
  void write(const T &value) {
    if constexpr (std::is_scalar_v<T>)
      bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
    else
      fields(*this, value);
  }
  void write(const std::string &text) {
    write(static_cast<uint32_t>(text.size()));
    bytes += text;
  }
  template <typename T>
  void write(const std::vector<T> &items) {
    write(static_cast<uint32_t>(items.size()));
    for (const T &item : items)
      write(item);
  }
  void write(const Size &size) { (*this)(size.getConstant(), size.getTerms()); }

  std::string bytes;
  uint32_t version = kProgramVersion;
};

/// Fills each field that it is given from the bytes of a file, and throws if they run out.
struct Reader {
  void operator()(auto &...values) { (read(values), ...); }

  std::string_view take(size_t count) {
    if (count > rest.size())
      throw Error("the program file is truncated");
    std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  }
  template <typename T>
  T next() {
    T value{};
    read(value);
    return value;
  }
  uint8_t nextByteUpTo(uint8_t last) {
    auto byte = next<uint8_t>();
    if (byte > last)
      throw Error("the program file holds an unknown kind of entry");
    return byte;
  }

  template <typename T>
  void read(T &value) {
    if constexpr (std::is_enum_v<T>)
      value = static_cast<T>(nextByteUpTo(static_cast<uint8_t>(T::Last)));
    else if constexpr (std::is_scalar_v<T>)
      take(sizeof value).copy(reinterpret_cast<char *>(&value), sizeof value);
    else
      fields(*this, value);
  }
  void read(bool &value) { value = nextByteUpTo(1) != 0; }
  void read(std::string &text) { text = take(next<uint32_t>()); }
  template <typename T>
  void read(std::vector<T> &items) {
    if (++nesting > kMaxNesting)
      throw Error("the program file nests lists too deeply");
    // Growing item by item keeps a false count from allocating much.
    for (auto count = next<uint32_t>(); count > 0; --count)
      items.push_back(next<T>());
    items.shrink_to_fit();
    --nesting;
  }
  void read(Size &size) {
    auto constant = next<int64_t>();
    size = Size(constant, next<std::vector<Size::Term>>());
  }

  std::string_view rest;
  uint32_t version = 0;
  int nesting = 0;
};

} // namespace

std::string runtime::writeProgram(const Program &program) {
  Writer body, header{std::string(kMagic)};
  body(program);
  header(kProgramVersion, checksum(body.bytes));
  return header.bytes + body.bytes;
}

Program runtime::readProgram(std::string_view bytes) {
  if (!bytes.starts_with(kMagic))
    throw Error("this is not a Lowtide program file");
  Reader reader{bytes.substr(kMagic.size())};
  reader.version = reader.next<uint32_t>();
  if (reader.version < 1 || reader.version > kProgramVersion)
    throw Error("the program file has format version " + std::to_string(reader.version) +
                ", and this release reads versions 1 to " + std::to_string(kProgramVersion));
  if (auto expected = reader.next<uint64_t>(); expected != checksum(reader.rest))
    throw Error("the program file is damaged: its checksum does not match");
  auto program = reader.next<Program>();
  if (!reader.rest.empty())
    throw Error("the program file has bytes after its end");
  checkProgram(program);
  return program;
}
