/* Two pretend GPUs, preloaded in place of CUDA's runtime, driver and cuBLAS.
 *
 * Memory is the host's and kernels do nothing, so values are meaningless. All of torch is real: its
 * lazy initialisation, caching allocators, history, statistics, graphs and autograd threads.
 * CUDA_VISIBLE_DEVICES takes indices. Waiting for the device spoils a capture, as it does on CUDA.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, PAGE = 2 << 20 };
static const size_t TOTAL = 4ul << 30, CONTEXT = 300ul << 20;

/* For tests to read and set, through ctypes. */
int pretend_synchronisations, pretend_contexts[DEVICES], pretend_streams_busy;

static __thread int current;
static _Atomic size_t used[DEVICES], handles = 0x1000;
static _Atomic(cudaStream_t) captured;
static _Atomic int capture_spoilt;

/* The card behind an index of this process, or -1. */
static int card(int index) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
  for (; index && visible; --index) visible = (visible = strchr(visible, ',')) ? visible + 1 : 0;
  return visible && *visible && atoi(visible) < DEVICES ? atoi(visible) : -1;
}

static int visible_count(void) { return card(0) < 0 ? 0 : card(1) < 0 ? 1 : 2; }

static int unless_capturing(void) {
  if (!captured) return 0;
  capture_spoilt = 1;
  return cudaErrorStreamCaptureUnsupported;
}

/* Each of these is declared by CUDA's header with its own arguments, which are ignored. */
#define RETURNS(name, status)           \
  int stub_##name(void) __asm__(#name); \
  int stub_##name(void) { return status; }
#define SUCCEEDS(name) RETURNS(name, 0)
#define GIVES(name, type, value)             \
  int stub_##name(type* out) __asm__(#name); \
  int stub_##name(type* out) { return *out = (value), 0; }
#define SYNCHRONISES(name) RETURNS(name, (++pretend_synchronisations, unless_capturing()))

GIVES(cudaGetDeviceCount, int, visible_count())
GIVES(cudaDeviceCanAccessPeer, int, 0)
GIVES(nvmlDeviceGetCount_v2, int, DEVICES)
GIVES(cudaGetDevice, int, current)
GIVES(cudaDriverGetVersion, int, CUDART_VERSION)
GIVES(cudaDeviceGetAttribute, int, 1024)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
GIVES(cudaStreamCreateWithPriority, size_t, handles += 16)
GIVES(cudaEventCreateWithFlags, size_t, handles += 16)
GIVES(cublasCreate_v2, size_t, handles += 16)
GIVES(cuCtxGetCurrent, size_t, 1)
SYNCHRONISES(cudaDeviceSynchronize)
SYNCHRONISES(cudaStreamSynchronize)
SYNCHRONISES(cudaEventSynchronize)
RETURNS(cudaEventQuery, pretend_streams_busy ? cudaErrorNotReady : 0)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaMemcpyPeerAsync)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count) { return *count = 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *active = pretend_contexts[device], 0;
}

cudaError_t cudaSetDevice(int device) { return pretend_contexts[current = device] = 1, 0; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){.name = "pretend",
                                        .totalGlobalMem = TOTAL,
                                        .major = 9,
                                        .multiProcessorCount = 4,
                                        .warpSize = 32,
                                        .maxThreadsPerBlock = 1024,
                                        .maxThreadsPerMultiProcessor = 2048,
                                        .sharedMemPerBlock = 48 << 10,
                                        .maxThreadsDim = {1024, 1024, 64},
                                        .maxGridSize = {INT32_MAX, 65535, 65535}};
  memset(&properties->uuid, 0xa0 + card(device), sizeof properties->uuid);
  return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, 0;
}

/* Graphs. One stream is captured at a time, and a replay does nothing. */
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return captured = stream, capture_spoilt = 0, 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  captured = 0;
  *graph = (cudaGraph_t)(handles += 16);
  return capture_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  return *status = stream && stream == captured, 0;
}

#define CAPTURE_INFO(name)                                                          \
  int stub_##name(cudaStream_t, int*, unsigned long long*, size_t*) __asm__(#name); \
  int stub_##name(cudaStream_t stream, int* status, unsigned long long* id, size_t* graph) { \
    if (id) *id = (size_t)captured;                                                 \
    if (graph) *graph = (size_t)captured;                                           \
    return *status = stream && stream == captured, 0;                               \
  }
CAPTURE_INFO(cudaStreamGetCaptureInfo)
CAPTURE_INFO(cudaStreamGetCaptureInfo_v2)

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return *count = 1, 0;
}
GIVES(cudaGraphInstantiateWithFlags, size_t, handles += 16)
SUCCEEDS(cudaGraphLaunch)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return 0;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  pretend_contexts[current] = 1;
  return *free = TOTAL - CONTEXT - used[current], *total = TOTAL, 0;
}

static int take(size_t size) {
  pretend_contexts[current] = 1;
  if (size > TOTAL - CONTEXT - used[current]) return cudaErrorMemoryAllocation;
  return used[current] += size, 0;
}

static char* addresses(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = mmap(0, size + 2 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start + PAGE - (size_t)start % PAGE + PAGE;
}

cudaError_t cudaMalloc(void** data, size_t size) {
  if (take(size)) return cudaErrorMemoryAllocation;
  size_t* start = *data = addresses(size);
  return start[-1] = size, start[-2] = current, 0;
}

cudaError_t cudaFree(void* data) {
  if (data) used[((size_t*)data)[-2]] -= ((size_t*)data)[-1];
  return 0;
}

/* Pinned memory. */
static struct {
  char* start;
  size_t size;
} pinned[4096];
static _Atomic int pinned_count;

cudaError_t cudaHostAlloc(void** data, size_t size, unsigned flags) {
  int slot = pinned_count++ % 4096;
  pinned[slot].start = *data = addresses(size);
  pinned[slot].size = size;
  memset(*data, 0, size); /* it is resident from the start */
  return 0;
}

static int pinned_slot(const char* data) {
  for (int slot = 0; slot < 4096; ++slot)
    if (data >= pinned[slot].start && data < pinned[slot].start + pinned[slot].size) return slot;
  return -1;
}

cudaError_t cudaFreeHost(void* data) {
  int slot = pinned_slot(data);
  if (slot < 0) return cudaErrorInvalidValue;
  munmap(data, pinned[slot].size);
  return pinned[slot].size = 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* data) {
  attributes->type = pinned_slot(data) < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeHost;
  return 0;
}

/* Expandable segments. A handle is its size. */
int cuMemAddressReserve(void** data, size_t size) { return *data = addresses(size), 0; }
int cuMemCreate(size_t* handle, size_t size) { return take(*handle = size); }
int cuMemRelease(size_t handle) { return used[current] -= handle, 0; }
GIVES(cuDeviceGetAttribute, int, 0)

static int succeed(void) { return 0; }

int find(const char*, void**, unsigned, unsigned long long,
         int*) __asm__("cudaGetDriverEntryPointByVersion");
int find(const char* name, void** function, unsigned version, unsigned long long flags,
         int* found) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)succeed;
  return *found = 0;
}

/* The cudaMallocAsync backend. */
SUCCEEDS(cudaDeviceGetDefaultMemPool)
SUCCEEDS(cudaMemPoolSetAttribute)
cudaError_t cudaMallocAsync(void** data, size_t size, cudaStream_t _) {
  return cudaMalloc(data, size);
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t _) { return cudaFree(data); }
