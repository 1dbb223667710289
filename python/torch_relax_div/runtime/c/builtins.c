/* What a program calls besides its kernels: sizes, memory, tuples and checks.
 *
 * The *heap* is a tensor of the dynamic sizes. A size is given by two arguments, a mode and a
 * number.
 */
#include "internal.h"

#include <stdatomic.h>
#include <unistd.h>

#define BUILTIN(name) \
  static int name(void* unused, const trd_value* args, int32_t count, trd_value* result)
#define TENSOR(n) (&args[n].object->tensor)
#define HEAP(n) (args[n].kind == TRD_TENSOR ? (int64_t*)TENSOR(n)->data : NULL)

enum { EQUALS_NUMBER, SETS_SLOT, IGNORED, EQUALS_SLOT };

/* The text of a check is "<<Kind: reason>>". Any other names a function and its parameter. */
static int fail_check(const trd_value* text) {
  const char* message = text->kind == TRD_STRING ? text->string : "";
  if (strncmp(message, "<<", 2)) return trd_fail("RuntimeError: a value does not fit %s", message);
  return trd_fail("%.*s", (int)strlen(message) - 4, message + 2);
}

static bool matches(int64_t size, int64_t* heap, const trd_value* rule) {
  int64_t mode = rule[0].integer, number = rule[1].integer;
  if (mode == SETS_SLOT) heap[number] = size;
  return mode == IGNORED || size == (mode == EQUALS_NUMBER ? number : heap[number]);
}

static int64_t size_by(const int64_t* heap, const trd_value* rule) {
  return rule[0].integer ? heap[rule[1].integer] : rule[1].integer;
}

static int64_t element(const trd_tensor* tensor, int n) {
  switch (tensor->dtype.bits) {
    case 64:
      return ((int64_t*)tensor->data)[n];
    case 32:
      return ((int32_t*)tensor->data)[n];
    case 16:
      return ((int16_t*)tensor->data)[n];
    default:
      return ((int8_t*)tensor->data)[n];
  }
}

BUILTIN(alloc_shape_heap) {
  return trd_new_tensor(result, (trd_dtype){TRD_INT, 64, 1}, 1, &args[1].integer);
}

BUILTIN(match_shape) {
  bool fits = TENSOR(0)->ndim == args[2].integer;
  for (int axis = 0; fits && axis < TENSOR(0)->ndim; axis++)
    fits = matches(TENSOR(0)->shape[axis], HEAP(1), args + 3 + 2 * axis);
  return fits ? 0 : fail_check(args + count - 1);
}

BUILTIN(match_prim_value) {
  return matches(args[0].integer, HEAP(1), args + 2) ? 0 : fail_check(args + count - 1);
}

BUILTIN(make_shape) {
  if (trd_new_shape(result, args[1].integer, NULL)) return -1;
  for (int axis = 0; axis < args[1].integer; axis++)
    result->object->tensor.shape[axis] = size_by(HEAP(0), args + 2 + 2 * axis);
  return 0;
}

BUILTIN(make_prim_value) {
  *result = (trd_value){TRD_INTEGER, .integer = size_by(HEAP(0), args + 1)};
  return 0;
}

BUILTIN(check_tensor_info) {
  bool fits = args[0].kind == TRD_TENSOR &&
              (args[1].integer == -1 || TENSOR(0)->ndim == args[1].integer) &&
              (args[2].kind != TRD_DTYPE || !memcmp(&TENSOR(0)->dtype, &args[2].dtype, 4));
  return fits ? 0 : fail_check(args + count - 1);
}

BUILTIN(check_shape_info) { return args[0].kind == TRD_SHAPE ? 0 : fail_check(args + count - 1); }

BUILTIN(check_prim_value_info) {
  bool is_whole = args[0].kind == TRD_INTEGER || args[0].kind == TRD_TRUTH;
  bool fits = is_whole || (args[0].kind == TRD_REAL && args[1].dtype.code == TRD_FLOAT);
  return fits ? 0 : fail_check(args + count - 1);
}

