/* What this machine can run. Listed are the features whose instructions LLVM may choose. */
#include "internal.h"

#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

const char trd_architecture[] = "x86_64";

enum { EAX, EBX, ECX, EDX };
/* The registers that the system must save for a feature to work, as bits of XCR0. */
enum { AVX = 0x6, AVX512 = 0xe6, AMX = 0x60000, APX = 0x80000 };
#define EXTENDED 0x80000001

static const struct feature {
  const char* name;
  unsigned leaf, subleaf, word, bit, saved;
} features[] = {
    {"sse3", 1, 0, ECX, 0},
    {"pclmul", 1, 0, ECX, 1},
    {"ssse3", 1, 0, ECX, 9},
    {"fma", 1, 0, ECX, 12, AVX},
    {"cx16", 1, 0, ECX, 13},
    {"sse4.1", 1, 0, ECX, 19},
    {"sse4.2", 1, 0, ECX, 20},
    {"movbe", 1, 0, ECX, 22},
    {"popcnt", 1, 0, ECX, 23},
    {"avx", 1, 0, ECX, 28, AVX},
    {"f16c", 1, 0, ECX, 29, AVX},
    {"bmi", 7, 0, EBX, 3},
    {"avx2", 7, 0, EBX, 5, AVX},
    {"bmi2", 7, 0, EBX, 8},
    {"avx512f", 7, 0, EBX, 16, AVX512},
    {"avx512dq", 7, 0, EBX, 17, AVX512},
    {"adx", 7, 0, EBX, 19},
    {"avx512ifma", 7, 0, EBX, 21, AVX512},
    {"avx512cd", 7, 0, EBX, 28, AVX512},
    {"avx512bw", 7, 0, EBX, 30, AVX512},
    {"avx512vl", 7, 0, EBX, 31, AVX512},
    {"avx512vbmi", 7, 0, ECX, 1, AVX512},
    {"avx512vbmi2", 7, 0, ECX, 6, AVX512},
    {"gfni", 7, 0, ECX, 8},
    {"vpclmulqdq", 7, 0, ECX, 10, AVX},
    {"avx512vnni", 7, 0, ECX, 11, AVX512},
    {"avx512bitalg", 7, 0, ECX, 12, AVX512},
    {"avx512vpopcntdq", 7, 0, ECX, 14, AVX512},
    {"amx-bf16", 7, 0, EDX, 22, AMX},
    {"avx512fp16", 7, 0, EDX, 23, AVX512},
    {"avxvnni", 7, 1, EAX, 4, AVX},
    {"avx512bf16", 7, 1, EAX, 5, AVX512},
    {"avxifma", 7, 1, EAX, 23, AVX},
    {"avxvnniint8", 7, 1, EDX, 4, AVX},
    {"avxneconvert", 7, 1, EDX, 5, AVX},
    {"avxvnniint16", 7, 1, EDX, 10, AVX},
    {"avx10.2", 0x24, 0, EBX, 1, AVX512}, /* That word starts with the version. */
    {"egpr", 7, 1, EDX, 21, APX},
    {"sahf", EXTENDED, 0, ECX, 0},
    {"lzcnt", EXTENDED, 0, ECX, 5},
    {"sse4a", EXTENDED, 0, ECX, 6},
    {"xop", EXTENDED, 0, ECX, 11, AVX},
    {"fma4", EXTENDED, 0, ECX, 16, AVX},
    {"tbm", EXTENDED, 0, ECX, 21},
};

static bool has(const struct feature* feature) {
  unsigned x[4], saved = 0;
  if (__get_cpuid(1, x, x + 1, x + 2, x + 3) && x[ECX] & bit_OSXSAVE)
    __asm__("xgetbv" : "=a"(saved), "=d"(x[EDX]) : "c"(0));
  return __get_cpuid_count(feature->leaf, feature->subleaf, x, x + 1, x + 2, x + 3) &&
         x[feature->word] >> feature->bit & 1 && (saved & feature->saved) == feature->saved;
}

#elif defined __aarch64__
#include <sys/auxv.h>

const char trd_architecture[] = "aarch64";

static const struct feature {
  const char* name;
  unsigned word, bit;
} features[] = {
    {"neon", AT_HWCAP, 1},      {"aes", AT_HWCAP, 3},      {"lse", AT_HWCAP, 8},
    {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},     {"complxnum", AT_HWCAP, 14},
    {"rcpc", AT_HWCAP, 15},     {"sha3", AT_HWCAP, 17},    {"dotprod", AT_HWCAP, 20},
    {"sve", AT_HWCAP, 22},      {"fp16fml", AT_HWCAP, 23}, {"rcpc-immo", AT_HWCAP, 26},
    {"sve2", AT_HWCAP2, 1},     {"fptoint", AT_HWCAP2, 8}, {"i8mm", AT_HWCAP2, 13},
    {"bf16", AT_HWCAP2, 14},    {"cssc", AT_HWCAP2, 34},   {"sve2p1", AT_HWCAP2, 36},
    {"mops", AT_HWCAP2, 43},
};

static bool has(const struct feature* feature) {
  return getauxval(feature->word) >> feature->bit & 1;
}

#else
#error "The runtime is for x86-64 and AArch64."
#endif

const char* trd_feature(int number, bool* is_present) {
  if (number >= TRD_COUNT(features)) return NULL;
  *is_present = has(features + number);
  return features[number].name;
}

bool trd_has_libc(const char* version) {
  char own[32]; /* As in "glibc 2.36". */
  return confstr(_CS_GNU_LIBC_VERSION, own, sizeof own) && strverscmp(own, version) >= 0;
}
