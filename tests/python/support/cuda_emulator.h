// What g++ needs to compile a module's CUDA source, and to run its threads one after another.

#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define __launch_bounds__(...)

using std::isnan;

template <class To, class From> To bits_as(From x) {
  To y;
  std::memcpy(&y, &x, sizeof y);
  return y;
}
#define __int_as_float bits_as<float, int>
#define __uint_as_float bits_as<float, unsigned>
#define __longlong_as_double bits_as<double, long long>

template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
inline int __clzll(int64_t x) { return __builtin_clzll(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double rsqrt(double x) { return 1 / sqrt(x); }

static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;

namespace emulator {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK = 1 << 17;
enum State { RUNNING, AT_BARRIER, DONE };

static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static State states[MOST_THREADS];
static uint64_t offered[MOST_THREADS];
static int current;
static void (*body)();
static const struct Argument* arguments;

// While one lives, the processor treats subnormals as zero, or does not.
struct Flushing {
#ifdef __SSE__
  unsigned before = _mm_getcsr();
  Flushing(bool on) { _mm_setcsr(on ? before | 0x8040 : before & ~0x8040); }
  ~Flushing() { _mm_setcsr(before); }
#else
  uint64_t before = __builtin_aarch64_get_fpcr64();
  Flushing(bool on) { __builtin_aarch64_set_fpcr64(on ? before | 1 << 24 : before & ~(1ul << 24)); }
  ~Flushing() { __builtin_aarch64_set_fpcr64(before); }
#endif
};
static bool flushes;
#define UNFLUSHED(value) \
  (emulator::flushes ? [&] { emulator::Flushing off(false); auto y = value; return y; }() : value)

struct Argument {  // TVMFFIAny
  int64_t kind;
  union {
    int64_t integer;
    double real;
    void* pointer;
  };

  template <class T> operator T*() const { return static_cast<T*>(pointer); }
  operator float() const { return real; }
  operator double() const { return real; }
  operator int() const { return integer; }
  operator int64_t() const { return integer; }
};

inline void run_body() {
  Flushing mode(flushes);
  body();
}

inline void pause(State state) {
  states[current] = state;
  swapcontext(&fibers[current], &scheduler);
}

inline void select_thread(int n) {
  current = n;
  threadIdx = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
}

// Each warp runs up to the next barrier before any other starts, which shows a missing barrier.
inline void run_cooperating_threads(int threads) {
  for (int n = 0; n < threads; n++) {
    if (!fibers[n].uc_stack.ss_sp) getcontext(&fibers[n]);
    fibers[n].uc_stack = {stacks[n], 0, STACK};
    makecontext(&fibers[n], [] { run_body(), pause(DONE); }, 0);
    states[n] = AT_BARRIER;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int first = 0; first < threads; first += WARP) {
      int end = min(first + WARP, threads);
      for (int n = first; n < end; n++)
        if (states[n] == AT_BARRIER) states[n] = RUNNING, waiting = true;
      for (bool running = true; running;) {
        running = false;
        for (int n = first; n < end; n++) {
          if (states[n] != RUNNING) continue;
          select_thread(n);
          swapcontext(&scheduler, &fibers[n]);
          running = true;
        }
      }
    }
  }
}

// `axes` says what each argument after the kernel's own is: 0 to 2 the grid, 3 to 5 the block.
inline int launch(void (*call)(), const Argument* given, int count, const char* axes, bool cooperates) {
  int64_t sizes[6] = {1, 1, 1, 1, 1, 1};
  for (int n = 0; axes[n]; n++) sizes[axes[n] - '0'] = max(given[count + n].integer, 1);
  int64_t threads = sizes[3] * sizes[4] * sizes[5];
  if (sizes[0] > INT32_MAX || max(sizes[1], sizes[2]) > 65535 || threads > MOST_THREADS) {
    std::fputs("a GPU would refuse this launch\n", stderr);
    std::abort();
  }
  gridDim = dim3(sizes[0], sizes[1], sizes[2]), blockDim = dim3(sizes[3], sizes[4], sizes[5]);
  body = call, arguments = given;
  for (int64_t n = sizes[0] * sizes[1] * sizes[2]; n--;) {  // Backwards: no order is promised.
    blockIdx = make_uint3(n % sizes[0], n / sizes[0] % sizes[1], n / sizes[0] / sizes[1]);
    if (cooperates) run_cooperating_threads(threads);
    else for (int thread = threads; thread--;) select_thread(thread), run_body();
  }
  return 0;
}

}  // namespace emulator

inline void __syncthreads() { emulator::pause(emulator::AT_BARRIER); }
inline void __syncwarp() { emulator::pause(emulator::RUNNING); }
inline unsigned __activemask() { return ~0u; }

template <class T> T __shfl_sync(unsigned, T value, int lane, int width) {
  using namespace emulator;
  std::memcpy(&offered[current], &value, sizeof value);
  __syncwarp();
  std::memcpy(&value, &offered[current - current % width + lane % width], sizeof value);
  __syncwarp();
  return value;
}

template <class T> T __shfl_down_sync(unsigned mask, T value, int distance, int width) {
  int lane = emulator::current % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}

// Tensor cores. A fragment is a row-major matrix, cut into one piece for each lane.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
enum { mem_row_major };
namespace precision {
struct tf32;
}

inline float __float_to_tf32(float x) {
  return x != x ? x : bits_as<float>((bits_as<unsigned>(x) + 0x1000) & ~0x1FFFu);
}

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static constexpr int columns = std::is_same_v<Use, matrix_a> ? K : N;
  static constexpr int rows = std::is_same_v<Use, matrix_b> ? K : M;
  static constexpr int num_elements = rows * columns / emulator::WARP;
  float x[num_elements];

  static int place(int i) { return emulator::current % emulator::WARP * num_elements + i; }
  template <class E> static E& at(E* matrix, int pitch, int i) {
    if (uintptr_t(matrix) % 32 || pitch * sizeof(E) % 16) std::abort();
    return matrix[place(i) / columns * pitch + place(i) % columns];
  }
};

template <class F> void fill_fragment(F& f, float value) {
  for (float& x : f.x) x = value;
}

template <class F, class E> void load_matrix_sync(F& f, const E* matrix, int pitch) {
  for (int i = 0; i < F::num_elements; i++) f.x[i] = float(F::at(matrix, pitch, i));
}

template <class F> void store_matrix_sync(float* matrix, const F& f, int pitch, int) {
  for (int i = 0; i < F::num_elements; i++) F::at(matrix, pitch, i) = f.x[i];
}

template <class C, class A, class B> void mma_sync(C& d, const A& a, const B& b, const C& c) {
  static float left[A::rows * A::columns], right[B::rows * B::columns];
  for (int i = 0; i < A::num_elements; i++) left[A::place(i)] = a.x[i];
  for (int i = 0; i < B::num_elements; i++) right[B::place(i)] = b.x[i];
  __syncwarp();
  for (int i = 0; i < C::num_elements; i++) {
    int row = C::place(i) / C::columns, column = C::place(i) % C::columns;
    float total = c.x[i];
    for (int k = 0; k < A::columns; k++) total += left[row * A::columns + k] * right[k * B::columns + column];
    d.x[i] = total;
  }
  __syncwarp();
}

}  // namespace nvcuda::wmma
