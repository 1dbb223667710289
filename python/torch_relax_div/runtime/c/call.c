/* One call of the C interface: checks the inputs, runs, and hands out the results. */
#include "model.h"

#include <inttypes.h>

static char* start_of(const trd_tensor* x) { return (char*)x->data + x->byte_offset; }

static int64_t stride_of(const trd_tensor* x, int axis) {
  int64_t stride = 1;
  for (int later = axis + 1; later < x->ndim; later++) stride *= x->shape[later];
  return x->strides ? x->strides[axis] : stride;
}

/* Whether it has no gaps, and its axes are in that order. NULL means row-major. */
static bool is_dense(const trd_tensor* x, const int* order) {
  int64_t expected = 1;
  for (int n = x->ndim - 1; n >= 0 && trd_bytes(x); n--) {
    int axis = order ? order[n] : n;
    if (x->shape[axis] > 1 && stride_of(x, axis) != expected) return false;
    expected *= x->shape[axis];
  }
  return true;
}

/* Copies between `x` and a row-major block, and gives the end of what it has used of that. */
static char* transfer(const trd_tensor* x, char* at, int axis, char* block, bool writes_x) {
  size_t size = x->dtype.bits / 8;
  if (axis == x->ndim || (!axis && is_dense(x, NULL))) {
    size = axis ? size : trd_bytes(x);
    if (size) memcpy(writes_x ? at : block, writes_x ? block : at, size);
    return block + size;
  }
  for (int64_t n = 0, step = stride_of(x, axis) * (int64_t)size; n < x->shape[axis]; n++)
    block = transfer(x, at + n * step, axis + 1, block, writes_x);
  return block;
}

static int64_t integer_in(const trd_tensor* x) {
  int64_t value;
  memcpy(&value, start_of(x), sizeof value);
  return value;
}

/* An int counts as having one axis, whose size is its value. */
static int size_count(const trd_input* input) { return input->integer ? 1 : input->ndim; }

static int64_t size_of(const trd_input* input, const trd_tensor* x, int axis) {
  return input->integer ? integer_in(x) : x->shape[axis];
}

static int check_size(const trd_entry* entry, const trd_tensor* given, int number, int axis) {
  const trd_input* input = entry->inputs + number;
  const trd_size* rule = input->shape + axis;
  int64_t size = size_of(input, given + number, axis), lower = rule->lower, upper = rule->upper;
  for (int n = 0; n <= number && rule->name; n++) {
    for (int a = 0; a < (n < number ? size_count(entry->inputs + n) : axis); a++)
      if (entry->inputs[n].shape[a].name && !strcmp(entry->inputs[n].shape[a].name, rule->name))
        lower = upper = size_of(entry->inputs + n, given + n, a);
  }
  if (lower <= size && size <= upper) return 0;
  if (lower == upper)
    trd_fail("expected %" PRId64, lower);
  else if (upper == INT64_MAX)
    trd_fail("expected at least %" PRId64, lower);
  else
    trd_fail("expected from %" PRId64 " to %" PRId64, lower, upper);
  if (input->integer)
    return trd_fail("ValueError: %s: %s, got %" PRId64, input->name, trd_error(), size);
  return trd_fail("ValueError: dimension %d of %s: %s, got %" PRId64, axis, input->name,
                  trd_error(), size);
}

static int check_input(const trd_function* f, const trd_tensor* given, int number) {
  const trd_input* input = f->public.inputs + number;
  const trd_tensor* x = given + number;
  const char* name = input->name;
  if (memcmp(&x->dtype, &input->dtype, sizeof x->dtype)) {
    return trd_fail("TypeError: %s: expected dtype %s, got %s", name, trd_dtype_name(input->dtype),
                    trd_dtype_name(x->dtype));
  }
  if (x->device.device_type != TRD_CPU)
    return trd_fail("ValueError: %s: expected a tensor on the CPU", name);
  if (x->ndim != input->ndim)
    return trd_fail("ValueError: %s: expected %d dimensions, got %d", name, input->ndim, x->ndim);
  if ((x->ndim && !x->shape) || (!x->data && trd_bytes(x)))
    return trd_fail("ValueError: %s: its shape or its data is NULL", name);
  for (int axis = 0; axis < size_count(input); axis++)
    if (check_size(&f->public, given, number, axis)) return -1;
  if (trd_bytes(x) > PTRDIFF_MAX) return trd_fail("ValueError: %s: no memory could hold it", name);
  if (f->orders[number] && (x->byte_offset || !is_dense(x, f->orders[number]))) {
    return trd_fail(
        "ValueError: %s: the program depends on its layout in memory; lay it out as the example "
        "was",
        name);
  }
  return 0;
}

