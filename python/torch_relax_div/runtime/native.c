/* The runtime in c/, for Python. A tensor is given as (address, dtype, shape). */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <pthread.h>

#include "c/internal.h"

static PyObject *block_type, *draw_seed;
static trd_openmp openmp;

/* The runtime's message starts with the name of an exception, which errors.py reads. */
static PyObject* raised(void) {
  PyObject* message = PyErr_Occurred() ? NULL : PyUnicode_FromFormat("<<%s>>", trd_error());
  if (message) {
    PyErr_SetObject(PyExc_RuntimeError, message);
    Py_DECREF(message);
  }
  return NULL;
}

/* A result's memory, or a snapshot, as a buffer. */
typedef struct {
  PyObject_HEAD trd_snapshot memory;
  bool is_result;
} block;

static void free_block(block* self) {
  if (self->is_result)
    trd_release_result(self->memory.data);
  else
    trd_free_snapshot(&self->memory);
  PyObject_Free(self);
  Py_DECREF(block_type);
}

static int lend_block(block* self, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, (PyObject*)self, self->memory.data, self->memory.size, 0, flags);
}

static int read_value(PyObject* given, trd_value* value) {
  if (PyFloat_Check(given)) {
    *value = (trd_value){TRD_REAL, .real = PyFloat_AsDouble(given)};
    return 0;
  }
  if (!PyTuple_Check(given)) {
    *value = (trd_value){PyBool_Check(given) ? TRD_TRUTH : TRD_INTEGER,
                         .integer = PyLong_AsLongLong(given)};
    return PyErr_Occurred() ? -1 : 0;
  }
  unsigned long long address;
  const char* name;
  PyObject* shape;
  trd_dtype dtype;
  if (!PyArg_ParseTuple(given, "KsO!", &address, &name, &PyTuple_Type, &shape) ||
      trd_dtype_named(name, &dtype) ||
      trd_new_view(value, (void*)address, dtype, PyTuple_Size(shape), NULL, NULL)) {
    return -1;
  }
  for (int axis = 0; axis < PyTuple_Size(shape); axis++)
    value->object->tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
  return PyErr_Occurred() ? -1 : 0;
}

static int read_list(PyObject* given, int spare, trd_value* tuple) {
  int status = trd_new_tuple(tuple, PyList_Size(given) + spare);
  for (int n = 0; !status && n < PyList_Size(given); n++)
    status = read_value(PyList_GetItem(given, n), tuple->object->items + n);
  return status;
}

static PyObject* sizes_of(const trd_tensor* tensor) {
  PyObject* sizes = PyTuple_New(tensor->ndim);
  for (int n = 0; sizes && n < tensor->ndim; n++)
    PyTuple_SetItem(sizes, n, PyLong_FromLongLong(tensor->shape[n]));
  return sizes;
}

/* A tensor comes as (memory, dtype, shape). Its memory is a block, or the number of an argument. */
static PyObject* to_python(trd_value value, const trd_object* args) {
  switch (value.kind) {
    case TRD_INTEGER:
      return PyLong_FromLongLong(value.integer);
    case TRD_TRUTH:
      return PyBool_FromLong(value.integer);
    case TRD_REAL:
      return PyFloat_FromDouble(value.real);
    case TRD_STRING:
      return PyUnicode_FromString(value.string);
    case TRD_TUPLE: {
      PyObject* list = PyList_New(value.object->count);
      for (int n = 0; list && n < value.object->count; n++) {
        PyObject* item = to_python(value.object->items[n], args);
        if (item)
          PyList_SetItem(list, n, item);
        else
          Py_CLEAR(list);
      }
      return list;
    }
    case TRD_TENSOR:
      break;
    default:
      Py_RETURN_NONE;
  }
  const trd_tensor* x = &value.object->tensor;
  const char* dtype = trd_dtype_name(x->dtype);
  for (int n = 0; n < args->count; n++) {
    const trd_tensor* y = args->items[n].kind == TRD_TENSOR ? &args->items[n].object->tensor : NULL;
    if (y && y->data == x->data && trd_bytes(y) == trd_bytes(x) &&
        trd_dtype_name(y->dtype) == dtype) {
      return Py_BuildValue("isN", n, dtype, sizes_of(x));
    }
  }
  block* memory = PyObject_New(block, (PyTypeObject*)block_type);
  if (!memory) return NULL;
  memory->memory = (trd_snapshot){trd_take_block(value.object), trd_bytes(x)};
  memory->is_result = true;
  if (!memory->memory.data) {
    Py_DECREF(memory);
    return raised();
  }
  return Py_BuildValue("NsN", memory, dtype, sizes_of(x));
}

