// libcudart 12 or 13, on top of the driver. `stubs.py` adds an empty function for all else, kernel launches included.
#include <driver_types.h>

#include "card.h"

enum { VERSION = 1000 * CUDA_MAJOR };

static __thread int last_error;

// The runtime API initialises the driver and makes a context on first use.
static int start(void) {
    if (card.cuda < VERSION) return INSUFFICIENT_DRIVER;
    TRY(cuInit(0));
    return cuCtxSetCurrent(&card);
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

const char *cudaGetErrorString(int error) {
    const char *text;
    cuGetErrorString(error, &text);
    return text;
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Devices

int cudaDriverGetVersion(int *version) {
    *version = card.cuda;
    return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

int cudaGetDeviceCount(int *count) {
    *count = start() ? 0 : simulated_visible_cards();
    return start();
}

int cudaGetDevice(int *device) {
    *device = 0;
    return start();
}

int cudaSetDevice(int device) { return start() ?: device < simulated_visible_cards() ? SUCCESS : INVALID_DEVICE; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { return cuDeviceGetAttribute(value, attribute, 0); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = card.major,
        .minor = card.minor,
        .totalGlobalMem = card.bytes,
        .multiProcessorCount = 64,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
        .sharedMemPerBlock = 48 * 1024,
        .sharedMemPerBlockOptin = 64 * 1024,
    };
    strcpy(properties->name, card.name);
    return start();
}

// CUDA 12's name for it.
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

// Memory

static int allocate(void **address, size_t size, int on_device) {
    *address = NULL;
    int error = start() ?: size ? simulated_allocate(address, size, on_device) : SUCCESS;
    if (error) last_error = error;
    return error;
}

int cudaMalloc(void **address, size_t size) { return allocate(address, size, 1); }
int cudaMallocHost(void **address, size_t size) { return allocate(address, size, 0); }
int cudaHostAlloc(void **address, size_t size, unsigned flags) { return allocate(address, size, 0); }
int cudaFree(void *address) { return cuMemFree_v2(address); }
int cudaFreeHost(void *address) { return cuMemFree_v2(address); }
int cudaMemGetInfo(size_t *available, size_t *total) { return start() ?: cuMemGetInfo_v2(available, total); }

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    int both = kind == cudaMemcpyDeviceToDevice;
    if (size && (both || kind == cudaMemcpyHostToDevice) && !simulated_on_device(to, size)) return INVALID_VALUE;
    if (size && (both || kind == cudaMemcpyDeviceToHost) && !simulated_on_device(from, size)) return INVALID_VALUE;
    memmove(to, from, size);
    return SUCCESS;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, Stream *stream) {
    return cudaMemcpy(to, from, size, kind);
}

// Streams and events

int cudaStreamCreate(Stream **stream) { return start() ?: cuStreamCreate(stream, 0); }
int cudaStreamCreateWithFlags(Stream **stream, unsigned flags) { return cudaStreamCreate(stream); }
int cudaStreamSynchronize(Stream *stream) { return start() ?: cuStreamSynchronize(stream); }
int cudaStreamDestroy(Stream *stream) { return SUCCESS; }

int cudaStreamIsCapturing(Stream *stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return SUCCESS;
}

int cudaEventCreateWithFlags(void **event, unsigned flags) {
    *event = &card;
    return SUCCESS;
}

int cudaEventCreate(void **event) { return cudaEventCreateWithFlags(event, 0); }

// The CUDA provider divides by these answers, or follows them, before it launches a kernel.

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.ptxVersion = 80, .binaryVersion = 80, .maxThreadsPerBlock = 1024};
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads, size_t shared,
                                                           unsigned flags) {
    *count = 1;
    return SUCCESS;
}

void *__cudaRegisterFatBinary(void *binary) { return &card; }
