/* Reads the members of a zip archive that are stored as they are. Any byte may be damaged. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { LOCAL_HEADER = 30, ENTRY = 46, END = 22, WIDE_LOCATOR = 20, WIDE_END = 56 }; /* Sizes. */
#define ESCAPE 0xffffffff /* The value is in the field of wide values. */

static uint32_t remainders[16][256];

__attribute__((constructor)) static void prepare(void) {
  for (int byte = 0; byte < 256; byte++) {
    uint32_t x = byte;
    for (int bit = 0; bit < 8 * 16; bit++) {
      x = x >> 1 ^ (x & 1 ? 0xedb88320 : 0);
      remainders[bit / 8][byte] = x;
    }
  }
}

static uint64_t field(const char* at, size_t size) {
  uint64_t value = 0;
  memcpy(&value, at, size);
  return value;
}

uint32_t trd_checksum(uint32_t earlier, const void* data, size_t size) {
  const uint8_t* at = data;
  uint32_t sum = ~earlier;
  for (; size >= 16; at += 16, size -= 16) {
    uint32_t first = sum;
    sum = 0;
#pragma GCC unroll 16
    for (int n = 15; n >= 0; n--)
      sum ^= remainders[15 - n][at[n] ^ (n < 4 ? first >> 8 * n & 255 : 0)];
  }
  while (size--) sum = sum >> 8 ^ remainders[0][(sum ^ *at++) & 255];
  return ~sum;
}

int trd_read_at(int file, void* data, size_t size, uint64_t offset) {
  for (size_t done = 0; done < size;) {
    ssize_t got = pread(file, (char*)data + done, size - done, offset + done);
    if (got == 0 || (got < 0 && errno == EINVAL)) return trd_fail_as_damaged();
    if (got < 0 && errno != EINTR) return trd_fail_with_errno("cannot read the file");
    done += got < 0 ? 0 : got;
  }
  return 0;
}

int trd_open_archive(trd_archive* archive, const char* path) {
  *archive = (trd_archive){open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  off_t length = archive->file < 0 ? -1 : lseek(archive->file, 0, SEEK_END);
  if (length < 0) return trd_fail_with_errno(path);
  char tail[WIDE_END + WIDE_LOCATOR + END], *end = tail + sizeof tail - END;
  if (trd_read_at(archive->file, tail, sizeof tail, length - sizeof tail)) return -1;
  bool is_wide = !memcmp(tail, "PK\6\6", 4);
  archive->size = is_wide ? field(tail + 40, 8) : field(end + 12, 4);
  archive->start = is_wide ? field(tail + 48, 8) : field(end + 16, 4);
  if (memcmp(end, "PK\5\6", 4) || archive->size > (uint64_t)length ||
      archive->start > (uint64_t)length) {
    return trd_fail_as_damaged();
  }
  if (!(archive->next = archive->directory = trd_zeroed(archive->size, 1))) return -1;
  return trd_read_at(archive->file, archive->directory, archive->size, archive->start);
}

void trd_close_archive(trd_archive* archive) {
  if (archive->file >= 0) close(archive->file);
  free(archive->directory);
}

static int locate(const trd_archive* archive, const char* entry, trd_member* member) {
  size_t length = field(entry + 28, 2);
  uint64_t values[] = {field(entry + 24, 4), field(entry + 20, 4), field(entry + 42, 4)};
  const char *extra = entry + ENTRY + length, *end = extra + field(entry + 30, 2);
  while (end - extra >= 4 && field(extra, 2) != 1) extra += 4 + field(extra + 2, 2);
  for (int n = 0, used = 4; n < TRD_COUNT(values); n++) {
    if (values[n] == ESCAPE && end - extra >= used + 8) {
      values[n] = field(extra + used, 8);
      used += 8;
    }
  }
  char header[LOCAL_HEADER + length];
  if (trd_read_at(archive->file, header, sizeof header, values[2])) return -1;
  uint64_t offset = values[2] + sizeof header + field(header + 28, 2);
  *member = (trd_member){offset, values[0], field(entry + 16, 4)};
  bool is_whole = offset <= archive->start && member->size <= archive->start - offset;
  return is_whole && !memcmp(header + LOCAL_HEADER, entry + ENTRY, length) ? 0
                                                                           : trd_fail_as_damaged();
}

/* Members are mostly asked for in order, so the search starts at the last one found. */
int trd_find_member(trd_archive* archive, const char* name, trd_member* member) {
  char *end = archive->directory + archive->size, *starts[] = {archive->next, archive->directory};
  for (int pass = 0; pass < 2; pass++) {
    for (char *entry = starts[pass], *next; end - entry >= ENTRY; entry = next) {
      size_t length = field(entry + 28, 2);
      if ((next = entry + ENTRY + length + field(entry + 30, 2) + field(entry + 32, 2)) > end)
        break;
      if (length == strlen(name) && !memcmp(entry + ENTRY, name, length))
        return locate(archive, archive->next = entry, member);
    }
  }
  return trd_fail_as_damaged();
}

char* trd_read_member(trd_archive* archive, const char* name, size_t* size) {
  trd_member member;
  char* data = trd_find_member(archive, name, &member) ? NULL : trd_zeroed(member.size + 1, 1);
  if (!data || trd_read_at(archive->file, data, *size = member.size, member.offset) ||
      (trd_checksum(0, data, member.size) != member.checksum && trd_fail_as_damaged())) {
    free(data);
    return NULL;
  }
  return data;
}
