/* Uses the C interface as `c_driver.py` says. Both sides write 64-bit words, and counted bytes. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "trd.h"

enum { CALL, RESET, SOAK, DAMAGE, MOST = 256, THREADS = 4 };

static trd_model* model;
static const trd_entry* entry; /* These are of the last call. */
static trd_tensor inputs[MOST];
static trd_result* outputs[MOST];
static int64_t sizes[MOST];
static int count, number;

static int64_t get(void) {
  int64_t word;
  return fread(&word, 8, 1, stdin) ? word : -1;
}

static void* get_bytes(int64_t* size) {
  void* data = NULL;
  if (posix_memalign(&data, 64, *size = get()) || (*size && !fread(data, *size, 1, stdin))) abort();
  return data;
}

static void put(int64_t word) { fwrite(&word, 8, 1, stdout); }

static void put_bytes(const void* data, int64_t size) {
  put(size);
  fwrite(data, 1, size, stdout);
}

static void put_text(const char* text) { put_bytes(text ? text : "", text ? strlen(text) : 0); }

static int64_t size_of(const trd_tensor* x) {
  int64_t size = x->dtype.bits / 8;
  for (int axis = 0; axis < x->ndim; axis++) size *= x->shape[axis];
  return size;
}

static void free_outputs(trd_result** results) {
  for (int n = 0; n < MOST; results[n++] = NULL)
    if (results[n]) results[n]->deleter(results[n]);
}

static void forget_call(void) {
  for (int n = 0; n < count; n++) {
    free(inputs[n].shape);
    free(inputs[n].strides);
    free(inputs[n].data);
  }
  free_outputs(outputs);
}

static void describe(void) {
  for (int n = 0; (entry = trd_entry_at(model, n)); n++) {
    put_text(entry->name);
    put(entry->output_count);
    put(entry->input_count);
    for (const trd_input* x = entry->inputs; x < entry->inputs + entry->input_count; x++) {
      put_text(x->name);
      put(x->dtype.code);
      put(x->dtype.bits);
      put(x->is_written);
      put(x->ndim);
      for (int axis = 0; axis < x->ndim; axis++) {
        put(x->shape[axis].lower);
        put(x->shape[axis].upper);
      }
    }
  }
  put_text(NULL);
}

static void call(void) {
  forget_call();
  entry = trd_entry_at(model, number = get());
  count = get();
  for (trd_tensor* x = inputs; x < inputs + count; x++) {
    int64_t size;
    *x = (trd_tensor){.device = {TRD_CPU}, .dtype = {.lanes = 1}};
    x->dtype.code = get();
    x->dtype.bits = get();
    x->byte_offset = get();
    x->shape = get_bytes(&size);
    x->strides = get_bytes(&size);
    x->ndim = size / 8;
    x->data = get_bytes(sizes + (x - inputs));
  }
  put_text(trd_call(model, entry, inputs, count, outputs, entry->output_count) ? trd_error()
                                                                               : NULL);
  for (int n = 0; n < entry->output_count; n++) {
    const trd_tensor* x = outputs[n] ? &outputs[n]->dl_tensor : NULL;
    put(x ? x->dtype.bits : 0);
    if (x) {
      put(x->dtype.code);
      put_bytes(x->shape, 8 * x->ndim);
      put_bytes(x->data, size_of(x));
    }
  }
  for (int n = 0; n < count; n++) put_bytes(inputs[n].data, sizes[n]);
}

static int repeats_last_call(trd_model* opened) {
  trd_result* results[MOST] = {0};
  int is_same =
      !trd_call(opened, trd_entry_at(opened, number), inputs, count, results, entry->output_count);
  for (int n = 0; is_same && n < entry->output_count; n++) {
    is_same = !memcmp(results[n]->dl_tensor.data, outputs[n]->dl_tensor.data,
                      size_of(&outputs[n]->dl_tensor));
  }
  free_outputs(results);
  return is_same;
}

/* The first input holds indices, which the last kind of bad call puts out of range. */
static int refuses(int kind) {
  trd_tensor bad[MOST], *x = memcpy(bad, inputs, sizeof bad);
  trd_result* results[MOST] = {0};
  int64_t shape[] = {-1, INT64_MAX, 3, 3};
  void* large = memset(malloc(sizes[0]), 0x7f, sizes[0]);
  if (kind == 1) x->dtype.bits = 16;
  if (kind == 2) {
    x->ndim = 4;
    x->shape = shape;
    x->strides = NULL;
  }
  if (kind == 3) x->shape = shape;
  if (kind == 4) x->data = NULL;
  if (kind == 5) x->device.device_type = 2;
  if (kind == 6) x->data = large;
  int status = trd_call(model, entry, bad, count - !kind, results, entry->output_count);
  free(large);
  return status && strstr(trd_error(), kind < 2   ? "TypeError"
                                       : kind < 6 ? "ValueError"
                                                  : "IndexError");
}

static void* soak(void* calls) {
  intptr_t wrong = 0;
  for (int n = 0; n < (intptr_t)calls; n++)
    wrong += !(n % 10 ? repeats_last_call(model) : refuses(n / 10 % 7));
  return (void*)wrong;
}

static void soak_in_threads(intptr_t calls) {
  pthread_t threads[THREADS];
  int64_t wrong = 0;
  for (int n = 0; n < THREADS; n++)
    pthread_create(threads + n, NULL, soak, (void*)(calls / THREADS));
  for (int n = 0; n < THREADS; n++) {
    void* result;
    pthread_join(threads[n], &result);
    wrong += (intptr_t)result;
  }
  put(wrong);
}

/* Flips a bit of every `step`th byte in turn, and then cuts the file at each. Counts the outcomes.
 */
static void damage(const char* path, int64_t step) {
  int64_t refused = 0, harmless = 0, wrong = 0, file = open(path, O_RDWR),
          end = lseek(file, 0, SEEK_END);
  for (int cuts = 0; cuts < 2; cuts++) {
    for (int64_t at = end - 1; at >= 0; at -= step) {
      char byte, flipped;
      pread(file, &byte, 1, at);
      flipped = byte ^ 1 << at % 8;
      cuts ? ftruncate(file, at) : pwrite(file, &flipped, 1, at);
      trd_model* opened = trd_open(path);
      if (!opened)
        strstr(trd_error(), "is damaged") ? refused++ : wrong++;
      else
        repeats_last_call(opened) && !cuts ? harmless++ : wrong++;
      trd_close(opened);
      if (!cuts) pwrite(file, &byte, 1, at);
    }
  }
  put(refused);
  put(harmless);
  put(wrong);
}

int main(int argc, char** argv) {
  model = trd_open(argv[1]);
  put_text(model ? NULL : trd_error());
  if (model) describe();
  for (int64_t command; fflush(stdout), (command = get()) >= 0;) {
    if (command == CALL) call();
    if (command == RESET) trd_reset_state(model);
    if (command == SOAK) soak_in_threads(get());
    if (command == DAMAGE) damage(argv[1], get());
  }
  trd_close(model);
  forget_call(); /* Results outlive their model. */
}
