// libcuda. Device memory is host memory, but misuse of contexts, addresses and stream capture fails as on a card.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include "card.h"

Card card;

__attribute__((constructor)) static void read_card(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/card", getenv("SIMULATED_GPU"));
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%d %d.%d %d %d %d %zu %31s %95[^\n]", &card.count, &card.major, &card.minor, &card.cuda,
                        &card.init_error, &card.exclusive, &card.bytes, card.driver, card.name) != 9)
        abort();
    fclose(file);
}

// Devices and contexts

// What a process holds, for tests that look for leaks. `simulated_allocations` only ever grows.
int simulated_retains, simulated_streams, simulated_blocks, simulated_allocations;

static int initialized;
static __thread void *current_context;

static int in_context(void) { return !initialized ? NOT_INITIALIZED : current_context ? SUCCESS : INVALID_CONTEXT; }

// CUDA reads CUDA_VISIBLE_DEVICES up to the first entry that names no card.
int simulated_visible_cards(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return card.count;
    int visible = 0, index, length;
    while (sscanf(list, "%d%n", &index, &length) == 1 && index >= 0 && index < card.count) {
        visible++;
        list += length + (list[length] == ',');
    }
    return visible;
}

int cuInit(unsigned flags) {
    TRY(card.init_error);
    initialized = simulated_visible_cards() > 0;
    return initialized ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = card.cuda;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = simulated_visible_cards();
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int index) {
    int count;
    TRY(cuDeviceGetCount(&count));
    *device = index;
    return index < count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int size, int device) {
    memset(name, '?', size);  // What follows the terminator is undefined.
    snprintf(name, size, "%s", card.name);
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, ANY_LIMIT = 1024 };
    *value = attribute == CAPABILITY_MAJOR ? card.major : attribute == CAPABILITY_MINOR ? card.minor : ANY_LIMIT;
    return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *total, int device) {
    *total = card.bytes;
    return SUCCESS;
}

// In exclusive-process mode, the first process with a context keeps the card until it ends. A refusal is logged.
int simulated_hold_card(void) {
    static int is_held;
    if (is_held || !card.exclusive) return SUCCESS;
    char path[4096];
    snprintf(path, sizeof path, "%s/card", getenv("SIMULATED_GPU"));
    int file = open(path, O_RDONLY | O_CLOEXEC);
    is_held = !flock(file, LOCK_EX | LOCK_NB);
    if (is_held) return SUCCESS;
    close(file);
    snprintf(path, sizeof path, "%s/error.log", getenv("SIMULATED_GPU"));
    FILE *log = fopen(path, "a");
    fputs("{\"message\": \"a second process asked for an exclusive card\"}\n", log);
    fclose(log);
    return DEVICE_UNAVAILABLE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    TRY(simulated_hold_card());
    *context = &card;
    simulated_retains++;
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

int cuCtxSetCurrent(void *context) {
    if (context) TRY(simulated_hold_card());
    current_context = context;
    return SUCCESS;
}

int cuCtxGetCurrent(void **context) {
    *context = current_context;
    return SUCCESS;
}

enum { MOST_PUSHED = 16 };
static __thread void *pushed[MOST_PUSHED];
static __thread int pushes;

int cuCtxPushCurrent_v2(void *context) {
    if (pushes == MOST_PUSHED) return INVALID_CONTEXT;
    pushed[pushes++] = current_context;
    return cuCtxSetCurrent(context);
}

int cuCtxPopCurrent_v2(void **context) {
    if (context) *context = current_context;
    return pushes ? cuCtxSetCurrent(pushed[--pushes]) : INVALID_CONTEXT;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    simulated_retains--;
    return SUCCESS;
}

int cuTensorMapEncodeTiled(void) { return SUCCESS; }

int cuGetErrorString(int error, const char **text) {
    *text = error == OUT_OF_MEMORY ? "out of memory" : "simulated CUDA error";
    return SUCCESS;
}

int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }

// cuda-bindings looks up every other function here, by its name without a version.
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *not_found) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char versioned[256];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(library, versioned) ?: dlsym(library, name);
    if (not_found) *not_found = !*function;
    return SUCCESS;
}

// Streams and graphs. Work is done as it is enqueued, unless its stream is being captured.

enum { STREAM_TAG = 0x5eed, LAST_DEFAULT_STREAM = 2, MOST_CAPTURED = 16 };
typedef void (*Work)(void);

typedef struct {
    int length;
    Work work[MOST_CAPTURED];
} Graph;

struct Stream {
    int tag;
};

static struct {
    Stream *stream;
    Graph graph;
    int invalidated;
} capture;

static int is_captured(Stream *stream) { return capture.stream && stream == capture.stream; }

static int invalidate_capture(void) {
    capture.invalidated = 1;
    return CAPTURE_UNSUPPORTED;
}

int simulated_check_stream(Stream *stream) {
    TRY(in_context());
    return (uintptr_t)stream <= LAST_DEFAULT_STREAM || stream->tag == STREAM_TAG ? SUCCESS : INVALID_HANDLE;
}

