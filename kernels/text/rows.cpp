// Python's view of the row parser, and the writer that is its inverse.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "cpu/core/threads.h"
#include "text/parse.h"

namespace nb = nanobind;
using namespace gpusvm;
using text::ParsedRows;

namespace {

constexpr std::size_t kPieceBytes = 1 << 17;
constexpr Index kPieceNumbers = 1 << 14;
constexpr Index kLongestNumber = 26, kLongestIndex = 11;

template <typename T, int ndim = 1>
using Input = nb::ndarray<const T, nb::ndim<ndim>, nb::c_contig, nb::device::cpu>;

// One member of every piece, end to end; `offset(piece)` is added to each piece's entries.
template <typename T, typename Offset>
auto joined(const std::vector<ParsedRows>& pieces, std::vector<T> ParsedRows::* member,
            Offset offset) {
  std::size_t size = 0;
  for (const ParsedRows& piece : pieces) size += (piece.*member).size();
  T* data = new T[size + 1];
  nb::capsule owner(data, [](void* p) noexcept { delete[] static_cast<T*>(p); });
  T *out = data, shift = 0;
  for (const ParsedRows& piece : pieces) {
    for (T entry : piece.*member) *out++ = shift ? entry + shift : entry;
    shift += T(offset(piece));
  }
  return nb::ndarray<nb::numpy, T>(data, {size}, owner);
}

nb::tuple parse(nb::bytes data, Index n_leading) {
  const auto texts = text::split_pieces({data.c_str(), data.size()}, kPieceBytes);
  std::vector<ParsedRows> pieces(texts.size());
  run_released([&](Job& job) {
    job.parallel_for(texts.size(), max_threads(), [&](Index i, int) {
      ParsedRows rows;  // local, or neighbouring threads would share cache lines
      text::Parser(texts[i], n_leading, rows).run();
      pieces[i] = std::move(rows);
    });
  });
  Index n_lines = 0;
  for (const ParsedRows& piece : pieces) {
    n_lines += piece.n_lines;
    if (const auto [cause, token] = piece.fault; cause) {
      const int index = piece.indices.empty() ? 0 : piece.indices.back();
      return nb::make_tuple(
          n_lines, nb::make_tuple(cause, nb::bytes(token.data(), token.size()), index), nb::none());
    }
  }
  const auto none = [](const ParsedRows&) { return 0; };
  return nb::make_tuple(
      n_lines, nb::none(),
      nb::make_tuple(
          joined(pieces, &ParsedRows::leading, none),
          joined(pieces, &ParsedRows::ends, [](const ParsedRows& r) { return r.indices.size(); }),
          joined(pieces, &ParsedRows::indices, none), joined(pieces, &ParsedRows::values, none),
          joined(pieces, &ParsedRows::lines, [](const ParsedRows& r) { return r.n_lines; })));
}

// %.{digits}g for the numbers that need no exponent and are not near a tie. Null for the others.
char* write_plain(char* out, double value, int digits) {
  static constexpr double kPowers[] = {1,   1e1, 1e2, 1e3,  1e4,  1e5, 1e6,
                                       1e7, 1e8, 1e9, 1e10, 1e11, 1e12};
  const double size = std::abs(value);
  if (size >= 1 && size < kPowers[std::min(digits ? digits : 5, 12)] && size == Index(size)) {
    return std::to_chars(out, out + 20, Index(value)).ptr;
  }
  if (digits == 0 || digits > 8 || !(size >= 1e-3 && size < kPowers[digits - 1])) return nullptr;
  int decimals = 0;
  while (size * kPowers[decimals] < kPowers[digits - 1]) ++decimals;
  const double scaled = size * kPowers[decimals];
  Index whole = Index(scaled + 0.5);
  if (std::abs(scaled - whole) > 0.4999) return nullptr;
  while (decimals > 0 && whole % 10 == 0) whole /= 10, --decimals;
  char reversed[24], *at = reversed;
  for (int place = 0; whole > 0 || place <= decimals; whole /= 10) {
    *at++ = char('0' + whole % 10);
    if (++place == decimals) *at++ = '.';
  }
  if (value < 0) *at++ = '-';
  return std::reverse_copy(reversed, at, out);
}

// As printf's %.{digits}g, or with zero digits the shortest text that reads back exactly.
char* write(char* out, double value, int digits) {
  if (char* const end = write_plain(out, value, digits)) return end;
  char* const limit = out + kLongestNumber;
  return digits ? std::to_chars(out, limit, value, std::chars_format::general, digits).ptr
                : std::to_chars(out, limit, value).ptr;
}

nb::bytes format(Input<double, 2> leading, Input<Index> indptr, Input<std::int32_t> indices,
                 Input<double> values, int first_digits, int digits, bool trailing_space) {
  const Index n_rows = leading.shape(0), width = leading.shape(1);
  const Index* starts = indptr.data();
  if (Index(indptr.size()) != n_rows + 1 || starts[0] < 0 ||
      !std::is_sorted(starts, starts + n_rows + 1) || starts[n_rows] > Index(indices.size()) ||
      indices.size() != values.size() || std::min(digits, first_digits) < 0 ||
      std::max(digits, first_digits) > 17) {
    throw nb::value_error("inconsistent rows");
  }
  const Index step =
      std::max<Index>(1, kPieceNumbers * n_rows / (leading.size() + values.size() + 1));
  std::vector<std::string> pieces((n_rows + step - 1) / step);
  run_released([&](Job& job) {
    job.parallel_for(pieces.size(), max_threads(), [&](Index piece, int) {
      const Index first = piece * step, end = std::min(n_rows, first + step);
      const std::unique_ptr<char[]> text(
          new char[(end - first) * (width * (kLongestNumber + 1) + 1) +
                   (starts[end] - starts[first]) * (kLongestIndex + kLongestNumber + 2)]);
      char* out = text.get();
      for (Index row = first; row < end; ++row) {
        for (Index j = 0; j < width; ++j) {
          out = write(out, leading(row, j), j ? digits : first_digits);
          *out++ = ' ';
        }
        for (Index j = starts[row]; j < starts[row + 1]; ++j) {
          out = std::to_chars(out, out + kLongestIndex, indices(j)).ptr;
          *out++ = ':';
          out = write(out, values(j), digits);
          *out++ = ' ';
        }
        if (!trailing_space && out > text.get() && out[-1] == ' ') --out;
        *out++ = '\n';
      }
      pieces[piece].assign(text.get(), out);
    });
  });
  std::size_t size = 0;
  for (const std::string& piece : pieces) size += piece.size();
  nb::bytes whole(static_cast<const char*>(nullptr), size);
  char* out = const_cast<char*>(whole.c_str());
  for (const std::string& piece : pieces) out = std::copy(piece.begin(), piece.end(), out);
  return whole;
}

}  // namespace

void bind_text(nb::module_ module) {
  module.def("parse", parse,
             "(line breaks, fault or None, arrays or None) for whole lines of text");
  module.def("format", format, "The text of the rows");
}