typedef struct {
  trd_library library;
  trd_value weights;
} program;

static void free_program(PyObject* capsule) {
  program* self = PyCapsule_GetPointer(capsule, NULL);
  trd_share(self->weights, false);
  trd_drop(self->weights);
  trd_close_library(&self->library);
  free(self);
}

/* `context` is a function from a kernel's name to its address and its handle, or to None. */
static trd_kernel link_by_python(void* context, const char* name, void** handle) {
  unsigned long long address = 0, given = 0;
  PyObject* found = PyObject_CallFunction(context, "s", name);
  if (found && found != Py_None) PyArg_ParseTuple(found, "KK", &address, &given);
  Py_XDECREF(found);
  *handle = (void*)given;
  return (trd_kernel)address;
}

static PyObject* open_program(PyObject* module, PyObject* args) {
  PyObject *contents, *weights, *linker = NULL;
  if (!PyArg_ParseTuple(args, "SO!|O", &contents, &PyList_Type, &weights, &linker)) return NULL;
  program* self = trd_zeroed(1, sizeof *self);
  PyObject* capsule = self ? PyCapsule_New(self, NULL, free_program) : NULL;
  if (!capsule) {
    free(self);
    return raised();
  }
  const char* data = PyBytes_AsString(contents);
  if (linker)
    self->library.program = trd_read_program(data, PyBytes_Size(contents), link_by_python, linker);
  else
    trd_open_library(&self->library, data, PyBytes_Size(contents));
  if (!self->library.program || read_list(weights, 0, &self->weights)) {
    raised();
    Py_DECREF(capsule);
    return NULL;
  }
  trd_share(self->weights, true);
  return capsule;
}

static PyObject* call(PyObject* module, PyObject* given) {
  PyObject *capsule, *list, *flag = NULL, *results = NULL;
  const char* function;
  int place = -1;
  if (!PyArg_ParseTuple(given, "OsO!|iO", &capsule, &function, &PyList_Type, &list, &place, &flag))
    return NULL;
  program* self = PyCapsule_GetPointer(capsule, NULL);
  trd_value args = {TRD_NONE}, result = {TRD_NONE};
  int status = self ? read_list(list, 1, &args) : -1;
  if (!status) {
    trd_value* weights = args.object->items + args.object->count - 1;
    if (!flag) {
      *weights = self->weights;
    } else if (!(status = trd_new_tuple(weights, self->weights.object->count))) {
      memcpy(weights->object->items, self->weights.object->items,
             weights->object->count * sizeof *weights);
      status = read_value(flag, weights->object->items + place);
    }
  }
  if (!status) {
    PyThreadState* thread = PyEval_SaveThread();
    trd_borrow_threads(openmp.start ? &openmp : NULL);
    status =
        trd_run(self->library.program, function, args.object->items, args.object->count, &result);
    trd_return_threads();
    PyEval_RestoreThread(thread);
  }
  results = status ? raised() : to_python(result, args.object);
  trd_drop(result);
  trd_drop(args);
  return results;
}

