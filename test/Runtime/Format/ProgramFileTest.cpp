#include "lowtide/Runtime/Program.h"

#include <fstream>
#include <gtest/gtest.h>
#include <sstream>

using namespace lowtide::runtime;

namespace {

/// Compiled for CUDA from version-1.mlir beside them. Every release must read them.
std::string readStored(int version = kProgramVersion) {
  std::stringstream bytes;
  bytes << std::ifstream(LOWTIDE_TEST_DIR "/Runtime/Inputs/version-" + std::to_string(version) +
                         ".program")
               .rdbuf();
  return bytes.str();
}

/// The size of `program` in version 5. Version 6 adds one list.
size_t sizeInVersionFive(const Program &program) { return writeProgram(program).size() - 4; }

/// The size of `program` in version 4. Version 5 adds to each call and each instruction.
size_t sizeInVersionFour(const Program &program) {
  return sizeInVersionFive(program) - 8 * program.calls.size() - 4 * program.instructions.size();
}

std::string getFault(const std::string &bytes) {
  try {
    readProgram(bytes);
    return "";
  } catch (const Error &error) {
    return error.what();
  }
}

TEST(ProgramFile, ReadsVersionOne) {
  Program program = readProgram(readStored(1));
  EXPECT_EQ(program.target, "cuda");
  EXPECT_EQ(program.bounds, std::vector<int64_t>{16});
  EXPECT_EQ(program.calls.at(0).name, "aten::mm");
  EXPECT_TRUE(program.usesSeed);
  // Versions 2 to 4 add two lists to each kernel, a flag to each call, and 40 bytes to the program.
  EXPECT_EQ(sizeInVersionFour(program),
            readStored(1).size() + 8 * program.kernels.size() + program.calls.size() + 40);
}

TEST(ProgramFile, ReadsVersionTwo) {
  Program program = readProgram(readStored(2));
  EXPECT_EQ(program.architecture, 75);
  EXPECT_FALSE(program.kernels.at(0).grid.empty());
  EXPECT_EQ(program.summary.frontierBytes.at(0), program.summary.peakBytes);
  EXPECT_EQ(sizeInVersionFour(program), readStored(2).size() + program.calls.size() + 20);
}

TEST(ProgramFile, ReadsVersionThree) {
  Program program = readProgram(readStored(3));
  EXPECT_EQ(program.summary.frontierSaved.size(), program.summary.frontierBytes.size());
  EXPECT_EQ(sizeInVersionFour(program), readStored(3).size() + 8);
}

TEST(ProgramFile, ReadsVersionFour) {
  Program program = readProgram(readStored(4));
  EXPECT_EQ(program.calls.at(0).definedSymbol, -1);
  EXPECT_EQ(sizeInVersionFour(program), readStored(4).size());
}

TEST(ProgramFile, ReadsVersionFive) {
  Program program = readProgram(readStored(5));
  EXPECT_TRUE(program.productBounds.empty());
  EXPECT_EQ(sizeInVersionFive(program), readStored(5).size());
}

TEST(ProgramFile, ReadsVersionSix) {
  EXPECT_EQ(writeProgram(readProgram(readStored(6))), readStored(6));
}

TEST(ProgramFile, RefusesAMissingWaitAndAnEarlyReuse) {
  using enum Instruction::Opcode;
  auto getFaultOf = [](std::vector<Instruction> instructions) {
    Program program{.blocks = {{Block::Kind::Segment, 256}, {Block::Kind::Host, 256}},
                    .buffers = {{.block = 0, .bytes = 256}, {.block = 1, .bytes = 256}},
                    .instructions = std::move(instructions)};
    program.instructions.push_back({Pause});
    return getFault(writeProgram(program));
  };
  Instruction send{Send, 1, {0}}, wait{Wait, 1, {0}}, retire{Retire, 0};
  EXPECT_EQ(getFaultOf({send, wait, retire}), "");
  EXPECT_TRUE(getFaultOf({send}).ends_with("never waited for"));
  EXPECT_TRUE(getFaultOf({send, retire, wait}).ends_with("reused while a copy is in flight"));
  EXPECT_TRUE(getFaultOf({wait}).ends_with("has no copy"));
}

TEST(ProgramFile, RefusesEveryTruncationAndChangedByte) {
  std::string bytes = readStored();
  for (size_t position = 0; position < bytes.size(); position += 7) {
    std::string changed = bytes;
    changed[position] ^= 1;
    EXPECT_NE(getFault(changed), "");
    EXPECT_NE(getFault(bytes.substr(0, position)), "");
  }
}

TEST(ProgramFile, NamesALaterVersion) {
  std::string bytes = readStored();
  bytes[8] = 9;
  EXPECT_EQ(getFault(bytes),
            "the program file has format version 9, and this release reads versions 1 to 6");
}

TEST(ProgramFile, RefusesDanglingReferences) {
  auto getFaultAfter = [](auto change) {
    Program program = readProgram(readStored());
    change(program);
    return getFault(writeProgram(program));
  };
  EXPECT_NE(getFaultAfter([](Program &p) { p.buffers[0].offset = 1 << 20; }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.tensors[0].buffer = 99; }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.bounds.clear(); }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.productBounds = {{{0, 1}, 16}}; }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.calls[0].definedSymbol = 1; }), "");
  EXPECT_NE(getFaultAfter([](Program &p) {
              for (Instruction &step : p.instructions)
                step.symbols = {1};
            }),
            "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.kernels.clear(); }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.kernels[0].grid[0].perBlock = 0; }), "");
  EXPECT_NE(getFaultAfter([](Program &p) { p.instructions.pop_back(); }), "");
}

} // namespace
