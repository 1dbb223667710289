/* Loads the kernels from memory, so that no folder need allow it, and finds the program in them. */
#include "internal.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXECUTABLE 0x10 /* MFD_EXEC, which a kernel before 6.3 neither knows nor needs. */

static int never(void) { return 0; }
int (*trd_check_signals)(void) = never;
static int check_signals(void) { return trd_check_signals(); }

/* What kernels ask of TVM. A failure is reported by the program that called the kernel. */
static const struct {
  const char* name;
  void* address;
} services[] = {
    {"TVMBackendAllocWorkspace", trd_allocate_scratch},
    {"TVMBackendFreeWorkspace", trd_release_scratch},
    {"TVMBackendParallelLaunch", trd_launch},
    {"TVMFFIEnvCheckSignals", check_signals},
    {"TVMFFIErrorSetRaisedFromCStr", never},
    {"TVMFFIErrorSetRaisedFromCStrParts", never},
    {"torch_relax_div_hint", trd_hint},
};

static void* service(const char* name) {
  for (int n = 0; n < TRD_COUNT(services); n++)
    if (!strcmp(name, services[n].name)) return services[n].address;
  return NULL;
}

/* Gives each such import our address. Exporting those names would shadow a TVM in the process. */
static int bind_imports(char* image) {
  Elf64_Ehdr* header = (Elf64_Ehdr*)image;
  Elf64_Shdr* sections = (Elf64_Shdr*)(image + header->e_shoff);
  for (Elf64_Shdr* table = sections; table < sections + header->e_shnum; table++) {
    Elf64_Sym* symbol = (Elf64_Sym*)(image + table->sh_offset);
    for (size_t n = table->sh_type == SHT_DYNSYM ? table->sh_size / sizeof *symbol : 0; n--;
         symbol++) {
      const char* name = image + sections[table->sh_link].sh_offset + symbol->st_name;
      bool is_pointer = !strncmp(name, "__TVM", 5), is_import = !strncmp(name, "TVM", 3);
      void* address = service(name + 2 * is_pointer);
      if ((is_pointer || is_import) && !address)
        return trd_fail("NotImplementedError: a kernel calls TVM's %s", name);
      if (is_import) {
        symbol->st_info = ELF64_ST_INFO(STB_GLOBAL, STT_FUNC);
        symbol->st_other = STV_HIDDEN;
        symbol->st_shndx = SHN_ABS;
        symbol->st_value = (uintptr_t)address;
      }
    }
  }
  return 0;
}

static void* load(const char* contents, size_t size) {
  static atomic_ullong loads = 1;
  if (size < sizeof(Elf64_Ehdr) || memcmp(contents, ELFMAG, SELFMAG)) {
    trd_fail_as_damaged();
    return NULL;
  }
  int file = memfd_create("torch_relax_div", MFD_CLOEXEC | EXECUTABLE);
  if (file < 0) file = memfd_create("torch_relax_div", MFD_CLOEXEC);
  void *handle = NULL, *image = MAP_FAILED;
  if (file >= 0 && !ftruncate(file, size))
    image = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (image == MAP_FAILED) {
    trd_fail_with_errno("cannot hold the kernels");
  } else if (!bind_imports(memcpy(image, contents, size))) {
    /* The loader knows a library by its path, and a descriptor's number is used again. */
    char path[200] = "/proc/self/./fd/";
    for (unsigned long long bits = loads++; bits; bits >>= 1) strcat(path, bits & 1 ? "./" : "/");
    sprintf(path + strlen(path), "%d", file);
    if (!(handle = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
      const char* reason = dlerror();
      bool needs_more = strstr(reason, "undefined symbol");
      trd_fail("%s: %s", needs_more ? "NotImplementedError" : "RuntimeError", reason);
    }
  }
  if (image != MAP_FAILED) munmap(image, size);
  if (file >= 0) close(file);
  return handle;
}

static void* find(void* handle, const char* prefix, const char* name) {
  char symbol[strlen(prefix) + strlen(name) + 1];
  return dlsym(handle, strcat(strcpy(symbol, prefix), name));
}

static trd_kernel link_kernel(void* library, const char* name, void** unused) {
  return find(library, "__tvm_ffi_", name);
}

/* Steps over a count and that many items, and gives the count. */
static uint64_t skip(const char** at, size_t size) {
  uint64_t count;
  memcpy(&count, *at, 8);
  *at += 8 + count * size;
  return count;
}

int trd_open_library(trd_library* library, const char* contents, size_t size) {
  static const char kind[] = "relax.VMExecutable";
  *library = (trd_library){load(contents, size)};
  if (!library->handle) return -1;
  for (int n = 0; n < TRD_COUNT(services); n++) {
    void** pointer = find(library->handle, "__", services[n].name);
    if (pointer) *pointer = services[n].address;
  }
  /* Its size, a tree of modules in two lists, and then each module's kind and contents. */
  const char* at = find(library->handle, "__tvm_ffi_", "_library_bin");
  if (!at) {
    trd_close_library(library);
    return trd_fail_as_damaged();
  }
  at += 8;
  uint64_t modules = skip(&at, 8) - 1;
  skip(&at, 8);
  if (modules == 2 && skip(&at, 1) == strlen(kind) &&
      !memcmp(at - strlen(kind), kind, strlen(kind))) {
    size = skip(&at, 1);
    library->program = trd_read_program(at - size, size, link_kernel, library->handle);
  } else {
    trd_fail("NotImplementedError: the library holds other modules of TVM");
  }
  if (!library->program) {
    trd_close_library(library);
    return -1;
  }
  return 0;
}

void trd_close_library(trd_library* library) {
  trd_free_program(library->program);
  if (library->handle) dlclose(library->handle);
  *library = (trd_library){0};
}
