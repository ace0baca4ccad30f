// Parses rows of the form "number... index:value...", as in LIBSVM data and model files.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#ifndef __cpp_lib_to_chars
#include <clocale>
#include <cstdlib>
#include <string>
#ifdef __APPLE__
#include <xlocale.h>
#endif
#endif

namespace gpusvm::text {

// One less than INT32_MAX, so that the count of columns fits 32 bits even with index 0.
constexpr std::uint64_t kMaxIndex = 2147483646;

// The causes are the keys of CAUSES in gpusvm/formats/rows.py.
struct Fault {
  const char* cause = nullptr;
  std::string_view token;
};

struct ParsedRows {
  std::vector<double> leading, values;
  std::vector<std::int32_t> indices;
  std::vector<std::int64_t> ends;   // of each row in `indices`
  std::vector<std::int64_t> lines;  // the line of each row, from 0
  std::int64_t n_lines = 0;         // line breaks passed; after a fault, the line at fault
  Fault fault;
};

inline bool is_blank(char c) { return c == ' ' || c == '\t'; }
inline bool is_break(char c) { return c == '\n' || c == '\r'; }
inline bool ends_token(char c) { return is_blank(c) || is_break(c) || c == '#'; }

// Reads the number at `first`, and returns its end; null if there is none. Underflow gives zero,
// and overflow infinity.
inline const char* read_double(const char* first, const char* last, double& value) {
#ifdef __cpp_lib_to_chars
  const auto parsed = std::from_chars(first, last, value);
  if (parsed.ec == std::errc::result_out_of_range) {
    // A wider type tells underflow from overflow; beyond that, the exponent's sign.
    long double wide = std::find(first + 1, parsed.ptr, '-') == parsed.ptr;
    std::from_chars(first, parsed.ptr, wide);
    value = std::abs(wide) < 1 ? 0 : HUGE_VAL;
  }
  return parsed.ptr == first ? nullptr : parsed.ptr;
#else
  // Apple's library has from_chars only for integers. strtod would also take hexadecimal numbers,
  // white space and a second plus sign.
  static const locale_t kPlain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string token(first, std::find_if(first, last, ends_token));
  const auto is_foreign = [](char c) { return c == 'x' || c == 'X' || c == '\v' || c == '\f'; };
  if (token[0] == '+' || std::any_of(token.begin(), token.end(), is_foreign)) return nullptr;
  char* end;
  value = strtod_l(token.c_str(), &end, kPlain);
  return end == token.c_str() ? nullptr : first + (end - token.c_str());
#endif
}

class Parser {
 public:
  Parser(std::string_view text, std::int64_t n_leading, ParsedRows& rows)
      : at_(text.data()), end_(text.data() + text.size()), n_leading_(n_leading), rows_(rows) {}

  void run() {
    while (at_ < end_) {
      skip("\xEF\xBB\xBF");  // on any line, as files get concatenated
      if (next_token() && !read_row()) return;
      while (at_ < end_ && !is_break(*at_)) ++at_;
      if (skip("\r\n") || skip("\n") || skip("\r")) ++rows_.n_lines;
    }
  }

 private:
  bool skip(std::string_view prefix) {
    if (std::string_view(at_, end_ - at_).substr(0, prefix.size()) != prefix) return false;
    at_ += prefix.size();
    return true;
  }

  bool next_token() {
    while (at_ < end_ && is_blank(*at_)) ++at_;
    token_ = at_;
    return at_ < end_ && !ends_token(*at_);
  }

  bool fail(const char* cause) {
    rows_.fault = {cause,
                   std::string_view(token_, std::find_if(token_, end_, ends_token) - token_)};
    return false;
  }

  bool read_number(double& value, const char* cause) {
    if (end_ - at_ > 1 && at_[0] == '+' && at_[1] != '-') ++at_;
    const char* const next = read_double(at_, end_, value);
    if (!next) return fail(cause);
    at_ = next;
    return at_ == end_ || ends_token(*at_) || fail(cause);
  }

  // Leading numbers may be NaN or infinite, as the labels of a test file may; values may not.
  bool read_row() {
    double value;
    for (std::int64_t i = 0; i < n_leading_; ++i) {
      if (!next_token()) return fail("short");
      if (!read_number(value, "leading")) return false;
      rows_.leading.push_back(value);
    }
    if (next_token() && skip("qid:") && !read_number(value, "value")) return false;

    const std::size_t first = rows_.indices.size();
    std::int64_t previous = -1;
    bool sorted = true;
    while (next_token()) {
      skip("+");
      std::uint64_t index = 0;
      const auto parsed = std::from_chars(at_, end_, index);
      if (parsed.ptr == at_ || parsed.ptr == end_ || *parsed.ptr != ':') return fail("pair");
      if (parsed.ec != std::errc() || index > kMaxIndex) return fail("index");
      at_ = parsed.ptr + 1;
      if (!read_number(value, "value")) return false;
      if (!std::isfinite(value)) return fail("not finite");
      sorted &= std::int64_t(index) > previous;
      previous = index;
      rows_.indices.push_back(std::int32_t(index));
      rows_.values.push_back(value);
    }
    if (!sorted && !sort_row(first)) return false;
    rows_.ends.push_back(rows_.indices.size());
    rows_.lines.push_back(rows_.n_lines);
    return true;
  }

  bool sort_row(std::size_t first) {
    pairs_.clear();
    for (std::size_t i = first; i < rows_.indices.size(); ++i) {
      pairs_.emplace_back(rows_.indices[i], rows_.values[i]);
    }
    std::sort(pairs_.begin(), pairs_.end());
    for (std::size_t i = 0; i < pairs_.size(); ++i) {
      if (i > 0 && pairs_[i].first == pairs_[i - 1].first) {
        rows_.indices.back() = pairs_[i].first;  // where the caller finds the index to name
        return fail("repeat");
      }
      std::tie(rows_.indices[first + i], rows_.values[first + i]) = pairs_[i];
    }
    return true;
  }

  const char *at_, *end_, *token_ = nullptr;
  std::int64_t n_leading_;
  ParsedRows& rows_;
  std::vector<std::pair<std::int32_t, double>> pairs_;
};

// Cuts the text after a line feed about every `size` bytes.
inline std::vector<std::string_view> split_pieces(std::string_view text, std::size_t size) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find('\n', size), text.size() - 1) + 1;
    pieces.push_back(text.substr(0, length));
    text.remove_prefix(length);
  }
  return pieces;
}

}  // namespace gpusvm::text
