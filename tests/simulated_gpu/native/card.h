// What the stub libraries share. The driver holds the state, and the others link to it.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The driver API and the runtime API give these errors the same numbers.
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INSUFFICIENT_DRIVER = 35,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

#define TRY(call)                \
    do {                         \
        int error = (call);      \
        if (error) return error; \
    } while (0)

// Read from the file `card`, which `SimulatedGpu.set` writes.
typedef struct {
    int count, major, minor, cuda, init_error, exclusive;
    size_t bytes;
    char driver[32], name[96];
} Card;
extern Card card;

typedef struct Stream Stream;

int simulated_visible_cards(void);
int simulated_allocate(void **address, size_t size, int on_device);
int simulated_on_device(const void *address, size_t size);

int cuInit(unsigned flags);
int cuCtxSetCurrent(void *context);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuGetErrorString(int error, const char **text);
int cuMemFree_v2(void *address);
int cuMemGetInfo_v2(size_t *available, size_t *total);
int cuStreamCreate(Stream **stream, unsigned flags);
int cuStreamSynchronize(Stream *stream);
