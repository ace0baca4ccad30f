// Runs the row parser on length-prefixed inputs from stdin, each in an allocation of its exact
// size, so that the address sanitiser sees any read past the end. Prints how many it accepted.
#include <cstdio>
#include <memory>

#include "text/parse.h"

int main() {
  using namespace gpusvm::text;
  long accepted = 0;
  for (std::uint32_t size; std::fread(&size, sizeof size, 1, stdin) == 1;) {
    const std::unique_ptr<char[]> text(new char[size]);
    if (std::fread(text.get(), 1, size, stdin) != size) return 1;
    bool faulty = false;
    for (const int n_leading : {1, 3}) {
      for (const auto piece : split_pieces({text.get(), size}, 40)) {
        ParsedRows rows;
        Parser(piece, n_leading, rows).run();
        const auto token = rows.fault.token;
        if (std::count(token.begin(), token.end(), '\n')) return 1;
        const auto is_finite = [](double label) { return std::isfinite(label); };
        const bool finite = std::all_of(rows.leading.begin(), rows.leading.end(), is_finite);
        faulty |= n_leading == 1 && (rows.fault.cause || !finite);
      }
    }
    accepted += !faulty;
  }
  std::printf("%ld\n", accepted);
}