BUILTIN(check_tuple_info) {
  bool fits = args[0].kind == TRD_TUPLE && args[0].object->count == args[1].integer;
  return fits ? 0 : fail_check(args + count - 1);
}

BUILTIN(alloc_storage) {
  trd_tensor like = *TENSOR(1);
  like.dtype = args[3].dtype;
  return trd_new_storage(result, trd_bytes(&like));
}

BUILTIN(alloc_tensor) {
  char* data = (char*)TENSOR(0)->data + args[1].integer;
  return trd_new_view(result, data, args[3].dtype, TENSOR(2)->ndim, TENSOR(2)->shape,
                      args[0].object);
}

BUILTIN(reshape) {
  return trd_new_view(result, TENSOR(0)->data, TENSOR(0)->dtype, TENSOR(1)->ndim, TENSOR(1)->shape,
                      args[0].object->storage);
}

BUILTIN(shape_of) { return trd_new_shape(result, TENSOR(0)->ndim, TENSOR(0)->shape); }

BUILTIN(tensor_to_shape) {
  if (trd_new_shape(result, TENSOR(0)->shape[0], NULL)) return -1;
  for (int n = 0; n < TENSOR(0)->shape[0]; n++)
    result->object->tensor.shape[n] = element(TENSOR(0), n);
  return 0;
}

BUILTIN(read_if_cond) {
  bool is_set = args[0].kind == TRD_TENSOR ? element(TENSOR(0), 0) : args[0].integer;
  *result = (trd_value){TRD_TRUTH, .integer = is_set};
  return 0;
}

BUILTIN(null_value) { return 0; }

BUILTIN(copy) {
  *result = trd_hold(args[0]);
  return 0;
}

BUILTIN(tuple_getitem) {
  *result = trd_hold(args[0].object->items[args[1].integer]);
  return 0;
}

BUILTIN(make_tuple) {
  if (trd_new_tuple(result, count)) return -1;
  for (int n = 0; n < count; n++) result->object->items[n] = trd_hold(args[n]);
  return 0;
}

static atomic_bool is_seeded;
static _Atomic uint64_t last_seed;

void trd_set_seed(uint64_t seed) {
  last_seed = seed;
  is_seeded = true;
}

static int next_seed(int64_t* seed) {
  if (!is_seeded)
    return getentropy(seed, sizeof *seed) ? trd_fail_with_errno("cannot draw a seed") : 0;
  uint64_t x = (last_seed += UINT64_C(0xD1342543DE82EF95));
  *seed = (x ^ x >> 32) * UINT64_C(0xDABA0B6EB09322E3);
  return 0;
}
int (*trd_draw_seed)(int64_t*) = next_seed;

BUILTIN(seed) {
  int64_t drawn;
  return trd_draw_seed(&drawn) ? -1 : trd_new_shape(result, 1, &drawn);
}

#define ROW(name) {"vm.builtin." #name, name}
static const struct {
  const char* name;
  trd_kernel function;
} builtins[] = {
    ROW(alloc_shape_heap),
    ROW(match_shape),
    ROW(match_prim_value),
    ROW(make_shape),
    ROW(make_prim_value),
    ROW(check_tensor_info),
    ROW(check_shape_info),
    ROW(check_tuple_info),
    ROW(check_prim_value_info),
    ROW(alloc_storage),
    ROW(alloc_tensor),
    ROW(reshape),
    ROW(shape_of),
    ROW(tensor_to_shape),
    ROW(read_if_cond),
    ROW(null_value),
    ROW(copy),
    ROW(tuple_getitem),
    ROW(make_tuple),
    {"torch_relax_div.seed", seed},
};

trd_kernel trd_builtin(const char* name) {
  for (int n = 0; n < TRD_COUNT(builtins); n++)
    if (!strcmp(name, builtins[n].name)) return builtins[n].function;
  return NULL;
}
