#include <mma.h>

// Copies a tile of a row-major matrix to shared memory, with zeros past the matrix's edges.
template <int ROWS, int COLUMNS, int PITCH, typename T>
__device__ void stage_tile(T* tile, const T* matrix, int64_t rows, int64_t columns, int64_t top,
                           int64_t left) {
  constexpr int RUN = sizeof(uint4) / sizeof(T);
  for (int i = threadIdx.x * RUN; i < ROWS * COLUMNS; i += blockDim.x * RUN) {
    T* target = tile + i / COLUMNS * PITCH + i % COLUMNS;
    int64_t row = top + i / COLUMNS, column = left + i % COLUMNS;
    if (row < rows && column < columns && columns % RUN == 0) {
      *(uint4*)target = *(const uint4*)(matrix + row * columns + column);
    } else {
      for (int j = 0; j < RUN; j++)
        target[j] = row < rows && column + j < columns ? matrix[row * columns + column + j] : T(0.f);
    }
  }
}

template <typename Fragment>
__device__ void round_fragment(Fragment&, const void*) {}

template <typename Fragment>
__device__ void round_fragment(Fragment& fragment, const float*) {
  for (int i = 0; i < fragment.num_elements; i++)
    fragment.x[i] = nvcuda::wmma::__float_to_tf32(fragment.x[i]);
}

// A block of four warps computes 64 x 64 elements of one product in a batch.
template <typename Precision, typename T>
__device__ void tensor_core_product(int64_t block, const T* a, const T* b, float* c, int64_t rows,
                                    int64_t columns, int64_t depth) {
  namespace wmma = nvcuda::wmma;
  constexpr int TILE = 64, SLICE = 32, STEP = 32 / sizeof(T);
  // Padding spreads a column over the memory banks.
  constexpr int A_PITCH = SLICE + STEP / 2, B_PITCH = TILE + STEP / 2, C_PITCH = TILE + 4;
  __shared__ alignas(32) T a_tile[TILE * A_PITCH];
  __shared__ alignas(32) T b_tile[SLICE * B_PITCH];
  __shared__ alignas(32) float c_tile[TILE * C_PITCH];

  int64_t down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE;
  int64_t top = block % down * TILE, left = block / down % across * TILE;
  int64_t matrix = block / down / across;
  a += matrix * rows * depth, b += matrix * depth * columns, c += matrix * rows * columns;
  int warp_top = threadIdx.x / 64 * 32, warp_left = threadIdx.x / 32 % 2 * 32;

  wmma::fragment<wmma::accumulator, 16, 16, STEP, float> sums[2][2];
  for (int i = 0; i < 4; i++) wmma::fill_fragment(sums[i / 2][i % 2], 0.f);
  for (int64_t start = 0; start < depth; start += SLICE) {
    stage_tile<TILE, SLICE, A_PITCH>(a_tile, a, rows, depth, top, start);
    stage_tile<SLICE, TILE, B_PITCH>(b_tile, b, depth, columns, start, left);
    __syncthreads();
    for (int k = 0; k < SLICE; k += STEP) {
      wmma::fragment<wmma::matrix_a, 16, 16, STEP, Precision, wmma::row_major> x[2];
      wmma::fragment<wmma::matrix_b, 16, 16, STEP, Precision, wmma::row_major> y[2];
      for (int i = 0; i < 2; i++) {
        wmma::load_matrix_sync(x[i], a_tile + (warp_top + 16 * i) * A_PITCH + k, A_PITCH);
        wmma::load_matrix_sync(y[i], b_tile + k * B_PITCH + warp_left + 16 * i, B_PITCH);
        round_fragment(x[i], a), round_fragment(y[i], b);
      }
      for (int i = 0; i < 4; i++)
        wmma::mma_sync(sums[i / 2][i % 2], x[i / 2], y[i % 2], sums[i / 2][i % 2]);
    }
    __syncthreads();
  }

  for (int i = 0; i < 4; i++) {
    float* corner = c_tile + (warp_top + i / 2 * 16) * C_PITCH + warp_left + i % 2 * 16;
    wmma::store_matrix_sync(corner, sums[i / 2][i % 2], C_PITCH, wmma::mem_row_major);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
    int64_t row = top + i / TILE, column = left + i % TILE;
    if (row < rows && column < columns) c[row * columns + column] = c_tile[i / TILE * C_PITCH + i % TILE];
  }
}