static PyObject* snapshot(PyObject* module, PyObject* args) {
  PyObject* list;
  int file, status = 0;
  if (!PyArg_ParseTuple(args, "iO!", &file, &PyList_Type, &list)) return NULL;
  int count = PyList_Size(list);
  trd_member* members = trd_zeroed(count, sizeof *members);
  for (int n = 0; members && n < count && !status; n++) {
    status = !PyArg_ParseTuple(PyList_GetItem(list, n), "KKI", &members[n].offset, &members[n].size,
                               &members[n].checksum);
  }
  block* made = members && !status ? PyObject_New(block, (PyTypeObject*)block_type) : NULL;
  if (made) {
    PyThreadState* thread = PyEval_SaveThread();
    made->is_result = false;
    status = trd_take_snapshot(&made->memory, file, members, count);
    PyEval_RestoreThread(thread);
  }
  free(members);
  if (!made || status) {
    Py_XDECREF((PyObject*)made);
    return raised();
  }
  return (PyObject*)made;
}

static PyObject* use_huge_pages(PyObject* module, PyObject* args) {
  unsigned long long address, size;
  if (!PyArg_ParseTuple(args, "KK", &address, &size)) return NULL;
  trd_use_huge_pages((void*)address, size);
  Py_RETURN_NONE;
}

/* OpenMP would wait for ever for threads that a fork has left behind. */
static void forget_openmp(void) { openmp.start = NULL; }

static PyObject* use_openmp(PyObject* module, PyObject* args) {
  if (!PyArg_ParseTuple(args, "KKK", &openmp.start, &openmp.end, &openmp.threads)) return NULL;
  Py_RETURN_NONE;
}

static PyObject* features(PyObject* module, PyObject* unused) {
  PyObject* found = PyDict_New();
  const char* name;
  bool is_present;
  for (int n = 0; found && (name = trd_feature(n, &is_present)); n++)
    if (PyDict_SetItemString(found, name, is_present ? Py_True : Py_False)) Py_CLEAR(found);
  return found;
}

static PyObject* has_libc(PyObject* module, PyObject* version) {
  const char* text = PyUnicode_AsUTF8AndSize(version, NULL);
  return text ? PyBool_FromLong(trd_has_libc(text)) : NULL;
}

static int check_signals(void) {
  PyGILState_STATE lock = PyGILState_Ensure();
  int status = PyErr_CheckSignals();
  PyGILState_Release(lock);
  return status;
}

static int seed_from_python(int64_t* seed) {
  PyGILState_STATE lock = PyGILState_Ensure();
  PyObject* drawn = PyObject_CallNoArgs(draw_seed);
  if (drawn) *seed = PyLong_AsLongLong(drawn);
  Py_XDECREF(drawn);
  PyGILState_Release(lock);
  return drawn ? 0 : -1;
}

static PyObject* use_seeds(PyObject* module, PyObject* function) {
  draw_seed = Py_NewRef(function);
  trd_draw_seed = seed_from_python;
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"open_program", open_program, METH_VARARGS},
    {"call", call, METH_VARARGS},
    {"snapshot", snapshot, METH_VARARGS},
    {"use_openmp", use_openmp, METH_VARARGS},
    {"use_huge_pages", use_huge_pages, METH_VARARGS},
    {"features", features, METH_NOARGS},
    {"has_libc", has_libc, METH_O},
    {"use_seeds", use_seeds, METH_O},
    {NULL},
};

PyMODINIT_FUNC PyInit_native(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};
  static PyType_Slot slots[] = {{Py_tp_dealloc, free_block}, {Py_bf_getbuffer, lend_block}, {0}};
  static PyType_Spec spec = {"torch_relax_div.runtime.native.Block", sizeof(block), 0,
                             Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  PyObject* module = (block_type = PyType_FromSpec(&spec)) ? PyModule_Create(&definition) : NULL;
  trd_check_signals = check_signals;
  pthread_atfork(NULL, NULL, forget_openmp);
  if (module && (PyModule_AddStringConstant(module, "ARCHITECTURE", trd_architecture) ||
                 PyModule_AddIntConstant(module, "LAUNCH", (intptr_t)trd_launch) ||
                 PyModule_AddIntConstant(module, "HINT", (intptr_t)trd_hint))) {
    Py_CLEAR(module);
  }
  return module;
}
