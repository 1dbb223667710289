/* Blocks come in powers of two, so that a pool stays small. Untouched pages take no memory. */
#include "internal.h"

#include <pthread.h>

#define LARGEST_CLASS 47
#define LARGEST_SCRATCH_CLASS 22
#define MOST_SPARE_RESULTS 8

typedef struct header {
  _Alignas(TRD_ALIGNMENT) struct header* next;
  int class, depth; /* The latter counts the list from here on. */
} header;
typedef header* pool[LARGEST_CLASS + 1];

static pool common;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local pool own; /* A kernel's scratch stays in the cache of its core. */
static pthread_key_t own_key;

static void empty(void* blocks) {
  for (header** list = blocks; list <= (header**)blocks + LARGEST_CLASS; list++)
    for (header* block; (block = *list); free(block)) *list = block->next;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void give_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void prepare(void) {
  pthread_key_create(&own_key, empty);
  pthread_atfork(take_lock, give_lock, give_lock);
}

static int class_of(size_t size) { return 64 - __builtin_clzll(size > 64 ? size - 1 : 63); }

static void* take(pool blocks, int class) {
  header* block = blocks[class];
  if (block) blocks[class] = block->next;
  return block ? block + 1 : NULL;
}

static void give(pool blocks, header* block) {
  block->next = blocks[block->class];
  block->depth = block->next ? block->next->depth + 1 : 1;
  blocks[block->class] = block;
}

void* trd_allocate(size_t size) {
  int class = class_of(size);
  if (class <= LARGEST_CLASS) {
    take_lock();
    void* kept = take(common, class);
    give_lock();
    if (kept) return kept;
    header* block = aligned_alloc(TRD_ALIGNMENT, sizeof(header) + ((size_t)1 << class));
    if (block) {
      block->class = class;
      return block + 1;
    }
    /* The system may refuse the power of two, and still have room for what was asked. */
    block = aligned_alloc(TRD_ALIGNMENT, sizeof(header) + TRD_ALIGNED(size));
    if (block) {
      block->class = class - 1;
      return block + 1;
    }
  }
  trd_fail("MemoryError: cannot allocate %zu bytes", size);
  return NULL;
}

void trd_release(void* block) {
  if (!block) return;
  take_lock();
  give(common, (header*)block - 1);
  give_lock();
}

void trd_release_result(void* block) {
  if (!block) return;
  header* start = (header*)block - 1;
  take_lock();
  bool is_spare = common[start->class] && common[start->class]->depth >= MOST_SPARE_RESULTS;
  give_lock();
  if (is_spare)
    free(start);
  else
    trd_release(block);
}

void trd_empty_pool(void) {
  take_lock();
  empty(common);
  give_lock();
}

void* trd_allocate_scratch(int device, int number, uint64_t size, int code, int bits) {
  void* kept = class_of(size) <= LARGEST_SCRATCH_CLASS ? take(own, class_of(size)) : NULL;
  if (!kept) pthread_setspecific(own_key, own);
  return kept ? kept : trd_allocate(size);
}

int trd_release_scratch(int device, int number, void* block) {
  header* start = (header*)block - 1;
  if (start->class <= LARGEST_SCRATCH_CLASS)
    give(own, start);
  else
    trd_release(block);
  return 0;
}

void* trd_zeroed(size_t count, size_t size) {
  void* memory = calloc(count | !count, size | !size);
  if (!memory) trd_fail("MemoryError: cannot allocate %zu items", count);
  return memory;
}
