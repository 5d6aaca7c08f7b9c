#include "BufferTable.h"

#include "llvm/ADT/StringExtras.h"

#include <gtest/gtest.h>
#include <random>

using namespace lowtide;
using namespace std::string_literals;

namespace {

class BufferTableTest : public testing::Test {
protected:
  size_t below(size_t limit) { return random() % limit; }
  std::string pick(const std::vector<std::string> &choices) {
    return choices[below(choices.size())];
  }

  /// Spells a random table in a random way. `plain` is how it must be written back.
  std::string spell(std::string &plain) {
    std::string separator = pick({",", ";", "\t", "|"}), end = pick({"\n", "\r\n", "\r"});
    std::string text = pick({"", "\xEF\xBB\xBF"}) + pick({"", "Buffers, by size" + end + end});
    auto addRow = [&](const std::vector<std::string> &cells) {
      for (const std::string &cell : cells)
        text.append(pick({cell, " " + cell + " ", '"' + cell + '"'})).append(separator);
      text.resize(text.size() - below(2));
      text += end + pick({"", "", end, separator + separator + end});
    };
    addRow({pick({"id", "ID"}), pick({"lower", "Lower"}), "upper", pick({"size", "SIZE"})});
    plain = "id,lower,upper,size,offset\n";
    for (size_t row = 0, rows = below(8); row < rows; ++row) {
      std::vector<std::string> cells = {"b" + std::to_string(row), std::to_string(below(50)),
                                        std::to_string(50 + below(50)),
                                        std::to_string(below(size_t{1} << below(32)))};
      plain += llvm::join(cells, ",") + ",0\n";
      cells.back() += pick({"", "", ".0"});
      addRow(cells);
    }
    return text;
  }

  static std::string write(const BufferTable &table) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    table.write(stream, std::vector<int64_t>(table.rows.size(), 0));
    return text;
  }

  std::mt19937 random{0};
};

TEST_F(BufferTableTest, ReadsEverySpellingAlike) {
  for (int round = 0; round < 1000; ++round) {
    std::string plain, text = spell(plain);
    llvm::Expected<BufferTable> table = BufferTable::parse(text);
    ASSERT_TRUE(!!table) << toString(table.takeError()) << "\n" << text;
    ASSERT_EQ(write(*table), plain) << text;
  }
}

TEST_F(BufferTableTest, DamagedFilesAreRefusedByRowOrSurviveARoundTrip) {
  const std::vector<std::string> debris = {"",         "\"",
                                           "\"\"",     ",",
                                           ";",        "\n",
                                           "\r",       " ",
                                           "#",        "# ",
                                           "-",        ".",
                                           "e9",       "\0"s,
                                           "0",        "\t",
                                           "```",      "\xFF",
                                           "\xC2\xA0", "\xFF\xFE",
                                           "offset",   "99999999999999999"};
  int read = 0, refused = 0;
  for (int round = 0; round < 10'000; ++round) {
    std::string plain, text = spell(plain);
    for (size_t edits = 1 + below(3); edits > 0; --edits)
      text.replace(below(text.size()), below(3), pick(debris));
    llvm::Expected<BufferTable> table = BufferTable::parse(text);
    if (!table) {
      std::string message = toString(table.takeError());
      ASSERT_TRUE(message.starts_with("row ") || message.starts_with("the file ") ||
                  message.starts_with("there is no header"))
          << message;
      ++refused;
      continue;
    }
    ++read;
    ASSERT_EQ(planning::checkPackingProblem(table->problem), std::nullopt) << text;
    llvm::Expected<BufferTable> again = BufferTable::parse(write(*table));
    ASSERT_TRUE(!!again) << toString(again.takeError()) << "\n" << text;
    ASSERT_EQ(write(*again), write(*table)) << text;
  }
  EXPECT_GT(read, 1000);
  EXPECT_GT(refused, 1000);
}

} // namespace
