/* Runs a file that torch_relax_div saved. It needs Linux and the C library, and nothing else.
 *
 * The file holds native code: trust it as you would a library.
 * Any function may be called from any thread, but a model is closed only after its last call.
 */
#ifndef TRD_H
#define TRD_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Include dlpack.h first to get its own types. These have the same layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLDataType trd_dtype;
typedef DLTensor trd_tensor;
typedef DLManagedTensor trd_result;
#else
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} trd_dtype;

typedef struct {
  void* data;
  struct {
    int32_t device_type, device_id;
  } device;
  int32_t ndim;
  trd_dtype dtype;
  int64_t* shape;
  int64_t* strides; /* In elements. NULL means row-major. */
  uint64_t byte_offset;
} trd_tensor;

typedef struct trd_result {
  trd_tensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(struct trd_result* self);
} trd_result;
#endif

enum { TRD_CPU = 1 }; /* Devices. */
enum {
  TRD_INT = 0,
  TRD_UINT = 1,
  TRD_FLOAT = 2,
  TRD_BFLOAT = 4,
  TRD_COMPLEX = 5,
  TRD_BOOL = 6,
  TRD_FLOAT8_E4M3FN = 10,
  TRD_FLOAT8_E4M3FNUZ = 11,
  TRD_FLOAT8_E5M2 = 12,
  TRD_FLOAT8_E5M2FNUZ = 13
}; /* Codes. */

typedef struct {
  const char* name; /* NULL if the size is fixed. Equal names stand for equal sizes. */
  int64_t lower, upper;
} trd_size;

typedef struct {
  const char* name;
  trd_dtype dtype;
  int ndim;
  const trd_size* shape;
  const trd_size* integer; /* If not NULL, it is a Python int: pass an int64 of no dimensions. */
  int is_written;
} trd_input;

typedef struct {
  const char* name;
  int input_count, output_count;
  const trd_input* inputs;
} trd_entry;

typedef struct trd_model trd_model;

/* Why this thread's last failed call failed, as in "IndexError: ...". */
const char* trd_error(void);

/* NULL on failure. Each model has its own state. Those of one file share their weights. */
trd_model* trd_open(const char* path);
void trd_close(trd_model* model);

/* Both give NULL if there is no such entry point. */
const trd_entry* trd_entry_at(const trd_model* model, int number);
const trd_entry* trd_entry_named(const trd_model* model, const char* name);

/* Gives 0 and fills `outputs`, or gives -1 and changes nothing.
 *
 * Each output is row-major, may outlive the model, and is freed by its `deleter`. A Python number
 * comes as a tensor of no dimensions, and None or a string as NULL.
 */
int trd_call(trd_model* model, const trd_entry* entry, const trd_tensor* inputs, int input_count,
             trd_result** outputs, int output_count);

/* Gives the state the values that it had when the program was compiled. */
void trd_reset_state(trd_model* model);

/* For all models. The default is OMP_NUM_THREADS, or else the cores that the process may use. */
void trd_set_threads(int count);

/* Makes the random numbers of all models repeatable. By default they are seeded by the system. */
void trd_set_seed(uint64_t seed);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
