// Matrix products by BLAS, on our threads.
//
// OpenBLAS's threads spin until every one of them has arrived, so on a busy machine each of a
// solver's thousands of short calls costs a scheduler tick. While we call it, it is held to one
// thread, and our pool, which never waits for an absent worker, shares the product out.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <vector>

#include "cpu/core/simd.h"

namespace nb = nanobind;
using namespace gpusvm;

namespace {

// A part with fewer multiply-adds takes less time than waking a thread.
constexpr double kLeastPart = 1 << 20;

// Holds each OpenBLAS to one thread, from the first `enter` on any thread to the last `leave`.
// The GIL guards it. In Python, Ctrl-C could fall between a change and its undoing.
class OneBlasThread {
 public:
  void add_library(std::uintptr_t get, std::uintptr_t set) {
    libraries_.push_back({reinterpret_cast<int (*)()>(get), reinterpret_cast<void (*)(int)>(set)});
  }

  void enter() {
    if (holders_++) return;
    for (Library& each : libraries_) {
      if ((each.before = each.get()) > 1) each.set(1);
    }
  }

  void leave() {
    if (holders_ == 1) restore();
    holders_ = std::max(holders_ - 1, 0);
  }

  // A forked child has none of the threads that would have left.
  void reset() {
    if (holders_) restore();
    holders_ = 0;
  }

  // The user's limit on BLAS's threads; 1 for a BLAS that we do not hold, which uses its own.
  int allowed() const {
    int least = libraries_.empty() ? 1 : libraries_[0].before;
    for (const Library& each : libraries_) least = std::min(least, each.before);
    return least;
  }

 private:
  struct Library {
    int (*get)();
    void (*set)(int);
    int before = 1;
  };

  // A count that the user has set meanwhile stays.
  void restore() {
    for (const Library& each : libraries_) {
      if (each.before > 1 && each.get() == 1) each.set(each.before);
    }
  }

  std::vector<Library> libraries_;
  int holders_ = 0;
};

// OpenBLAS maps a buffer of 32 or 128 MB for each concurrent call, and ends the process if that
// fails. So under a limit on the address space, calls overlap only if there is ample room.
bool has_room_for([[maybe_unused]] Index calls) {
#ifdef __linux__
  const std::size_t bytes = calls * (Index(160) << 20);
  void* const probe = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return probe != MAP_FAILED && munmap(probe, bytes) == 0;
#else
  return true;  // no other system enforces such a limit
#endif
}

using Triple = std::array<Index, 3>;  // rows, columns and depth of a product

// How many pieces each side is cut into, so that there are `parts` blocks, close to cubes.
Triple cuts(const Triple& sizes, Index parts) {
  Triple count{1, 1, 1};
  for (Index factor = 2; parts > 1; ++factor) {
    for (; parts % factor == 0; parts /= factor) {
      // A cut of the depth needs a copy of the result, so it has to gain more.
      const Triple length{sizes[0] / count[0], sizes[1] / count[1], sizes[2] / count[2] / 8};
      count[std::max_element(length.begin(), length.end()) - length.begin()] *= factor;
    }
  }
  return count;
}

template <typename T>
using Stored = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

// out += scale * A @ B. Each array has contiguous rows, `strides` entries apart in the order out,
// a, b. A is `a` or its transpose, and likewise B. `routine` is Fortran's gemm for T.
template <typename T>
void accumulate(const OneBlasThread& held, nb::capsule routine, Stored<T> out, Stored<const T> a,
                bool a_transposed, Stored<const T> b, bool b_transposed, std::array<int, 3> strides,
                T scale) {
  using Gemm = void(const char*, const char*, const int*, const int*, const int*, const T*,
                    const T*, const int*, const T*, const int*, const T*, T*, const int*);
  const auto gemm = reinterpret_cast<Gemm*>(routine.data());
  const Index rows = out.shape(0), columns = out.shape(1);
  const Triple sizes{rows, columns, Index(a.shape(!a_transposed))};
  const double most = std::min(held.allowed(), max_threads());
  Index parts = std::clamp(double(out.size()) * sizes[2] / kLeastPart, 1.0, most);
  while (parts > 1 && !has_room_for(parts)) parts /= 2;
  const Triple count = cuts(sizes, parts);
  const auto layers = Buffer<T>::zeros((count[2] - 1) * rows * columns);

  run_released([&](Job& job) {
    job.parallel_for(parts, parts, [&](Index part, int) {
      const Triple place{part % count[0], part / count[0] % count[1], part / count[0] / count[1]};
      Triple first;
      int size[3];
      for (int side = 0; side < 3; ++side) {
        const Index step = round_up(ceil_div(sizes[side], count[side]), 8);
        first[side] = place[side] * step;
        size[side] = int(std::min(step, sizes[side] - first[side]));
        if (size[side] <= 0) return;
      }
      const auto [i, j, k] = first;
      const int stride = place[2] ? int(columns) : strides[0];
      T* const target = place[2] ? layers.data() + (place[2] - 1) * rows * columns : out.data();
      const T one = 1;
      // Fortran sees each array transposed, so it computes B' A'.
      gemm(b_transposed ? "T" : "N", a_transposed ? "T" : "N", &size[1], &size[0], &size[2], &scale,
           b.data() + (b_transposed ? j * strides[2] + k : k * strides[2] + j), &strides[2],
           a.data() + (a_transposed ? k * strides[1] + i : i * strides[1] + k), &strides[1], &one,
           target + i * stride + j, &stride);
    });
    for (Index line = 0; line < (count[2] - 1) * rows; ++line) {
      T* const target = out.data() + line % rows * strides[0];
      for (Index j = 0; j < columns; ++j) target[j] += layers[line * columns + j];
    }
  });
}

template <typename T>
void bind_accumulate(nb::class_<OneBlasThread>& type) {
  const auto exact = nb::arg().noconvert();
  type.def("accumulate", &accumulate<T>, nb::arg(), exact, exact, nb::arg(), exact, nb::arg(),
           nb::arg(), nb::arg());
}

}  // namespace

void bind_blas(nb::module_ module) {
  nb::class_<OneBlasThread> type(module, "OneBlasThread");
  type.def(nb::init<>())
      .def("add_library", &OneBlasThread::add_library)
      .def("reset", &OneBlasThread::reset)
      .def("__enter__", &OneBlasThread::enter)
      .def("__exit__", [](OneBlasThread& self, nb::args) { self.leave(); });
  bind_accumulate<float>(type);
  bind_accumulate<double>(type);
}
