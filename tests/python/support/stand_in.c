// A stand-in for the CUDA runtime and driver. Its memory is the host's, and its kernels do not run.
// It logs what it is asked to do, and refuses what a GPU would.
// While it is observed, the host reads zeros in place of what no kernel has written.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <cuda.h>
#include <cuda_runtime_api.h>

static const int ARCHITECTURES[] = {90, 86}, PAGE = 4096;
static __thread int device;
static void* capturing;
static size_t streams = 0x1000;
size_t bytes_held;
void (*observer)(const char*);

#define LOG(...) do { char line[400]; snprintf(line, sizeof line, __VA_ARGS__); if (observer) observer(line); } while (0)

cudaError_t cudaGetDeviceCount(int* count) { return *count = 2, 0; }
cudaError_t cudaGetDevice(int* selected) { return *selected = device, 0; }
cudaError_t cudaSetDevice(int selected) { return device = selected, 0; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13000, 0; }
cudaError_t cudaMemGetInfo(size_t* spare, size_t* total) { return *spare = *total = 1ul << 36, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned* flags, int* active) { return *active = 1, 0; }
CUresult cuGetErrorName(CUresult error, const char** name) { return *name = "refused by the stand-in", 0; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int d) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in", .major = ARCHITECTURES[d] / 10, .minor = ARCHITECTURES[d] % 10,
      .totalGlobalMem = 1ul << 36, .warpSize = 32, .maxThreadsPerBlock = 1024,
      .multiProcessorCount = 80, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 49152,
      .maxGridSize = {0x7FFFFFFF, 65535, 65535}};
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int d) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: return *value = 1024, 0;
    case cudaDevAttrWarpSize: return *value = 32, 0;
    case cudaDevAttrComputeCapabilityMajor: return *value = ARCHITECTURES[d] / 10, 0;
    case cudaDevAttrComputeCapabilityMinor: return *value = ARCHITECTURES[d] % 10, 0;
    default: return *value = 49152, 0;
  }
}

cudaError_t cudaMalloc(void** block, size_t size) {
  if (size > 1ul << 36) return cudaErrorMemoryAllocation;
  char* start = mmap(0, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  bytes_held += *(size_t*)start = size;
  LOG("allocate device=%d size=%zu", device, size);
  return *block = start + PAGE, 0;
}

cudaError_t cudaFree(void* block) {
  if (!block) return 0;
  size_t* start = (size_t*)((char*)block - PAGE);
  bytes_held -= *start;
  return munmap(start, *start + PAGE);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToHost) return memcpy(to, from, size), 0;
  LOG("read stream=%zu", (size_t)stream);
  return observer ? memset(to, 0, size) : memcpy(to, from, size), 0;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return *stream = (void*)(streams += 0x100), 0;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LOG("synchronise stream=%zu device=%d", (size_t)stream, device);
  return capturing ? cudaErrorStreamCaptureUnsupported : 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) { return capturing = stream, 0; }
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) { return *graph = capturing, capturing = 0, 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  return *status = capturing && stream == capturing, 0;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges, size_t* count) {
  if (id) *id = 1;
  if (graph) *graph = capturing;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOG("record stream=%zu", (size_t)stream);
  return 0;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  int built = ((const unsigned char*)cubin)[49], own = ARCHITECTURES[device];  // In the ELF flags.
  LOG("load device=%d architecture=%d", device, built);
  *module = (CUmodule)1;
  return built / 10 == own / 10 && built <= own ? 0 : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return *function = (CUfunction)1, 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  size_t blocks = (size_t)c->gridDimX * c->gridDimY * c->gridDimZ, threads = c->blockDimX * c->blockDimY * c->blockDimZ;
  LOG("launch device=%d stream=%zu blocks=%zu threads=%zu", device, (size_t)c->hStream, blocks, threads);
  int fits = c->gridDimX <= 0x7FFFFFFF && c->gridDimY <= 65535 && c->gridDimZ <= 65535 &&
             threads <= 1024 && c->blockDimZ <= 64 && c->sharedMemBytes <= 49152;
  return fits && blocks && threads ? 0 : CUDA_ERROR_INVALID_VALUE;
}
