/* Reads and runs the code that calls the kernels. It is as trusted as they are.
 *
 * The file format fixes its encoding, which is that of TVM 0.27's virtual machine.
 */
#include "internal.h"

#define MAGIC UINT64_C(0xD225DE2F4214151E)
#define VERSION "0.14"
#define NO_REGISTER (INT64_C(1) << 54) /* From here on, a register holds nothing. */

enum { CALL = 1, RETURN, JUMP, JUMP_UNLESS };
enum { REGISTER, IMMEDIATE, CONSTANT };
enum { STORED_STRING = 65, STORED_SHAPE = 69, STORED_TENSOR };

typedef struct {
  char* name;
  int64_t start, parameters, registers;
  trd_kernel kernel; /* NULL for a function of the program itself. */
  void* handle;
  bool is_builtin;
} function;

struct trd_program {
  function* functions;
  trd_value* constants;
  int64_t *starts, *words; /* Of the instructions. */
  int64_t function_count, constant_count, instruction_count;
};

typedef struct {
  const char* at;
  size_t left;
  bool has_failed;
} reader;

static void read_into(reader* in, void* target, size_t size) {
  if (size > in->left) {
    in->has_failed = true;
    trd_fail_as_damaged();
  }
  if (in->has_failed) return;
  if (target) memcpy(target, in->at, size);
  in->at += size;
  in->left -= size;
}

static int64_t number(reader* in, size_t size) {
  int64_t value = 0;
  read_into(in, &value, size);
  return value;
}

/* A count, and room for that many items and a 0. Items of size `stored` are read too. */
static void* sequence(reader* in, int64_t* count, size_t size, size_t stored) {
  uint64_t length = number(in, 8);
  if (length > in->left) read_into(in, NULL, length);
  void* items = in->has_failed ? NULL : trd_zeroed(length + 1, size);
  in->has_failed |= !items;
  read_into(in, items, length * stored);
  if (count) *count = in->has_failed ? 0 : length;
  return items;
}

static char* string(reader* in) { return sequence(in, NULL, 1, 1); }

static void read_constant(reader* in, trd_value* value) {
  int kind = number(in, 4);
  if (kind == STORED_STRING) {
    *value = (trd_value){TRD_STRING, .string = string(in)};
  } else if (kind == STORED_SHAPE) {
    in->has_failed |= trd_new_shape(value, number(in, 8), NULL);
    if (!in->has_failed) read_into(in, value->object->tensor.shape, 8 * value->object->tensor.ndim);
  } else if (kind == STORED_TENSOR) {
    read_into(in, NULL, 24); /* A mark, a spare word and the device. */
    int ndim = number(in, 4);
    trd_dtype dtype = {0};
    int64_t shape[ndim + 1];
    read_into(in, &dtype, 4);
    read_into(in, shape, 8 * ndim);
    in->has_failed = in->has_failed || trd_new_tensor(value, dtype, ndim, shape);
    if (!in->has_failed) read_into(in, value->object->tensor.data, number(in, 8));
  } else {
    *value = (trd_value){kind, .integer = number(in, kind == TRD_DTYPE ? 4 : 8)};
  }
  trd_share(*value, true);
}

static void read_function(reader* in, function* f, trd_linker linker, void* context) {
  bool is_own = number(in, 4) == 1;
  f->name = string(in);
  f->start = number(in, 8);
  number(in, 8); /* Its end. */
  f->parameters = number(in, 8);
  f->registers = number(in, 8);
  for (int64_t names = number(in, 8); names-- && !in->has_failed;) free(string(in));
  if (is_own || in->has_failed) return;
  f->is_builtin = (f->kernel = trd_builtin(f->name));
  if (!f->kernel && !(f->kernel = linker(context, f->name, &f->handle)))
    in->has_failed = trd_fail("NotImplementedError: the program calls TVM's %s", f->name);
}

