/* Opens a file: reads its manifest, picks a build that this machine runs, and sets up the state. */
#include "model.h"

#include <stdio.h>
#include <sys/mman.h>

#define FORMAT_VERSION 2
#define FIELD trd_json_field

struct trd_note {
  struct trd_note* next;
  int64_t data[];
};

static void* keep(trd_model* model, size_t count, size_t size) {
  struct trd_note* note = trd_zeroed(1, sizeof *note + count * size);
  if (!note) return NULL;
  note->next = model->notes;
  model->notes = note;
  return note->data;
}

static const char* text(trd_model* model, const char* string) {
  if (!string || *string != '"') {
    trd_fail_as_damaged();
    return NULL;
  }
  char* decoded = keep(model, trd_json_length(string), 1);
  if (decoded) trd_json_decode(string, decoded);
  return decoded;
}

static int read_dtype(trd_model* model, const char* owner, trd_dtype* dtype) {
  const char* name = text(model, FIELD(owner, "dtype"));
  return name ? trd_dtype_named(name, dtype) : -1;
}

static int check_build(trd_model* model, const char* build) {
  const char *name, *libc = FIELD(build, "libc");
  if (!(name = text(model, FIELD(build, "architecture")))) return -1;
  if (strcmp(name, trd_architecture))
    return trd_fail("RuntimeError: the program was built for %s, not %s", name, trd_architecture);
  char missing[1024] = "";
  bool is_present;
  for (int n = 0; (name = trd_feature(n, &is_present)); n++) {
    TRD_EACH (feature, FIELD(build, "features")) {
      if (!is_present && trd_json_is(feature, name)) {
        strcat(strcat(missing, ", "), name);
        break;
      }
    }
  }
  if (*missing) {
    return trd_fail(
        "RuntimeError: the program was built for instructions that this processor lacks (%s)",
        missing + 2);
  }
  if (libc && !(name = text(model, libc))) return -1;
  return !libc || trd_has_libc(name)
             ? 0
             : trd_fail("RuntimeError: the program needs %s or later", name);
}

static const char* choose_build(trd_model* model, const char* manifest) {
  int64_t version = trd_json_integer(FIELD(manifest, "version"), 0);
  if (!trd_json_is(FIELD(manifest, "format"), "torch_relax_div")) {
    trd_fail_as_damaged();
    return NULL;
  }
  if (version < 1 || version > FORMAT_VERSION) {
    trd_fail("ValueError: the file has format version %d; upgrade the runtime", (int)version);
    return NULL;
  }
  if (!trd_json_is(FIELD(manifest, "device"), "cpu")) {
    trd_fail("RuntimeError: the program was built for a GPU; load it from Python");
    return NULL;
  }
  if (!check_build(model, manifest)) return manifest;
  TRD_EACH (build, FIELD(manifest, "other_builds")) {
    if (!check_build(model, build)) return build;
  }
  return NULL;
}

/* Makes a tensor with no data yet, and finds its member. That of zeros is empty. */
static int read_tensor(trd_model* model, trd_archive* archive, const char* entry,
                       const char* folder, int number, trd_value* tensor, trd_member* member) {
  trd_dtype dtype;
  const char* shape = FIELD(entry, "shape");
  if (read_dtype(model, entry, &dtype) ||
      trd_new_view(tensor, NULL, dtype, trd_json_count(shape), NULL, NULL)) {
    return -1;
  }
  int64_t* sizes = tensor->object->tensor.shape;
  TRD_EACH (size, shape) {
    *sizes++ = trd_json_integer(size, 0);
  }
  char numbered[64];
  sprintf(numbered, "%s/%d", folder, number);
  const char* name = FIELD(entry, "member") ? text(model, FIELD(entry, "member")) : numbered;
  if (!name || trd_find_member(archive, name, member)) return -1;
  bool is_zero = trd_json_is(FIELD(entry, "is_zero"), "true");
  return member->size == (is_zero ? 0 : trd_bytes(&tensor->object->tensor)) ? 0
                                                                            : trd_fail_as_damaged();
}

static size_t mapped_size(const trd_state* state) {
  return trd_bytes(&state->value.object->tensor) + 1;
}

