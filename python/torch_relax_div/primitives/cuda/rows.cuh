// A block of threads works on one row.
constexpr int ROW_THREADS = 256;

// A stable merge sort, in which each element finds its place by searching the neighbouring run.
template <typename Key>
__device__ void merge_sort_row(int64_t row, const Key* keys, int64_t* order, int64_t* spare,
                               int64_t length) {
  keys += row * length;
  int64_t *result = order + row * length, *from = result, *to = spare + row * length;
  for (int64_t i = threadIdx.x; i < length; i += ROW_THREADS) from[i] = i;
  __syncthreads();
  for (int64_t run = 1; run < length; run *= 2) {
    for (int64_t i = threadIdx.x; i < length; i += ROW_THREADS) {
      int64_t own = i & -run, other = own ^ run;
      int64_t low = other, high = other + run < length ? other + run : length;
      Key key = keys[from[i]];
      while (low < high) {
        int64_t middle = (low + high) / 2;
        Key rival = keys[from[middle]];
        if (rival < key || (rival == key && other < own)) low = middle + 1;
        else high = middle;
      }
      to[(own & other) + (i - own) + (low - other)] = from[i];
    }
    __syncthreads();
    int64_t* merged = to;
    to = from, from = merged;
  }
  for (int64_t i = threadIdx.x; i < length && from != result; i += ROW_THREADS) result[i] = from[i];
}

// Whether position i sorts before position j. No position, -1, sorts last.
template <typename Key>
__device__ bool sorts_before(const Key* keys, int64_t i, int64_t j) {
  return i >= 0 && (j < 0 || keys[i] < keys[j] || (keys[i] == keys[j] && i < j));
}

// The first `count` positions of the sort. Each round finds the least after the previous one.
template <typename Key>
__device__ void smallest_of_row(int64_t row, const Key* keys, int64_t* order, int64_t length,
                                int64_t count) {
  __shared__ int64_t least[ROW_THREADS];
  keys += row * length;
  for (int64_t rank = 0, previous = -1; rank < count; rank++) {
    int64_t best = -1;
    for (int64_t i = threadIdx.x; i < length; i += ROW_THREADS)
      if ((rank == 0 || sorts_before(keys, previous, i)) && sorts_before(keys, i, best)) best = i;
    least[threadIdx.x] = best;
    __syncthreads();
    for (int span = ROW_THREADS / 2; span > 0; span /= 2) {
      if (threadIdx.x < span && sorts_before(keys, least[threadIdx.x + span], least[threadIdx.x]))
        least[threadIdx.x] = least[threadIdx.x + span];
      __syncthreads();
    }
    previous = least[0];
    if (threadIdx.x == 0) order[row * count + rank] = previous;
    __syncthreads();
  }
}

template <typename Sum, typename T>
__device__ Sum plus(Sum total, T term) { return total + term; }

// Fast math would flush a subnormal.
inline __device__ float plus(float x0, float x1) {
  float y; asm("add.rn.f32 %0, %1, %2;" : "=f"(y) : "f"(x0), "f"(x1)); return y;
}

// Each thread sums a piece of the row, and starts again from the sum of the pieces before it.
template <typename Sum, typename T>
__device__ void running_sum_of_row(int64_t row, const T* terms, T* sums, int64_t length,
                                   int64_t stride) {
  __shared__ Sum pieces[ROW_THREADS];
  int64_t start = row / stride * length * stride + row % stride;
  int64_t span = (length + ROW_THREADS - 1) / ROW_THREADS, first = threadIdx.x * span;
  int64_t end = first + span < length ? first + span : length;
  Sum total = 0;
  for (int64_t i = first; i < end; i++) total = plus(total, terms[start + i * stride]);
  pieces[threadIdx.x] = total;
  __syncthreads();
  total = 0;
  for (int piece = 0; piece < threadIdx.x; piece++) total = plus(total, pieces[piece]);
  for (int64_t i = first; i < end; i++)
    sums[start + i * stride] = total = plus(total, terms[start + i * stride]);
}
