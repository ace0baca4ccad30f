// Python's view of the row parser, and the writer that is its inverse.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "cpu/threads.h"
#include "text/parse.h"

namespace nb = nanobind;
using namespace gpusvm;
using text::Rows;

namespace {

constexpr std::size_t kPieceBytes = 1 << 17;
constexpr Index kPieceNumbers = 1 << 14;

template <typename T, int ndim = 1>
using Input = nb::ndarray<const T, nb::ndim<ndim>, nb::c_contig, nb::device::cpu>;

// One member of every piece, end to end; `offset(piece)` is added to each piece's entries.
template <typename T, typename Offset>
auto joined(const std::vector<Rows>& pieces, std::vector<T> Rows::* member, Offset offset) {
  std::size_t size = 0;
  for (const Rows& piece : pieces) size += (piece.*member).size();
  T* data = new T[size + 1];
  nb::capsule owner(data, [](void* p) noexcept { delete[] static_cast<T*>(p); });
  T *out = data, shift = 0;
  for (const Rows& piece : pieces) {
    for (T entry : piece.*member) *out++ = shift ? entry + shift : entry;
    shift += T(offset(piece));
  }
  return nb::ndarray<nb::numpy, T>(data, {size}, owner);
}

nb::tuple parse(nb::bytes data, Index n_leading) {
  const auto texts = text::split_pieces({data.c_str(), data.size()}, kPieceBytes);
  std::vector<Rows> pieces(texts.size());
  run_released([&](Job& job) {
    job.parallel_for(texts.size(), max_threads(), [&](Index i, int) {
      Rows rows;  // local, or neighbouring threads would share cache lines
      text::Parser(texts[i], n_leading, rows).run();
      pieces[i] = std::move(rows);
    });
  });
  Index n_lines = 0;
  for (const Rows& piece : pieces) {
    n_lines += piece.n_lines;
    if (const auto [cause, token] = piece.fault; cause) {
      const int index = piece.indices.empty() ? 0 : piece.indices.back();
      return nb::make_tuple(
          n_lines, nb::make_tuple(cause, nb::bytes(token.data(), token.size()), index), nb::none());
    }
  }
  const auto none = [](const Rows&) { return 0; };
  return nb::make_tuple(
      n_lines, nb::none(),
      nb::make_tuple(joined(pieces, &Rows::leading, none),
                     joined(pieces, &Rows::ends, [](const Rows& r) { return r.indices.size(); }),
                     joined(pieces, &Rows::indices, none), joined(pieces, &Rows::values, none),
                     joined(pieces, &Rows::lines, [](const Rows& r) { return r.n_lines; })));
}

// As printf's %.{digits}g, or with zero digits the shortest text that reads back exactly.
void append(std::string& out, double value, int digits) {
  char buffer[40];
  char* const end = buffer + sizeof buffer;
  out.append(buffer, digits
                         ? std::to_chars(buffer, end, value, std::chars_format::general, digits).ptr
                         : std::to_chars(buffer, end, value).ptr);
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
      std::string out;
      for (Index row = piece * step; row < std::min(n_rows, (piece + 1) * step); ++row) {
        for (Index j = 0; j < width; ++j) {
          append(out, leading(row, j), j ? digits : first_digits);
          out += ' ';
        }
        for (Index j = starts[row]; j < starts[row + 1]; ++j) {
          char index[12];
          out.append(index, std::to_chars(index, index + sizeof index, indices(j)).ptr);
          out += ':';
          append(out, values(j), digits);
          out += ' ';
        }
        if (!trailing_space && !out.empty() && out.back() == ' ') out.pop_back();
        out += '\n';
      }
      pieces[piece] = std::move(out);
    });
  });
  std::string whole;
  for (const std::string& piece : pieces) whole += piece;
  return nb::bytes(whole.data(), whole.size());
}

}  // namespace

NB_MODULE(MODULE_NAME, module) {
  module.attr("MAX_INDEX") = text::kMaxIndex;
  module.def("parse", parse,
             "(line breaks, fault or None, arrays or None) for whole lines of text");
  module.def("format", format, "The text of the rows");
}
