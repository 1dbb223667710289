/* An open file, as the C interface sees it. */
#include "internal.h"

#include <pthread.h>

typedef struct {
  const char* name;
  trd_value value;     /* A tensor in pages of its own. */
  const void* initial; /* NULL for zeros. */
} trd_state;

typedef struct {
  trd_entry public;
  const char* function;
  int** orders; /* For each input, the order in memory that its axes must have, or NULL. */
  int state_count, written_count; /* The latter counts inputs too. */
  trd_state** state;
  bool* is_complex; /* For each output. */
  bool* writes;     /* For each of the inputs and the state. */
} trd_function;

struct trd_model {
  struct trd_note* notes; /* All the small things that it has allocated. */
  trd_library library;
  trd_snapshot snapshot;
  trd_value weights;
  trd_function* entries;
  trd_state* state;
  int entry_count, state_count;
  pthread_mutex_t lock;
  /* Not 0 if the state may hold a float so large that hidden keys must be looked at. */
  _Alignas(TRD_ALIGNMENT) uint8_t is_wild;
};