/* The first byte that it reaches, or the one after the last. */
static char* edge_of(const trd_tensor* x, bool is_end) {
  int64_t reach = is_end;
  for (int axis = 0; axis < x->ndim; axis++)
    if ((stride_of(x, axis) > 0) == is_end) reach += stride_of(x, axis) * (x->shape[axis] - 1);
  return start_of(x) + reach * (x->dtype.bits / 8);
}

/* Whether an axis steps no further than those with smaller steps reach. */
static bool may_repeat(const trd_tensor* x) {
  for (int axis = 0; axis < x->ndim; axis++) {
    int64_t step = llabs(stride_of(x, axis)), reach = 0;
    for (int other = 0; other < x->ndim; other++)
      if (other != axis && llabs(stride_of(x, other)) <= step)
        reach += llabs(stride_of(x, other)) * (x->shape[other] - 1);
    if (x->shape[axis] > 1 && step <= reach) return true;
  }
  return false;
}

/* The graph was traced on separate tensors, so a write would not show through an alias. */
static int check_writable(const trd_entry* entry, const trd_tensor* given, int number) {
  const trd_tensor* x = given + number;
  const char* name = entry->inputs[number].name;
  if (!entry->inputs[number].is_written || !trd_bytes(x)) return 0;
  if (may_repeat(x))
    return trd_fail("ValueError: %s is written to, so it must not overlap itself", name);
  for (const trd_tensor* y = given; y < given + entry->input_count; y++) {
    if (y != x && trd_bytes(y) && edge_of(x, false) < edge_of(y, true) &&
        edge_of(y, false) < edge_of(x, true)) {
      return trd_fail("ValueError: %s is written to, so it must lie apart from %s", name,
                      entry->inputs[y - given].name);
    }
  }
  return 0;
}

static int pass(const trd_input* input, const trd_tensor* x, trd_value* value) {
  if (input->integer) {
    *value = (trd_value){TRD_INTEGER, .integer = integer_in(x)};
    return 0;
  }
  if (is_dense(x, NULL) && (uintptr_t)start_of(x) % TRD_ALIGNMENT == 0)
    return trd_new_view(value, start_of(x), x->dtype, x->ndim, x->shape, NULL);
  if (trd_new_tensor(value, x->dtype, x->ndim, x->shape)) return -1;
  transfer(x, start_of(x), 0, value->object->tensor.data, false);
  return 0;
}

/* The program takes a complex tensor as a real one with a last axis of 2. */
static int as_pairs(trd_value* value) {
  const trd_tensor* x = value->kind == TRD_TENSOR ? &value->object->tensor : NULL;
  if (!x || x->dtype.code != TRD_COMPLEX) return 0;
  int64_t shape[x->ndim + 1];
  for (int axis = 0; axis <= x->ndim; axis++) shape[axis] = axis < x->ndim ? x->shape[axis] : 2;
  trd_value whole = *value;
  trd_dtype dtype = {TRD_FLOAT, x->dtype.bits / 2, 1};
  if (trd_new_view(value, x->data, dtype, x->ndim + 1, shape, whole.object->storage)) return -1;
  trd_drop(whole);
  return 0;
}

static void as_complex(trd_tensor* x) {
  x->ndim--;
  x->dtype = (trd_dtype){TRD_COMPLEX, 2 * x->dtype.bits, 1};
  for (int axis = 0; axis < x->ndim; axis++) x->strides[axis] /= 2;
}

static void delete_result(trd_result* result) {
  trd_release_result(result->dl_tensor.data);
  free(result);
}

