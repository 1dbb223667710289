/* What a program's registers hold. An object that is not shared belongs to one call. */
#include "internal.h"

static const struct {
  const char* name;
  uint8_t code, bits;
} dtypes[] = {
    {"float32", TRD_FLOAT, 32},
    {"float64", TRD_FLOAT, 64},
    {"float16", TRD_FLOAT, 16},
    {"bfloat16", TRD_BFLOAT, 16},
    {"bool", TRD_BOOL, 8},
    {"int64", TRD_INT, 64},
    {"int32", TRD_INT, 32},
    {"int16", TRD_INT, 16},
    {"int8", TRD_INT, 8},
    {"uint64", TRD_UINT, 64},
    {"uint32", TRD_UINT, 32},
    {"uint16", TRD_UINT, 16},
    {"uint8", TRD_UINT, 8},
    {"complex64", TRD_COMPLEX, 64},
    {"complex128", TRD_COMPLEX, 128},
    {"float8_e4m3fn", TRD_FLOAT8_E4M3FN, 8},
    {"float8_e4m3fnuz", TRD_FLOAT8_E4M3FNUZ, 8},
    {"float8_e5m2", TRD_FLOAT8_E5M2, 8},
    {"float8_e5m2fnuz", TRD_FLOAT8_E5M2FNUZ, 8},
};

int trd_dtype_named(const char* name, trd_dtype* dtype) {
  for (int n = 0; n < TRD_COUNT(dtypes); n++) {
    if (!strcmp(name, dtypes[n].name)) {
      *dtype = (trd_dtype){dtypes[n].code, dtypes[n].bits, 1};
      return 0;
    }
  }
  return trd_fail("TypeError: no program has the dtype %s", name);
}

const char* trd_dtype_name(trd_dtype dtype) {
  for (int n = 0; n < TRD_COUNT(dtypes); n++)
    if (dtype.code == dtypes[n].code && dtype.bits == dtypes[n].bits && dtype.lanes == 1)
      return dtypes[n].name;
  return "an unknown one";
}

size_t trd_bytes(const trd_tensor* tensor) {
  size_t size = (tensor->dtype.bits + 7) / 8;
  bool is_too_large = false;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (!tensor->shape[axis]) return 0;
    is_too_large |= __builtin_mul_overflow(size, tensor->shape[axis], &size);
  }
  return is_too_large ? SIZE_MAX : size;
}

static bool is_counted(trd_value value) {
  return (value.kind == TRD_TENSOR || value.kind >= TRD_SHAPE) && value.object->holders >= 0;
}

static int new_object(trd_value* value, int kind, size_t extra) {
  trd_object* object = trd_zeroed(1, sizeof(trd_object) + extra);
  if (!object) return -1;
  object->holders = 1;
  *value = (trd_value){kind, .object = object};
  return 0;
}

int trd_new_tuple(trd_value* tuple, int count) {
  if (new_object(tuple, TRD_TUPLE, count * sizeof(trd_value))) return -1;
  tuple->object->count = count;
  return 0;
}

int trd_new_shape(trd_value* shape, int ndim, const int64_t* sizes) {
  if (new_object(shape, TRD_SHAPE, ndim * sizeof *sizes)) return -1;
  trd_tensor* tensor = &shape->object->tensor;
  tensor->ndim = ndim;
  tensor->shape = (int64_t*)shape->object->items;
  if (sizes) memcpy(tensor->shape, sizes, ndim * sizeof *sizes);
  return 0;
}

int trd_new_storage(trd_value* storage, size_t size) {
  void* block = trd_allocate(size);
  if (!block || new_object(storage, TRD_STORAGE, 0)) {
    trd_release(block);
    return -1;
  }
  storage->object->tensor.data = block;
  return 0;
}

int trd_new_view(trd_value* tensor, void* data, trd_dtype dtype, int ndim, const int64_t* sizes,
                 trd_object* storage) {
  if (trd_new_shape(tensor, ndim, sizes)) return -1;
  trd_object* object = tensor->object;
  object->tensor.data = data;
  object->tensor.dtype = dtype;
  object->tensor.device.device_type = TRD_CPU;
  tensor->kind = TRD_TENSOR;
  if (storage && storage->holders >= 0) {
    object->storage = storage;
    storage->holders++;
  }
  return 0;
}

int trd_new_tensor(trd_value* tensor, trd_dtype dtype, int ndim, const int64_t* sizes) {
  trd_value storage;
  trd_tensor like = {.ndim = ndim, .dtype = dtype, .shape = (int64_t*)sizes};
  if (trd_new_storage(&storage, trd_bytes(&like))) return -1;
  int status =
      trd_new_view(tensor, storage.object->tensor.data, dtype, ndim, sizes, storage.object);
  trd_drop(storage);
  return status;
}

trd_value trd_hold(trd_value value) {
  if (is_counted(value)) value.object->holders++;
  return value;
}

void trd_drop(trd_value value) {
  if (!is_counted(value) || --value.object->holders) return;
  trd_object* object = value.object;
  for (int n = 0; n < object->count; n++) trd_drop(object->items[n]);
  if (object->storage) trd_drop((trd_value){TRD_STORAGE, .object = object->storage});
  if (value.kind == TRD_STORAGE) trd_release(object->tensor.data);
  free(object);
}

void trd_share(trd_value value, bool is_shared) {
  if (value.kind != TRD_TENSOR && value.kind < TRD_SHAPE) return;
  trd_object* object = value.object;
  object->holders = is_shared ? -1 : 1;
  if (object->storage) object->storage->holders = object->holders;
  for (int n = 0; n < object->count; n++) trd_share(object->items[n], is_shared);
}

void* trd_take_block(trd_object* tensor) {
  trd_object* storage = tensor->storage;
  void *data = tensor->tensor.data, *copy;
  if (storage && storage->holders >= 0 && storage->tensor.data == data) {
    storage->tensor.data = NULL;
    return data;
  }
  size_t size = trd_bytes(&tensor->tensor);
  if ((copy = trd_allocate(size)) && size) memcpy(copy, data, size);
  return copy;
}
