//===- BufferTable.cpp - A packing problem as a CSV file ------------------===//

#include "BufferTable.h"
#include "lowtide/Support/Text.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Regex.h"

using namespace llvm;
using namespace lowtide;

namespace {

constexpr std::array<StringLiteral, 4> kRequired = {"id", "lower", "upper", "size"};
constexpr StringLiteral kOffset = "offset", kSeparators = ",;\t| ";

Error refuse(int64_t line, const Twine &reason) {
  return createStringError("row " + Twine(line) + ": " + reason);
}

std::string quote(StringRef cell) {
  constexpr size_t kMaxShown = 40;
  return ("'" + cell.take_front(kMaxShown) + (cell.size() > kMaxShown ? "...'" : "'")).str();
}

/// Spells the known columns as this tool does.
std::vector<std::string> normalizeNames(std::vector<std::string> names) {
  for (std::string &name : names)
    if (std::string known = StringRef(name).lower();
        is_contained(kRequired, known) || known == kOffset)
      name = known;
  return names;
}

/// The row that names the columns, and the text that follows it.
struct Header {
  std::vector<std::string> names;
  int64_t line = 0;
  char separator = ',';
  StringRef body;
};

/// The first line that names every required column, under whichever separator.
Expected<Header> findHeader(StringRef text) {
  Header nearest;
  int64_t mostFound = 0;
  for (int64_t line = 1; !text.empty(); ++line) {
    StringRef row = text.take_front(text.find_first_of("\r\n"));
    text = text.drop_front(row.size());
    consumeLineBreak(text);
    for (char separator : kSeparators) {
      Header header{normalizeNames(CsvReader(row.ltrim("# "), separator, line).readRow().cells),
                    line, separator, text};
      int64_t found =
          count_if(kRequired, [&](StringRef name) { return is_contained(header.names, name); });
      // Split at spaces, a title can name the columns too.
      if (found == std::ssize(kRequired) &&
          (separator != ' ' || is_contained(kRequired, header.names.front())))
        return header;
      if (found > mostFound && found < std::ssize(kRequired)) {
        mostFound = found;
        nearest = std::move(header);
      }
    }
  }
  if (mostFound < 2)
    return createStringError("there is no header with the columns id, lower, upper and size");
  StringRef missing =
      *find_if(kRequired, [&](StringRef name) { return !is_contained(nearest.names, name); });
  return refuse(nearest.line, "the header has no column " + quote(missing) +
                                  "; it needs id, lower, upper and size");
}

/// Takes 1024, +1024, 1024.0, 1.024E+03 and 1,048,576, but nothing that could be read in
/// two ways or may have been rounded.
Expected<int64_t> parseWhole(StringRef cell, char separator) {
  int64_t value = 0;
  if (!cell.getAsInteger(10, value))
    return value;
  static const Regex zeroFraction("^([-+]?[0-9]+)([.,]0*)?$"),
      oneGroup("^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"),
      grouped("^([-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|(\\.[0-9]{3})+|"
              "(([ '_]|\xC2\xA0|\xE2\x80\xAF|\xE2\x80\x99)[0-9]{3})+))([.,]00?)?$"),
      scientific("^([-+]?[0-9]+)([.,]([0-9]*))?[eE]\\+?([0-9]+)$");
  // Where commas separate the cells, none is a decimal mark.
  if (oneGroup.match(cell) && !(separator == ',' && cell.contains(',')))
    return createStringError("could be a fraction or thousands; write it in plain digits");
  SmallVector<StringRef> parts;
  if (scientific.match(cell, &parts)) {
    size_t shift = 0;
    if (parts[4].getAsInteger(10, shift) || shift > parts[3].size())
      return createStringError("may have been rounded; write it in plain digits");
    if (!parts[3].drop_front(shift).trim('0').empty())
      return createStringError("is not a whole number");
    return parseWhole((parts[1] + parts[3].take_front(shift)).str(), separator);
  }
  if (!grouped.match(cell, &parts) && !zeroFraction.match(cell, &parts))
    return createStringError("is not a whole number");
  std::string digits;
  copy_if(parts[1], std::back_inserter(digits),
          [](char letter) { return isDigit(letter) || letter == '-'; });
  if (StringRef(digits).getAsInteger(10, value))
    return createStringError("does not fit in 64 bits");
  return value;
}

/// An id may start with # too, as in #7. The fence of a pasted code block counts as a comment.
bool isComment(const CsvRow &row) {
  StringRef first = row.cells.front();
  if (first == "```" && row.cells.size() == 1)
    return true;
  return first.consume_front("#") && (row.cells.size() == 1 || first.empty() || first[0] == ' ');
}

/// Reads a buffer from each row, by the columns that the header names.
class RowParser {
public:
  explicit RowParser(const Header &header) : header(header) {
    for (auto [column, name] : zip_equal(columns, kRequired))
      column = find(header.names, name) - header.names.begin();
  }

