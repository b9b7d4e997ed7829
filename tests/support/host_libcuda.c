// A libcuda over host memory. NVIDIA's headers check its signatures, and it checks our arguments.
#include <cudaTypedefs.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define REQUIRE_CURRENT(condition) \
    REQUIRE(depth > 0 && mode == CU_STREAM_CAPTURE_MODE_RELAXED && (condition))
#define CONTEXT ((CUcontext)0x100000001)
#define STREAM ((CUstream)0x200000002)
#define OWN_EVENT ((CUevent)0x300000003)
#define ENGINE_EVENT ((CUevent)0x400000004)

__thread int depth;
__thread CUstreamCaptureMode mode;
_Atomic size_t pinned_bytes, unpins, waits, batches, launches;
int has_batches = 1;
// Runs a kernel, given its module's number and its parameters. Without it, nothing is copied.
void (*run_kernel)(size_t module, void **parameters);

int is_restored(void) { return depth == 0 && mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult cuInit(unsigned flags) { REQUIRE(!flags); return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "refused"; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { REQUIRE(index == 3); *device = 7; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE(device == 7);
    *context = CONTEXT;
    return 0;
}
CUresult cuCtxPushCurrent(CUcontext context) { REQUIRE(context == CONTEXT); depth++; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = CONTEXT; depth--; return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
    CUstreamCaptureMode old = mode;
    mode = *other, *other = old;
    return 0;
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE_CURRENT(flags == CU_STREAM_NON_BLOCKING);
    *stream = STREAM;
    return 0;
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    REQUIRE_CURRENT(flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    *event = OWN_EVENT;
    return 0;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    REQUIRE_CURRENT(event == OWN_EVENT && stream == STREAM);
    return 0;
}
CUresult cuEventSynchronize(CUevent event) { REQUIRE_CURRENT(event == OWN_EVENT); return 0; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    REQUIRE_CURRENT(stream == STREAM && event == ENGINE_EVENT && !flags);
    waits++;
    return 0;
}
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    REQUIRE_CURRENT(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    pinned_bytes += size;
    return 0;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *device, void *host, unsigned flags) {
    REQUIRE_CURRENT(!flags);
    *device = (CUdeviceptr)host;
    return 0;
}
CUresult cuMemHostUnregister(void *address) {
    REQUIRE_CURRENT((*(volatile char *)address, 1));  // Still mapped.
    unpins++;
    return 0;
}
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    REQUIRE_CURRENT(*address = (CUdeviceptr)malloc(size));
    return 0;
}
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    REQUIRE_CURRENT(flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    *address = memset(aligned_alloc(4096, size), 0xAB, size);
    return 0;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    REQUIRE_CURRENT(stream == STREAM);
    memcpy((void *)target, source, size);
    return 0;
}

CUmemcpySrcAccessOrder last_source_order;
static CUresult batch(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes, size_t count,
                      CUmemcpyAttributes *attributes, size_t *firsts, size_t sets, size_t *failed,
                      CUstream stream) {
    CUmemcpyAttributes expected = {.srcAccessOrder = last_source_order = attributes->srcAccessOrder,
                                   .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
    REQUIRE_CURRENT(stream == STREAM && count && sets == 1 && firsts[0] == 0);
    REQUIRE(!memcmp(attributes, &expected, sizeof expected));
    *failed = SIZE_MAX;
    batches++;
    while (run_kernel && count--)
        memcpy((void *)targets[count], (void *)sources[count], sizes[count]);
    return 0;
}

// What Triton calls to load and launch a kernel.
CUresult cuCtxGetCurrent(CUcontext *context) { *context = depth ? CONTEXT : NULL; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 1024;
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    static size_t modules;
    REQUIRE_CURRENT(!memcmp(image, "\177ELF", 4));
    *module = (CUmodule)++modules;
    return 0;
}
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE_CURRENT(!strcmp(name, "copy_tiles"));
    *function = (CUfunction)module;
    return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    REQUIRE_CURRENT(config->hStream == STREAM && config->gridDimX == 12 && config->gridDimY == 1);
    launches++;
    if (run_kernel) run_kernel((size_t)function, parameters);
    return 0;
}

CUresult cuGetProcAddress(const char *symbol, void **found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *found = NULL;
#define OFFER(name) if (!strcmp(symbol, #name)) *found = name
    OFFER(cuGetProcAddress); OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGet);
    OFFER(cuDevicePrimaryCtxRetain); OFFER(cuCtxPushCurrent); OFFER(cuCtxPopCurrent);
    OFFER(cuThreadExchangeStreamCaptureMode); OFFER(cuStreamCreate); OFFER(cuStreamWaitEvent);
    OFFER(cuEventCreate); OFFER(cuEventRecord); OFFER(cuEventSynchronize); OFFER(cuMemAlloc);
    OFFER(cuMemHostRegister); OFFER(cuMemHostGetDevicePointer); OFFER(cuMemHostUnregister);
    OFFER(cuMemHostAlloc); OFFER(cuMemcpyHtoDAsync);
    if (has_batches && !strcmp(symbol, "cuMemcpyBatchAsync") && version == 12080)
        *found = (PFN_cuMemcpyBatchAsync_v12080){batch};
    if (status) *status = *found ? 0 : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}
