// A HIP runtime over host memory. AMD's headers check its signatures, and it checks our arguments.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
    if (device != 3 || mode != hipStreamCaptureModeRelaxed || !(condition)) \
        return last_error = hipErrorInvalidValue
#define STREAM ((hipStream_t)0x200000002)
#define OWN_EVENT ((hipEvent_t)0x300000003)
#define ENGINE_EVENT ((hipEvent_t)0x400000004)

__thread int device;
__thread hipStreamCaptureMode mode;
__thread hipError_t last_error;
_Atomic size_t pinned_bytes, unpins, waits;

int is_restored(void) { return !device && mode == hipStreamCaptureModeGlobal && !last_error; }

hipError_t hipGetLastError(void) { hipError_t error = last_error; last_error = 0; return error; }
hipError_t hipGetDevice(int *index) { *index = device; return 0; }
hipError_t hipSetDevice(int index) { device = index; return 0; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *other) {
    hipStreamCaptureMode old = mode;
    mode = *other, *other = old;
    return 0;
}
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    REQUIRE(flags == hipStreamNonBlocking);
    *stream = STREAM;
    return 0;
}
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    REQUIRE(flags == (hipEventBlockingSync | hipEventDisableTiming));
    *event = OWN_EVENT;
    return 0;
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    REQUIRE(event == OWN_EVENT && stream == STREAM);
    return 0;
}
hipError_t hipEventSynchronize(hipEvent_t event) { REQUIRE(event == OWN_EVENT); return 0; }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    REQUIRE(stream == STREAM && event == ENGINE_EVENT && !flags);
    waits++;
    return 0;
}
hipError_t hipHostRegister(void *address, size_t size, unsigned flags) {
    REQUIRE(flags == (hipHostRegisterPortable | hipHostRegisterMapped));
    pinned_bytes += size;
    return 0;
}
hipError_t hipHostGetDevicePointer(void **on_device, void *host, unsigned flags) {
    REQUIRE(!flags);
    *on_device = host;
    return 0;
}
hipError_t hipHostUnregister(void *address) {
    REQUIRE((*(volatile char *)address, 1));  // Still mapped.
    unpins++;
    return 0;
}
hipError_t hipMalloc(void **address, size_t size) { REQUIRE(*address = malloc(size)); return 0; }
hipError_t hipHostMalloc(void **address, size_t size, unsigned flags) {
    REQUIRE(flags == (hipHostMallocPortable | hipHostMallocMapped));
    *address = memset(aligned_alloc(4096, size), 0xAB, size);
    return 0;
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t target, const void *source, size_t size,
                              hipStream_t stream) {
    REQUIRE(stream == STREAM);
    memcpy(target, source, size);
    return 0;
}