int simulated_enqueue(Stream *stream, Work work, int capturable) {
    TRY(simulated_check_stream(stream));
    if (!is_captured(stream))
        work();
    else if (capturable && capture.graph.length < MOST_CAPTURED)
        capture.graph.work[capture.graph.length++] = work;
    else
        return invalidate_capture();
    return SUCCESS;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    TRY(in_context());
    *stream = malloc(sizeof(Stream));
    (*stream)->tag = STREAM_TAG;
    simulated_streams++;
    return SUCCESS;
}

int cuStreamDestroy_v2(Stream *stream) {
    stream->tag = 0;
    simulated_streams--;
    return SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    return is_captured(stream) ? invalidate_capture() : simulated_check_stream(stream);
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    TRY(simulated_check_stream(stream));
    if (capture.stream || (uintptr_t)stream <= LAST_DEFAULT_STREAM) return CAPTURE_UNSUPPORTED;
    memset(&capture, 0, sizeof capture);
    capture.stream = stream;
    return SUCCESS;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    if (!is_captured(stream)) return INVALID_VALUE;
    capture.stream = NULL;
    if (capture.invalidated) return CAPTURE_INVALIDATED;
    *graph = malloc(sizeof(Graph));
    **graph = capture.graph;
    return SUCCESS;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) {
    *executable = graph;
    return graph ? SUCCESS : INVALID_VALUE;
}

int cuGraphLaunch(Graph *graph, Stream *stream) {
    for (int index = 0; index < graph->length; index++) TRY(simulated_enqueue(stream, graph->work[index], 1));
    return SUCCESS;
}

int cuGraphDestroy(Graph *graph) { return SUCCESS; }
int cuGraphExecDestroy(Graph *executable) { return SUCCESS; }

// Events. The card's clock, in milliseconds, moves only when simulated work says how long it took.

double simulated_clock;
double simulated_waited;  // The latest event that the host has waited for.
int simulated_events_recorded;

int cuEventCreate(double **event, unsigned flags) {
    TRY(in_context());
    *event = malloc(sizeof(double));
    **event = -1;
    return SUCCESS;
}

int cuEventRecord(double *event, Stream *stream) {
    TRY(simulated_check_stream(stream));
    *event = simulated_clock;
    simulated_events_recorded = 1;
    return SUCCESS;
}

int cuEventSynchronize(double *event) {
    if (*event > simulated_waited) simulated_waited = *event;
    return in_context();
}

int cuEventElapsedTime(float *milliseconds, double *start, double *end) {
    *milliseconds = *end - *start;
    return *start < 0 || *end < 0 ? INVALID_HANDLE : SUCCESS;
}

int cuEventDestroy_v2(double *event) {
    free(event);
    return SUCCESS;
}

// Memory. Each process has a whole card to itself.

enum { ALIGNMENT = 256 };
static const double MILLISECONDS_PER_COPY = 0.25;

typedef struct Block {
    char *start;
    size_t size;
    int on_device;
    struct Block *next;
} Block;

static Block *blocks;
static size_t bytes_in_use;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

int simulated_allocate(void **address, size_t size, int on_device) {
    TRY(in_context());
    if (capture.stream) return invalidate_capture();
    if (!size) return INVALID_VALUE;
    if ((on_device && bytes_in_use + size > card.bytes) || posix_memalign(address, ALIGNMENT, size))
        return OUT_OF_MEMORY;
    Block *block = malloc(sizeof(Block));
    pthread_mutex_lock(&blocks_lock);
    *block = (Block){memset(*address, 0, size), size, on_device, blocks};
    blocks = block;
    simulated_blocks++;
    simulated_allocations++;
    if (on_device) bytes_in_use += size;
    pthread_mutex_unlock(&blocks_lock);
    return SUCCESS;
}

int cuMemFree_v2(void *address) {
    pthread_mutex_lock(&blocks_lock);
    Block **link = &blocks;
    while (*link && (*link)->start != address) link = &(*link)->next;
    Block *block = *link;
    if (block) *link = block->next, simulated_blocks--;
    if (block && block->on_device) bytes_in_use -= block->size;
    pthread_mutex_unlock(&blocks_lock);
    if (!block) return address ? INVALID_VALUE : SUCCESS;
    free(address);
    free(block);
    return SUCCESS;
}

// Whether the whole range lies in one allocation on the device.
int simulated_on_device(const void *address, size_t size) {
    const char *start = address;
    int found = 0;
    pthread_mutex_lock(&blocks_lock);
    for (Block *block = blocks; block; block = block->next)
        found |= block->on_device && block->start <= start && start + size <= block->start + block->size;
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

int cuMemAlloc_v2(void **address, size_t size) { return simulated_allocate(address, size, 1); }
int cuMemAllocHost_v2(void **address, size_t size) { return simulated_allocate(address, size, 0); }
int cuMemFreeHost(void *address) { return cuMemFree_v2(address); }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = card.bytes - bytes_in_use;
    *total = card.bytes;
    return in_context();
}

static int copy(void *to, int to_device, const void *from, int from_device, size_t size, Stream *stream) {
    TRY(simulated_check_stream(stream));
    if (simulated_on_device(to, size) != to_device || simulated_on_device(from, size) != from_device)
        return INVALID_VALUE;
    memmove(to, from, size);
    simulated_clock += MILLISECONDS_PER_COPY;
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Stream *on) { return copy(to, 1, from, 0, size, on); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Stream *on) { return copy(to, 0, from, 1, size, on); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, Stream *on) { return copy(to, 1, from, 1, size, on); }
