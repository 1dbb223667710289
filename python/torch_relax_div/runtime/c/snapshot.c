/* A file's tensors, in memory that nothing can change and that processes share.
 *
 * A mapping of the file itself would change or vanish with it. So the first process copies the
 * tensors to a sealed memfd, and says where that is by a lock far past the file's end. Others find
 * the lock, and use that copy if it has the file's bytes. The system frees both with their last
 * user.
 */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define NAME "torch_relax_div weights"
#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW)
#define NOTICES (INT64_C(1) << 62) /* A lock's offset is this, a process and a descriptor. */
#define SMALLEST_SHARED (1 << 20)  /* Sharing keeps two descriptors open. */
#define CHUNK (1 << 18)
#define HUGE_PAGE (2 << 20)
#define COLLAPSE 25               /* MADV_COLLAPSE, from Linux 6.1 on. */
#define PATIENT_MILLISECONDS 5000 /* For another process that is making the copy. */

enum { DIFFERS = -1, DAMAGED = -2 }; /* Beside the values of errno. */

typedef struct {
  int file, memory, count;
  bool compares;
  const trd_member* members;
  size_t* places;
  atomic_int next, failure;
} transfer;

static int transfer_member(const transfer* job, int number, char* chunk) {
  const trd_member* member = job->members + number;
  uint32_t checksum = 0;
  for (size_t done = 0, size; done < member->size && !job->failure; done += size) {
    size_t place = job->places[number] + done;
    size = member->size - done < CHUNK ? member->size - done : CHUNK;
    errno = 0;
    if (trd_read_at(job->file, chunk, size, member->offset + done))
      return errno && errno != EINVAL ? errno : DAMAGED;
    checksum = trd_checksum(checksum, chunk, size);
    if (!job->compares) {
      if (pwrite(job->memory, chunk, size, place) != (ssize_t)size) return errno ? errno : ENOMEM;
    } else if (trd_read_at(job->memory, chunk + CHUNK, size, place) ||
               memcmp(chunk, chunk + CHUNK, size)) {
      return DIFFERS;
    }
  }
  return job->failure || checksum == member->checksum ? 0 : DAMAGED;
}

static int transfer_some(int part, trd_parts* parts, void* closure) {
  transfer* job = closure;
  char* chunk = job->next < job->count ? malloc(2 * CHUNK) : NULL;
  for (int number, failure; (number = job->next++) < job->count;)
    if ((failure = chunk ? transfer_member(job, number, chunk) : ENOMEM)) job->failure = failure;
  free(chunk);
  return 0;
}

static int run(transfer* job, int memory, bool compares) {
  job->memory = memory;
  job->compares = compares;
  job->next = job->failure = 0;
  trd_hint(job->places[job->count] < SMALLEST_SHARED);
  trd_launch(transfer_some, job, 0);
  return job->failure;
}

static int copy_at(transfer* job, int64_t notice) {
  char path[64], target[64] = {0};
  sprintf(path, "/proc/%d/fd/%d", (int)((notice - NOTICES) >> 32), (int)notice);
  bool is_ours =
      readlink(path, target, sizeof target - 1) > 0 && strstr(target, "/memfd:" NAME) == target;
  int memory = is_ours ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (memory < 0) return -1;
  bool is_sealed = fcntl(memory, F_GET_SEALS) >= 0 && (fcntl(memory, F_GET_SEALS) & SEALS) == SEALS;
  if (is_sealed && lseek(memory, 0, SEEK_END) == (off_t)job->places[job->count] &&
      !run(job, memory, true)) {
    return memory;
  }
  close(memory);
  return -1;
}

/* A notice may be of what the file held before, or of a process whose child has outlived it. */
static int announced_copy(transfer* job, int64_t low, int64_t high) {
  struct flock notice = {F_WRLCK, SEEK_SET, low, high - low};
  if (low == high || fcntl(job->file, F_OFD_GETLK, &notice) || notice.l_type == F_UNLCK ||
      notice.l_start < low) {
    return -1;
  }
  int memory = copy_at(job, notice.l_start);
  if (memory < 0) memory = announced_copy(job, low, notice.l_start);
  return memory < 0 ? announced_copy(job, notice.l_start + 1, high) : memory;
}

static int own_copy(transfer* job) {
  int memory = memfd_create(NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  int failure =
      memory < 0 || ftruncate(memory, job->places[job->count]) ? errno : run(job, memory, false);
  if (!failure) {
    fcntl(memory, F_ADD_SEALS, SEALS);
    return memory;
  }
  if (memory >= 0) close(memory);
  errno = failure;
  return failure == DAMAGED ? trd_fail_as_damaged()
                            : trd_fail_with_errno("cannot copy the weights");
}

/* On the boundary of a huge page. A write gives the process its own copy of a page. */
static int map(trd_snapshot* snapshot) {
  size_t page = sysconf(_SC_PAGESIZE), size = (snapshot->size + page - 1) / page * page;
  char* room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return trd_fail_with_errno("cannot map the weights");
  size_t gap = -(uintptr_t)room % HUGE_PAGE;
  munmap(room, gap);
  munmap(room + gap + size, HUGE_PAGE - gap);
  snapshot->data = room + gap;
  void* mapped = mmap(snapshot->data, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
                      snapshot->memory, 0);
  return mapped == MAP_FAILED ? trd_fail_with_errno("cannot map the weights") : 0;
}

int trd_take_snapshot(trd_snapshot* snapshot, int file, const trd_member* members, int count) {
  *snapshot = (trd_snapshot){.memory = -1, .file = -1};
  transfer job = {file, .count = count, .members = members, trd_zeroed(count + 1, sizeof(size_t))};
  if (!job.places) return -1;
  for (int n = 0; n < count; n++) job.places[n + 1] = job.places[n] + TRD_ALIGNED(members[n].size);
  snapshot->size = job.places[count] += TRD_ALIGNMENT; /* No mapping is empty. */
  bool is_shared = snapshot->size >= SMALLEST_SHARED;
  for (int waits = is_shared * PATIENT_MILLISECONDS;
       waits-- && flock(file, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;) {
    usleep(1000);
  }
  if (!is_shared || (snapshot->memory = announced_copy(&job, NOTICES, INT64_MAX)) < 0)
    snapshot->memory = own_copy(&job);
  int status = snapshot->memory < 0 ? -1 : map(snapshot);
  if (!status && is_shared) {
    off_t place = NOTICES + ((int64_t)getpid() << 32) + snapshot->memory;
    snapshot->file = fcntl(file, F_DUPFD_CLOEXEC, 0);
    fcntl(snapshot->file, F_OFD_SETLK, &(struct flock){F_RDLCK, SEEK_SET, place, 1});
  } else if (snapshot->memory >= 0) {
    close(snapshot->memory);
    snapshot->memory = -1;
  }
  if (is_shared) flock(file, LOCK_UN);
  if (status) trd_free_snapshot(snapshot);
  free(job.places);
  return status;
}

void trd_use_huge_pages(void* data, size_t size) {
  size_t before = (uintptr_t)data % HUGE_PAGE;
  madvise((char*)data - before, (before + size) / HUGE_PAGE * HUGE_PAGE, COLLAPSE);
}

void trd_free_snapshot(trd_snapshot* snapshot) {
  if (snapshot->data) munmap(snapshot->data, snapshot->size);
  if (snapshot->data && snapshot->memory >= 0) close(snapshot->memory);
  if (snapshot->data && snapshot->file >= 0) close(snapshot->file);
  snapshot->data = NULL;
}
