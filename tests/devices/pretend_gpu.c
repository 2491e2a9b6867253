/* Two pretend GPUs, preloaded in place of CUDA's runtime, driver and cuBLAS.
 *
 * Memory is the host's and kernels do nothing, so values are meaningless. All of torch is real: its
 * lazy initialisation, caching allocator, history, statistics and autograd threads.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, PAGE = 2 << 20 };
static const size_t TOTAL = 4ul << 30, CONTEXT = 300ul << 20;

/* For tests to read and set, through ctypes. */
int pretend_synchronisations, pretend_contexts[DEVICES], pretend_streams_busy;

static __thread int current;
static _Atomic size_t used[DEVICES], handles = 0x1000;

/* Each of these is declared by CUDA's header with its own arguments, which are ignored. */
#define RETURNS(name, status)           \
  int stub_##name(void) __asm__(#name); \
  int stub_##name(void) { return status; }
#define SUCCEEDS(name) RETURNS(name, 0)
#define GIVES(name, type, value)             \
  int stub_##name(type* out) __asm__(#name); \
  int stub_##name(type* out) { return *out = (value), 0; }
#define SYNCHRONISES(name) RETURNS(name, (++pretend_synchronisations, 0))

GIVES(cudaGetDeviceCount, int, DEVICES)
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
SUCCEEDS(cudaFreeHost)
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
  return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, 0;
}

#define NOT_CAPTURING(name)                                  \
  int stub_##name(void* stream, int* status) __asm__(#name); \
  int stub_##name(void* stream, int* status) { return *status = cudaStreamCaptureStatusNone; }
NOT_CAPTURING(cudaStreamIsCapturing)
NOT_CAPTURING(cudaStreamGetCaptureInfo)
NOT_CAPTURING(cudaStreamGetCaptureInfo_v2)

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

cudaError_t cudaHostAlloc(void** data, size_t size, unsigned flags) {
  return *data = addresses(size), 0;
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