trd_program* trd_read_program(const char* code, size_t size, trd_linker linker, void* context) {
  reader in = {code, size};
  trd_program* p = trd_zeroed(1, sizeof *p);
  if (!p) return NULL;
  char* version = (uint64_t)number(&in, 8) == MAGIC ? string(&in) : NULL;
  if (!version || strcmp(version, VERSION))
    in.has_failed = trd_fail("NotImplementedError: the program is in another encoding");
  free(version);
  p->functions = sequence(&in, &p->function_count, sizeof(function), 0);
  for (int n = 0; n < p->function_count; n++) read_function(&in, p->functions + n, linker, context);
  for (int64_t scopes = number(&in, 8); scopes-- && !in.has_failed;) {
    number(&in, 8);
    free(string(&in));
  }
  p->constants = sequence(&in, &p->constant_count, sizeof(trd_value), 0);
  for (int n = 0; n < p->constant_count; n++) read_constant(&in, p->constants + n);
  p->starts = sequence(&in, &p->instruction_count, 8, 8);
  p->words = sequence(&in, NULL, 8, 8);
  if (in.has_failed) {
    trd_free_program(p);
    return NULL;
  }
  return p;
}

void trd_free_program(trd_program* p) {
  if (!p) return;
  for (int n = 0; n < p->function_count; n++) free(p->functions[n].name);
  for (trd_value* x = p->constants; x < p->constants + p->constant_count; x++) {
    if (x->kind == TRD_STRING) free((char*)x->string);
    trd_share(*x, false);
    trd_drop(*x);
  }
  free(p->functions);
  free(p->constants);
  free(p->starts);
  free(p->words);
  free(p);
  trd_empty_pool();
}

static int invoke(const trd_program* p, const function* f, const trd_value* args,
                  trd_value* result);

/* The words are the opcode, the result's register, the function, the count and the arguments. */
static int call(const trd_program* p, const int64_t* words, trd_value* registers) {
  const function* f = p->functions + words[2];
  trd_value args[words[3] + 1], result = {TRD_NONE};
  for (int n = 0; n < words[3]; n++) {
    int64_t mode = (uint64_t)words[4 + n] >> 56, x = (int64_t)((uint64_t)words[4 + n] << 8) >> 8;
    args[n] = mode == IMMEDIATE                     ? (trd_value){TRD_INTEGER, .integer = x}
              : mode == CONSTANT                    ? p->constants[x]
              : mode == REGISTER && x < NO_REGISTER ? registers[x]
                                                    : (trd_value){TRD_NONE};
  }
  if (!f->kernel ? invoke(p, f, args, &result) : f->kernel(f->handle, args, words[3], &result)) {
    return f->kernel && !f->is_builtin ? trd_fail("MemoryError: the kernel %s failed", f->name)
                                       : -1;
  }
  if (words[1] >= NO_REGISTER) {
    trd_drop(result);
    return 0;
  }
  trd_drop(registers[words[1]]);
  registers[words[1]] = result;
  return 0;
}

static int invoke(const trd_program* p, const function* f, const trd_value* args,
                  trd_value* result) {
  trd_value* registers = trd_zeroed(f->registers, sizeof(trd_value));
  if (!registers) return -1;
  for (int n = 0; n < f->parameters; n++) registers[n] = trd_hold(args[n]);
  int status = 0;
  for (int64_t at = f->start; !status;) {
    const int64_t* words = p->words + p->starts[at];
    if (words[0] == RETURN) {
      *result = words[1] < NO_REGISTER ? trd_hold(registers[words[1]]) : (trd_value){TRD_NONE};
      break;
    }
    if (words[0] == CALL) {
      status = call(p, words, registers);
      at++;
    } else if (words[0] == JUMP) {
      at += words[1];
    } else {
      at += registers[words[1]].integer ? 1 : words[2];
    }
  }
  for (int n = 0; n < f->registers; n++) trd_drop(registers[n]);
  free(registers);
  return status;
}

int trd_run(const trd_program* p, const char* name, const trd_value* args, int count,
            trd_value* result) {
  for (const function* f = p->functions; f < p->functions + p->function_count; f++)
    if (!f->kernel && f->parameters == count && !strcmp(f->name, name))
      return invoke(p, f, args, result);
  return trd_fail("RuntimeError: the program has no function %s of %d parameters", name, count);
}
