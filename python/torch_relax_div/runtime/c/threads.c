/* Shares a kernel's loop among threads.
 *
 * The loop is cut into a queue of parts for each thread. A thread works through its own from the
 * front, and then through others from the back. The launch ends when the parts are done, whoever
 * did them, so it never waits for a helper that has not been given a core.
 */
#include "internal.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MOST_QUEUES 64 /* Further threads share them. */
#define PARTS 16       /* In a queue. */
#define VISITS 4       /* The queues that a helper looks at. */
#define SPINS 256
#define AWAKE_NANOSECONDS 1000000
#define publish(place, value) atomic_store_explicit(place, value, memory_order_release)

typedef struct {
  _Alignas(128) atomic_uint value; /* No two share a cache line. */
  atomic_int sleepers;
} word;

typedef struct {
  word turn, unfinished;
  word queues[MOST_QUEUES]; /* The first part left in the high bits, and the end in the low. */
  trd_task task;
  void* closure;
  atomic_int size, seats, status;
  atomic_bool is_dismissed;
} crew;

static crew own_crew;
static int own_helpers; /* It belongs to the thread that has made `own_crew` busy. */
static atomic_bool is_busy;
static atomic_int wanted;

static _Thread_local struct {
  const trd_openmp* openmp;
  crew* borrowed;
  bool is_small;
} caller;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("isb");
#endif
}

/* The next kernel is usually microseconds away. Meanwhile, any other thread may have the core. */
static unsigned await_change(word* watched, unsigned old) {
  unsigned value;
  int64_t deadline = 0;
  for (unsigned spins = 1; (value = watched->value) == old; spins++) {
    if (spins % SPINS) {
      relax();
    } else if (!deadline || nanoseconds() < deadline) {
      deadline = deadline ? deadline : nanoseconds() + AWAKE_NANOSECONDS;
      sched_yield();
    } else {
      watched->sleepers++;
      syscall(SYS_futex, &watched->value, FUTEX_WAIT_PRIVATE, old, NULL);
      watched->sleepers--;
    }
  }
  return value;
}

static void wake(word* watched) {
  if (watched->sleepers) syscall(SYS_futex, &watched->value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static int queue_count(const crew* team) {
  int size = team->size;
  return size < MOST_QUEUES ? size : MOST_QUEUES;
}

/* A late helper may find the next launch in a queue, so it reads the task only once it has a part.
 */
static void drain(crew* team, int queue, bool is_own) {
  unsigned done = 0, left = team->queues[queue].value;
  while (left >> 8 < (left & 255)) {
    if (!atomic_compare_exchange_weak(&team->queues[queue].value, &left,
                                      left + (is_own ? 256 : -1))) {
      continue;
    }
    trd_parts parts = {NULL, queue_count(team) * PARTS};
    int part = queue * PARTS + (is_own ? left >> 8 : (left & 255) - 1);
    if (team->task(part, &parts, team->closure)) team->status = -1;
    left = team->queues[queue].value;
    done++;
  }
  if (done && (team->unfinished.value -= done) == 0) wake(&team->unfinished);
}

static void work(crew* team, int seat, int visits) {
  for (int visit = 0, queues = queue_count(team); visit < visits && visit < queues; visit++)
    drain(team, (seat + visit) % queues, !visit);
}

static void help(void* argument) {
  crew* team = argument;
  int seat = ++team->seats;
  for (unsigned turn = team->turn.value; !team->is_dismissed;
       turn = await_change(&team->turn, turn)) {
    if (seat < team->size) work(team, seat, VISITS);
  }
}

static int lead(crew* team, int size, trd_task task, void* closure) {
  team->task = task;
  team->closure = closure;
  publish(&team->size, size); /* Sequential stores would each wait for a helper's cache line. */
  publish(&team->status, 0);
  publish(&team->unfinished.value, queue_count(team) * PARTS);
  for (int queue = 0; queue < queue_count(team); queue++)
    publish(&team->queues[queue].value, PARTS);
  team->turn.value++;
  wake(&team->turn);
  work(team, 0, MOST_QUEUES);
  for (unsigned left = team->unfinished.value; left;) left = await_change(&team->unfinished, left);
  return team->status;
}

void trd_set_threads(int count) { wanted = count; }

static int thread_count(void) {
  if (wanted < 1) {
    cpu_set_t cores;
    const char* chosen = getenv("OMP_NUM_THREADS");
    int count = chosen ? atoi(chosen) : 0;
    wanted = count > 0 ? count : sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  }
  return wanted;
}

static void* help_for_ever(void* team) {
  help(team);
  return NULL;
}

static void hire(int count) {
  sigset_t all, before; /* Signals are for the program's own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; own_helpers < count; own_helpers++) {
    if (pthread_create(&thread, NULL, help_for_ever, &own_crew)) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void forget_helpers(void) {
  memset(&own_crew, 0, sizeof own_crew);
  own_helpers = 0;
  is_busy = false;
}

__attribute__((constructor)) static void prepare(void) {
  pthread_atfork(NULL, NULL, forget_helpers);
}

/* OpenMP's threads spin after each of torch's operators, and would take the cores from ours. They
 * all meet at the end of a region, so one region lasts for all the kernels of a call. */
static crew* borrowed_crew(void) {
  if (!caller.borrowed && (caller.borrowed = aligned_alloc(_Alignof(crew), sizeof(crew)))) {
    memset(caller.borrowed, 0, sizeof(crew));
    caller.borrowed->size = caller.openmp->threads();
    caller.openmp->start(help, caller.borrowed, 0);
  }
  return caller.borrowed;
}

void trd_borrow_threads(const trd_openmp* openmp) { caller.openmp = openmp; }

void trd_return_threads(void) {
  crew* team = caller.borrowed;
  if (team) {
    team->is_dismissed = true;
    team->turn.value++;
    wake(&team->turn);
    caller.openmp->end();
    free(team);
  }
  caller.borrowed = NULL;
  caller.openmp = NULL;
}

void trd_hint(int is_small) { caller.is_small = is_small; }

int trd_launch(trd_task task, void* closure, int unused) {
  bool is_small = caller.is_small;
  caller.is_small = false;
  int size = caller.borrowed ? caller.borrowed->size
             : caller.openmp ? caller.openmp->threads()
                             : thread_count();
  if (is_small || size == 1) return task(0, &(trd_parts){NULL, 1}, closure);
  if (caller.openmp && borrowed_crew()) return lead(caller.borrowed, size, task, closure);
  if (atomic_exchange(&is_busy, true)) return task(0, &(trd_parts){NULL, 1}, closure);
  if (own_helpers < size - 1) hire(size - 1);
  int status = lead(&own_crew, size, task, closure);
  is_busy = false;
  return status;
}
