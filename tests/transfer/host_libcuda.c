// A libcuda over host memory. NVIDIA's headers check its signatures, and it checks our arguments.
#include <cudaTypedefs.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define REQUIRE_CURRENT(condition) \
    REQUIRE(depth == 1 && mode == CU_STREAM_CAPTURE_MODE_RELAXED && (condition))
#define CONTEXT ((CUcontext)0x100000001)
#define STREAM ((CUstream)0x200000002)
#define OWN_EVENT ((CUevent)0x300000003)
#define ENGINE_EVENT ((CUevent)0x400000004)

__thread int depth;
__thread CUstreamCaptureMode mode;
size_t pinned_bytes, unpins, waits;

int is_restored(void) { return depth == 0 && mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

static CUresult init(unsigned flags) { REQUIRE(!flags); return 0; }
static CUresult get(CUdevice *device, int index) { REQUIRE(index == 3); *device = 7; return 0; }
static CUresult retain(CUcontext *c, CUdevice d) { REQUIRE(d == 7); *c = CONTEXT; return 0; }
static CUresult push(CUcontext c) { REQUIRE(c == CONTEXT); depth++; return 0; }
static CUresult pop(CUcontext *c) { *c = CONTEXT; depth--; return 0; }
static CUresult exchange(CUstreamCaptureMode *other) {
    CUstreamCaptureMode old = mode;
    mode = *other, *other = old;
    return 0;
}
static CUresult stream(CUstream *s, unsigned flags) {
    REQUIRE_CURRENT(flags == CU_STREAM_NON_BLOCKING);
    *s = STREAM;
    return 0;
}
static CUresult event(CUevent *e, unsigned flags) {
    REQUIRE_CURRENT(flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    *e = OWN_EVENT;
    return 0;
}
static CUresult record(CUevent e, CUstream s) {
    REQUIRE_CURRENT(e == OWN_EVENT && s == STREAM);
    return 0;
}
static CUresult synchronize(CUevent e) { REQUIRE_CURRENT(e == OWN_EVENT); return 0; }
static CUresult follow(CUstream s, CUevent e, unsigned flags) {
    REQUIRE_CURRENT(s == STREAM && e == ENGINE_EVENT && !flags);
    waits++;
    return 0;
}
static CUresult pin(void *address, size_t size, unsigned flags) {
    REQUIRE_CURRENT(flags == CU_MEMHOSTREGISTER_PORTABLE && !((char *)address)[size - 1]);
    pinned_bytes += size;
    return 0;
}
static CUresult unpin(void *address) {
    REQUIRE_CURRENT(!*(char *)address);
    unpins++;
    return 0;
}
static CUresult batch(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes, size_t count,
                      CUmemcpyAttributes *attributes, size_t *firsts, size_t sets, size_t *failed,
                      CUstream s) {
    CUmemcpyAttributes expected = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    REQUIRE_CURRENT(s == STREAM && count && sets == 1 && firsts[0] == 0);
    REQUIRE(!memcmp(attributes, &expected, sizeof expected));
    *failed = SIZE_MAX;
    while (count--) memcpy((void *)targets[count], (void *)sources[count], sizes[count]);
    return 0;
}

CUresult cuGetProcAddress_v2(const char *symbol, void **found, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    REQUIRE(version == 12080 && flags == CU_GET_PROC_ADDRESS_DEFAULT);
#define OFFER(name, since, function) \
    if (!strcmp(symbol, #name)) *found = (PFN_##name##_v##since){function}
    OFFER(cuInit, 2000, init);
    OFFER(cuDeviceGet, 2000, get);
    OFFER(cuDevicePrimaryCtxRetain, 7000, retain);
    OFFER(cuCtxPushCurrent, 4000, push);
    OFFER(cuCtxPopCurrent, 4000, pop);
    OFFER(cuThreadExchangeStreamCaptureMode, 10010, exchange);
    OFFER(cuStreamCreate, 2000, stream);
    OFFER(cuEventCreate, 2000, event);
    OFFER(cuEventRecord, 2000, record);
    OFFER(cuEventSynchronize, 2000, synchronize);
    OFFER(cuStreamWaitEvent, 3020, follow);
    OFFER(cuMemHostRegister, 6050, pin);
    OFFER(cuMemHostUnregister, 4000, unpin);
    OFFER(cuMemcpyBatchAsync, 12080, batch);
    return 0;
}