  /// Also rewrites the numbers of `row` in plain digits.
  Expected<planning::PackingProblem::Buffer> parse(CsvRow &row) {
    if (row.hasOpenQuote)
      return refuse(row.line, "a quote is never closed");
    if (row.cells.size() > header.names.size())
      return refuse(row.line, "there are " + Twine(row.cells.size()) +
                                  " cells, but the header has " + Twine(header.names.size()));
    row.cells.resize(header.names.size());
    SmallVector<int64_t, 3> numbers;
    for (auto [column, name] : zip_equal(columns, kRequired)) {
      std::string &cell = row.cells[column];
      if (cell.empty())
        return refuse(row.line, name + " is missing");
      if (column == columns.front())
        continue;
      Expected<int64_t> number = parseWhole(cell, header.separator);
      if (!number)
        return refuse(row.line, name + " " + quote(cell) + " " + toString(number.takeError()));
      cell = std::to_string(numbers.emplace_back(*number));
    }
    planning::PackingProblem::Buffer buffer{numbers[0], numbers[1], numbers[2]};
    if (buffer.end < buffer.begin)
      return refuse(row.line,
                    "upper " + Twine(buffer.end) + " is below lower " + Twine(buffer.begin));
    if (buffer.bytes < 0)
      return refuse(row.line, "size " + Twine(buffer.bytes) + " is negative");
    if (buffer.bytes > planning::kMaxPackedBytes - total)
      return refuse(row.line, "the sizes so far add up to more than 2^61 bytes");
    StringRef id = row.cells[columns.front()];
    if (id.ends_with_insensitive("total") && lines.size() > 1 && buffer.bytes == total)
      return refuse(row.line, "this is the sum of the rows above, and no buffer; remove it");
    total += buffer.bytes;
    if (auto [first, isNew] = lines.try_emplace(id, row.line); !isNew)
      return refuse(row.line, "id " + quote(id) + " is also that of row " + Twine(first->second));
    return buffer;
  }

private:
  const Header &header;
  std::array<size_t, kRequired.size()> columns{};
  StringMap<int64_t> lines; // The line on which each id was given.
  int64_t total = 0;
};

} // namespace

Expected<BufferTable> BufferTable::parse(StringRef bytes) {
  std::optional<std::string> text = decodeText(bytes);
  if (!text)
    return createStringError("the file starts as UTF-16 but does not go on so");
  bytes = *text;
  if (bytes.contains('\0'))
    return createStringError("the file is not text; save it as CSV in UTF-8");
  Expected<Header> header = findHeader(bytes);
  if (!header)
    return header.takeError();
  for (StringRef name : header->names)
    if ((is_contained(kRequired, name) || name == kOffset) && count(header->names, name) > 1)
      return refuse(header->line, "the header has the column " + quote(name) + " twice");

  BufferTable table{header->names, {}, {}};
  RowParser parser(*header);
  for (CsvReader reader(header->body, header->separator, header->line + 1); !reader.atEnd();) {
    CsvRow row = reader.readRow();
    if (!row.hasOpenQuote && (row.cells.empty() || isComment(row)))
      continue;
    Expected<planning::PackingProblem::Buffer> buffer = parser.parse(row);
    if (!buffer)
      return buffer.takeError();
    table.problem.buffers.push_back(*buffer);
    table.rows.push_back(std::move(row));
  }
  return table;
}

void BufferTable::write(raw_ostream &os, ArrayRef<int64_t> offsets) const {
  size_t column = find(header, kOffset) - header.begin();
  auto writeRow = [&](std::vector<std::string> cells, std::string offset) {
    cells.resize(std::max(cells.size(), column + 1));
    cells[column] = std::move(offset);
    writeCsvRow(os, cells);
  };
  writeRow(header, kOffset.str());
  for (auto [row, offset] : zip_equal(rows, offsets))
    writeRow(row.cells, std::to_string(offset));
}