static int hand_out(trd_value value, trd_result** result) {
  static const trd_dtype dtypes[] = {[TRD_INTEGER] = {TRD_INT, 64, 1},
                                     [TRD_TRUTH] = {TRD_BOOL, 8, 1},
                                     [TRD_REAL] = {TRD_FLOAT, 64, 1}};
  trd_object number = {{&value.integer, {TRD_CPU}}},
             *source = value.kind == TRD_TENSOR ? value.object : &number;
  if (value.kind >= TRD_INTEGER && value.kind <= TRD_REAL)
    number.tensor.dtype = dtypes[value.kind];
  else if (value.kind != TRD_TENSOR)
    return 0;
  const trd_tensor* x = &source->tensor;
  trd_result* made = trd_zeroed(1, sizeof *made + 2 * x->ndim * sizeof(int64_t));
  if (!made) return -1;
  int64_t *shape = (int64_t*)(made + 1), *strides = shape + x->ndim;
  for (int axis = 0; axis < x->ndim; axis++) {
    shape[axis] = x->shape[axis];
    strides[axis] = stride_of(x, axis);
  }
  *made = (trd_result){
      {trd_take_block(source), {TRD_CPU}, x->ndim, x->dtype, shape, strides}, NULL, delete_result};
  *result = made;
  return made->dl_tensor.data ? 0 : -1;
}

/* After the outputs come the new values of what is written to. All are taken before any is stored.
 */
static int finish(trd_model* model, const trd_function* f, const trd_tensor* inputs,
                  trd_object* results, trd_result** outputs) {
  int count = f->public.output_count, total = count + f->written_count, status = 0;
  if (results->count != total) return trd_fail_as_damaged();
  trd_result* made[total + 1];
  const trd_tensor* targets[total + 1];
  for (int n = 0, argument = 0; n < total; n++) {
    while (n >= count && !f->writes[argument]) argument++;
    int held = argument - f->public.input_count;
    made[n] = NULL;
    targets[n] = n < count  ? NULL
                 : held < 0 ? inputs + argument
                            : &f->state[held]->value.object->tensor;
    argument += n >= count;
    bool is_in_place = targets[n] &&
                       results->items[n].object->tensor.data == start_of(targets[n]) &&
                       is_dense(targets[n], NULL);
    if (!status && !is_in_place) status = hand_out(results->items[n], made + n);
    if (made[n] && n < count && f->is_complex[n]) as_complex(&made[n]->dl_tensor);
    if (made[n] && targets[n] && held >= 0 && targets[n]->dtype.code != TRD_INT)
      model->is_wild = true;
  }
  for (int n = 0; n < total; n++) {
    if (!status && n < count)
      outputs[n] = made[n];
    else if (made[n] && !status)
      transfer(targets[n], start_of(targets[n]), 0, made[n]->dl_tensor.data, true);
    if (made[n] && (status || n >= count)) delete_result(made[n]);
  }
  return status;
}

int trd_call(trd_model* model, const trd_entry* entry, const trd_tensor* inputs, int input_count,
             trd_result** outputs, int output_count) {
  const trd_function* f = NULL;
  for (int n = 0; model && n < model->entry_count; n++)
    if (entry == &model->entries[n].public) f = model->entries + n;
  if (!f) return trd_fail("TypeError: the entry point is not one of the model's");
  if (input_count != entry->input_count || output_count != entry->output_count ||
      (input_count && !inputs) || (output_count && !outputs)) {
    return trd_fail("TypeError: %s takes %d inputs and gives %d outputs", entry->name,
                    entry->input_count, entry->output_count);
  }
  for (int n = 0; n < input_count; n++)
    if (check_input(f, inputs, n)) return -1;
  for (int n = 0; n < input_count; n++)
    if (check_writable(entry, inputs, n)) return -1;

  trd_value args[input_count + f->state_count + 1], results = {TRD_NONE};
  int count = 0, status = 0;
  while (count < input_count &&
         !(status = pass(entry->inputs + count, inputs + count, args + count))) {
    count++;
  }
  if (!status) {
    for (int n = 0; n < f->state_count; n++) args[count++] = f->state[n]->value;
    args[count++] = model->weights;
    if (f->state_count) pthread_mutex_lock(&model->lock);
    for (int n = 0; n < count && !status; n++) status = as_pairs(args + n);
    if (!status) status = trd_run(model->library.program, f->function, args, count, &results);
    if (!status) status = finish(model, f, inputs, results.object, outputs);
    if (f->state_count) pthread_mutex_unlock(&model->lock);
  }
  while (count--) trd_drop(args[count]);
  trd_drop(results);
  return status;
}
