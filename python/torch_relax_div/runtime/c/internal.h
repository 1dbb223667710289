/* What the runtime's files share. A function that fails sets the error, and gives -1 or NULL. */
#ifndef TRD_INTERNAL_H
#define TRD_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "trd.h"

#pragma GCC visibility push(hidden)

#define TRD_COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))
#define TRD_ALIGNMENT 64 /* Kernels assume it. */
#define TRD_ALIGNED(size) (((size) + TRD_ALIGNMENT - 1) / TRD_ALIGNMENT * TRD_ALIGNMENT)

/* error.c */
int trd_fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
int trd_fail_with_errno(const char* subject);
int trd_fail_as_damaged(void);

/* memory.c. Blocks are aligned, and are kept for reuse until the pool is emptied. */
void* trd_allocate(size_t size);
void trd_release(void* block);
void trd_release_result(void* block); /* A caller may drop thousands, so few are kept. */
void trd_empty_pool(void);
void* trd_allocate_scratch(int device, int number, uint64_t size, int code, int bits);
int trd_release_scratch(int device, int number, void* block);
void* trd_zeroed(size_t count, size_t size); /* For `free`. */

/* threads.c */
typedef struct {
  void* unused;
  int32_t count;
} trd_parts;
typedef int (*trd_task)(int part, trd_parts* parts, void* closure);
typedef struct {
  void (*start)(void (*)(void*), void*, unsigned);
  void (*end)(void);
  int (*threads)(void);
} trd_openmp;
int trd_launch(trd_task task, void* closure, int unused);
void trd_hint(int is_small); /* Whether the next launch is too small for threads. */
/* Between these two, this thread's launches borrow OpenMP's threads. */
void trd_borrow_threads(const trd_openmp* openmp);
void trd_return_threads(void);

/* processor.c. Features have LLVM's names. */
extern const char trd_architecture[];
const char* trd_feature(int number, bool* is_present); /* NULL past the last. */
bool trd_has_libc(const char* version);

/* values.c. A value is laid out, and its kinds are numbered, as kernels take their arguments. */
enum { TRD_NONE, TRD_INTEGER, TRD_TRUTH, TRD_REAL, TRD_DTYPE = 5, TRD_TENSOR = 7, TRD_STRING };
enum { TRD_SHAPE = 32, TRD_STORAGE, TRD_TUPLE };
typedef struct trd_object trd_object;
typedef struct {
  int32_t kind, unused;
  union {
    int64_t integer;
    double real;
    trd_dtype dtype;
    const char* string;
    trd_object* object;
  };
} trd_value;

struct trd_object {
  trd_tensor tensor; /* A shape uses its sizes, and a storage its data. */
  int holders;       /* Negative if threads share it: only its owner frees it. */
  int count;
  trd_object* storage; /* NULL if the data is borrowed. */
  trd_value items[];
};

int trd_new_tuple(trd_value* tuple, int count);
int trd_new_shape(trd_value* shape, int ndim, const int64_t* sizes);
int trd_new_storage(trd_value* storage, size_t size);
int trd_new_view(trd_value* tensor, void* data, trd_dtype dtype, int ndim, const int64_t* sizes,
                 trd_object* storage);
int trd_new_tensor(trd_value* tensor, trd_dtype dtype, int ndim, const int64_t* sizes);
trd_value trd_hold(trd_value value);
void trd_drop(trd_value value);
void trd_share(trd_value value, bool is_shared);
void* trd_take_block(trd_object* tensor);   /* Its own block if it has one, or else a copy. */
size_t trd_bytes(const trd_tensor* tensor); /* SIZE_MAX if no memory could hold it. */
int trd_dtype_named(const char* name, trd_dtype* dtype);
const char* trd_dtype_name(trd_dtype dtype);

/* builtins.c */
typedef int (*trd_kernel)(void* handle, const trd_value* args, int32_t count, trd_value* result);
extern int (*trd_draw_seed)(int64_t* seed);
trd_kernel trd_builtin(const char* name);

/* program.c */
typedef struct trd_program trd_program;
typedef trd_kernel (*trd_linker)(void* context, const char* name, void** handle);
trd_program* trd_read_program(const char* code, size_t size, trd_linker linker, void* context);
int trd_run(const trd_program* program, const char* name, const trd_value* args, int count,
            trd_value* result);
void trd_free_program(trd_program* program);

/* library.c */
typedef struct {
  void* handle;
  trd_program* program;
} trd_library;
extern int (*trd_check_signals)(void);
int trd_open_library(trd_library* library, const char* contents, size_t size);
void trd_close_library(trd_library* library);

/* archive.c */
typedef struct {
  uint64_t offset, size;
  uint32_t checksum;
} trd_member;
typedef struct {
  int file;
  char *directory, *next;
  uint64_t size, start;
} trd_archive;
int trd_open_archive(trd_archive* archive, const char* path);
void trd_close_archive(trd_archive* archive);
int trd_find_member(trd_archive* archive, const char* name, trd_member* member);
char* trd_read_member(trd_archive* archive, const char* name, size_t* size); /* Ends with a 0. */
int trd_read_at(int file, void* data, size_t size, uint64_t offset);
uint32_t trd_checksum(uint32_t earlier, const void* data, size_t size);

/* snapshot.c. The members follow each other, each aligned. */
typedef struct {
  char* data;
  size_t size;
  int memory, file;
} trd_snapshot;
int trd_take_snapshot(trd_snapshot* snapshot, int file, const trd_member* members, int count);
void trd_use_huge_pages(void* data, size_t size);
void trd_free_snapshot(trd_snapshot* snapshot);

/* json.c. A value is a pointer to its text. NULL stands for null, and for what is absent. */
const char* trd_json_field(const char* object, const char* key);
const char* trd_json_first(const char* container); /* An object's keys and values alternate. */
const char* trd_json_next(const char* item);
int trd_json_count(const char* container);
bool trd_json_is(const char* value, const char* text); /* A string of ASCII, or a bare word. */
int64_t trd_json_integer(const char* value, int64_t otherwise);
void trd_json_decode(const char* string, char* text); /* `text` needs no more than its length. */
size_t trd_json_length(const char* value);
#define TRD_EACH(item, container) \
  for (const char* item = trd_json_first(container); item; item = trd_json_next(item))

#pragma GCC visibility pop
#endif