/* Format 1 lists the state once, for both of its folders. */
static int read_tensors(trd_model* model, trd_archive* archive, const char* manifest,
                        const char* build) {
  const char *weights = FIELD(build, "weights"), *current = FIELD(manifest, "state");
  const char* initial = trd_json_first(FIELD(manifest, "initial_state") ?: current);
  int count = trd_json_count(weights), n = 0;
  trd_member* members = keep(model, count + 2 * trd_json_count(current), sizeof *members);
  model->state = keep(model, trd_json_count(current), sizeof *model->state);
  if (!members || !model->state || trd_new_tuple(&model->weights, count)) return -1;
  trd_value* items = model->weights.object->items;
  TRD_EACH (entry, weights) {
    if (read_tensor(model, archive, entry, "weights", n, items + n, members + n)) return -1;
    n++;
  }
  TRD_EACH (entry, current) {
    int number = model->state_count++;
    trd_state* state = model->state + number;
    trd_value unused = {TRD_NONE};
    bool has_failed =
        !(state->name = text(model, FIELD(entry, "name"))) ||
        read_tensor(model, archive, entry, "state", number, &state->value, members + n++) ||
        read_tensor(model, archive, initial, "initial_state", number, &unused, members + n++);
    trd_drop(unused);
    initial = trd_json_next(initial);
    if (has_failed) return -1;
  }
  if (trd_take_snapshot(&model->snapshot, archive->file, members, n)) return -1;

  char* data = model->snapshot.data;
  int flag = trd_json_integer(FIELD(build, "wild_flag"), -1);
  for (n = 0; n < count; data += TRD_ALIGNED(members[n].size), n++) {
    items[n].object->tensor.data = n == flag ? (char*)&model->is_wild : data;
    if (flag >= 0 && items[n].object->tensor.ndim == 1) trd_use_huge_pages(data, members[n].size);
  }
  for (trd_state* state = model->state; state < model->state + model->state_count;
       state++, n += 2) {
    void* pages =
        mmap(NULL, mapped_size(state), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return trd_fail_with_errno("cannot allocate the state");
    state->value.object->tensor.data = memcpy(pages, data, members[n].size);
    data += TRD_ALIGNED(members[n].size);
    state->initial = members[n + 1].size ? data : NULL;
    data += TRD_ALIGNED(members[n + 1].size);
    model->is_wild |= members[n].size > 0;
    trd_share(state->value, true);
  }
  trd_share(model->weights, true);
  return 0;
}

static int read_size(trd_model* model, const char* value, trd_size* size) {
  size->lower = size->upper = trd_json_integer(value, 0);
  if (*value != '{') return 0;
  size->lower = trd_json_integer(FIELD(value, "lower"), 0);
  size->upper = trd_json_integer(FIELD(value, "upper"), INT64_MAX);
  return (size->name = text(model, FIELD(value, "name"))) ? 0 : -1;
}

static int read_input(trd_model* model, const char* leaf, trd_input* input, int** order) {
  const char *integer = FIELD(leaf, "integer"), *axes = FIELD(FIELD(leaf, "layout"), "order");
  input->ndim = trd_json_count(FIELD(leaf, "shape"));
  input->is_written = trd_json_is(FIELD(leaf, "is_mutated"), "true");
  trd_size* sizes = keep(model, input->ndim + 1, sizeof *sizes);
  if (!(input->shape = sizes) || !(input->name = text(model, FIELD(leaf, "path")))) return -1;
  if (integer) {
    input->integer = sizes;
    trd_dtype_named("int64", &input->dtype);
    return read_size(model, integer, sizes);
  }
  TRD_EACH (size, FIELD(leaf, "shape")) {
    if (read_size(model, size, sizes++)) return -1;
  }
  int* axis = *order = axes ? keep(model, trd_json_count(axes), sizeof(int)) : NULL;
  if (axes && !axis) return -1;
  TRD_EACH (number, axes) {
    *axis++ = trd_json_integer(number, 0);
  }
  return read_dtype(model, leaf, &input->dtype);
}

static int count_leaves(const char* structure) {
  int count = !structure || *structure != '{';
  TRD_EACH (child, FIELD(structure, "children")) {
    count += count_leaves(child);
  }
  return count;
}

static bool is_listed(const char* names, const char* name) {
  TRD_EACH (listed, names) {
    char decoded[trd_json_length(listed) + 1];
    trd_json_decode(listed, decoded);
    if (!strcmp(decoded, name)) return true;
  }
  return false;
}

/* Format 1 has one, at the top of its manifest, which takes and writes all the state. */
static int read_entry(trd_model* model, const char* fields, bool is_format_1, trd_function* f) {
  const char* leaves = FIELD(FIELD(fields, "signature"), "inputs");
  int most = trd_json_count(leaves), count = 0;
  trd_input* inputs = keep(model, most, sizeof *inputs);
  f->function = is_format_1 ? "main" : text(model, FIELD(fields, "function"));
  f->orders = keep(model, most, sizeof *f->orders);
  f->state = keep(model, trd_json_count(FIELD(fields, "state")), sizeof *f->state);
  f->writes = keep(model, most + trd_json_count(FIELD(fields, "state")), sizeof *f->writes);
  if (!inputs || !f->function || !f->orders || !f->state || !f->writes) return -1;
  TRD_EACH (leaf, leaves) {
    if (!FIELD(leaf, "dtype") && !FIELD(leaf, "integer")) continue; /* Export baked it in. */
    if (read_input(model, leaf, inputs + count, f->orders + count)) return -1;
    f->written_count += f->writes[count] = inputs[count].is_written;
    count++;
  }
  f->public.inputs = inputs;
  f->public.input_count = count;
  f->public.output_count = count_leaves(FIELD(fields, "outputs"));
  if (!(f->is_complex = keep(model, f->public.output_count, sizeof(bool)))) return -1;
  TRD_EACH (listed, FIELD(fields, "complex")) {
    uint64_t number = trd_json_integer(listed, 0);
    if (number < (uint64_t)f->public.output_count) f->is_complex[number] = true;
  }
  TRD_EACH (listed, FIELD(fields, "state")) {
    const char* name = text(model, is_format_1 ? FIELD(listed, "name") : listed);
    trd_state *state = model->state, *end = state + model->state_count;
    while (name && state < end && strcmp(state->name, name)) state++;
    if (!name || state == end) return trd_fail_as_damaged();
    f->state[f->state_count++] = state;
    f->written_count += f->writes[count++] =
        is_format_1 || is_listed(FIELD(fields, "written"), name);
  }
  return 0;
}

static int read_entries(trd_model* model, const char* manifest) {
  const char* entries = FIELD(manifest, "entry_points");
  model->entry_count = entries ? trd_json_count(entries) / 2 : 1;
  trd_function* f = model->entries = keep(model, model->entry_count, sizeof *f);
  if (!f) return -1;
  if (!entries) {
    f->public.name = "forward";
    return read_entry(model, manifest, true, f);
  }
  for (const char* key = trd_json_first(entries); f < model->entries + model->entry_count; f++) {
    const char* fields = trd_json_next(key);
    if (!(f->public.name = text(model, key)) || read_entry(model, fields, false, f)) return -1;
    key = trd_json_next(fields);
  }
  return 0;
}

static int read_model(trd_model* model, trd_archive* archive) {
  size_t size;
  char *manifest = trd_read_member(archive, "manifest.json", &size), *library = NULL;
  const char* build = manifest ? choose_build(model, manifest) : NULL;
  const char* name = FIELD(build, "library") ? text(model, FIELD(build, "library")) : "library.so";
  bool is_read = build && name && !read_tensors(model, archive, manifest, build) &&
                 !read_entries(model, manifest) &&
                 (library = trd_read_member(archive, name, &size)) &&
                 !trd_open_library(&model->library, library, size);
  free(manifest);
  free(library);
  return is_read ? 0 : -1;
}

trd_model* trd_open(const char* path) {
  if (!path) {
    trd_fail("TypeError: the path is NULL");
    return NULL;
  }
  trd_model* model = aligned_alloc(_Alignof(trd_model), sizeof *model);
  if (!model) {
    trd_fail_with_errno(path);
    return NULL;
  }
  *model = (trd_model){.lock = PTHREAD_MUTEX_INITIALIZER};
  trd_archive archive;
  if (trd_open_archive(&archive, path) || read_model(model, &archive)) {
    trd_close(model);
    model = NULL;
  }
  trd_close_archive(&archive);
  return model;
}

void trd_close(trd_model* model) {
  if (!model) return;
  for (trd_state* state = model->state; state < model->state + model->state_count; state++) {
    if (state->value.kind && state->value.object->tensor.data)
      munmap(state->value.object->tensor.data, mapped_size(state));
    trd_share(state->value, false);
    trd_drop(state->value);
  }
  trd_share(model->weights, false);
  trd_drop(model->weights);
  trd_close_library(&model->library);
  trd_free_snapshot(&model->snapshot);
  for (struct trd_note* note; (note = model->notes); free(note)) model->notes = note->next;
  free(model);
}

const trd_entry* trd_entry_at(const trd_model* model, int number) {
  if (model && number >= 0 && number < model->entry_count) return &model->entries[number].public;
  trd_fail("IndexError: the model has no entry point %d", number);
  return NULL;
}

const trd_entry* trd_entry_named(const trd_model* model, const char* name) {
  for (int n = 0; model && name && n < model->entry_count; n++)
    if (!strcmp(model->entries[n].public.name, name)) return &model->entries[n].public;
  trd_fail("ValueError: the model has no entry point %s", name ?: "NULL");
  return NULL;
}

void trd_reset_state(trd_model* model) {
  pthread_mutex_lock(&model->lock);
  model->is_wild = false;
  for (trd_state* state = model->state; state < model->state + model->state_count; state++) {
    trd_tensor* tensor = &state->value.object->tensor;
    if (state->initial) {
      memcpy(tensor->data, state->initial, trd_bytes(tensor));
      model->is_wild = true;
    } else if (madvise(tensor->data, mapped_size(state), MADV_DONTNEED)) {
      memset(tensor->data, 0, trd_bytes(tensor));
    }
  }
  pthread_mutex_unlock(&model->lock);
}
