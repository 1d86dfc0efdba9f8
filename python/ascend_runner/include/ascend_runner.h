/* What a kernel sees of ascend-runner. `ar.include_dir()` is this file's folder.
 *
 * Every entry point returns 0 if it went well. Anything else fails the run. */
#ifndef ASCEND_RUNNER_H
#define ASCEND_RUNNER_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
#define AR_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define AR_EXPORT __attribute__((visibility("default")))
#endif

/* ---- Tiled kernels, on the CPU and the simulator ---- */

/* Called once for each block, in any order and perhaps at the same time.
 *
 * `args` holds the inputs that are present, the outputs, the workspaces, then the tiling data if
 * there is any. What is empty is null. With a tiling key, `name` is `<entry>_<key>`. */
#define AR_TILED_KERNEL(name) \
    AR_EXPORT int32_t name(void *const *args, uint32_t block_idx, uint32_t block_dim)

/* ---- AI CPU kernels ---- */

/* Called once. `param` is an `ar_head`, or an `ar_descriptor` with `form="descriptor"`. */
#define AR_AICPU_KERNEL(name) AR_EXPORT uint32_t name(void *param)

#define AR_MAX_RANK 8
/* Follows the last axis of a shape that has fewer than eight. */
#define AR_END_OF_SHAPE INT64_MIN

enum ar_dtype {
    AR_FLOAT32 = 0, AR_FLOAT16 = 1, AR_INT8 = 2, AR_INT32 = 3, AR_UINT8 = 4, AR_INT16 = 6,
    AR_UINT16 = 7, AR_UINT32 = 8, AR_INT64 = 9, AR_UINT64 = 10, AR_FLOAT64 = 11, AR_BOOL = 12,
    AR_BFLOAT16 = 27
};

enum ar_record_type {
    AR_SHAPE_KIND = 0,     /* int32_t: 1 known, 3 bounded, 4 unbounded */
    AR_INPUT_SHAPES = 1,   /* an ar_shape for each */
    AR_OUTPUT_SHAPES = 2,  /* likewise; bounded ones start at their bounds */
    AR_UPDATE_ADDRESS = 3, /* int32_t */
    AR_OP_NAME = 4,        /* text, with no final zero */
    AR_SESSION = 5,        /* ar_session */
    AR_BITMAP = 6,         /* uint64_t: bit 0 says that the shapes are known */
    AR_TOPIC = 7,          /* int32_t */
    AR_ASYNC_WAIT = 8
};

#pragma pack(push, 1)

/* The addresses of the inputs and outputs follow it, and then the private data. */
typedef struct {
    uint32_t length; /* of all three */
    uint32_t address_count;
    uint32_t ext_info_length;
    uint64_t ext_info;
} ar_head;

typedef struct {
    uint32_t framework;
    uint32_t operation;
    uint64_t session_id;
    uint64_t step_address;
    uint64_t kernel_id;
    uint64_t private_length;
    uint64_t private_offset; /* within the workspace */
    uint64_t unused[4];
    uint64_t workspace;
    uint64_t addresses;
    uint64_t ext_info_length;
    uint64_t ext_info;
} ar_descriptor;

/* Ext-info is a run of these, each followed by its payload. */
typedef struct {
    int32_t type;
    uint32_t length;
} ar_record;

typedef struct {
    int32_t dtype;
    int64_t dims[AR_MAX_RANK];
} ar_shape;

typedef struct {
    uint64_t session_id;
    uint64_t kernel_id;
    uint8_t flag;
} ar_session;

/* What each output slot of an unbounded kernel points to. Both sizes count bytes. */
typedef struct {
    uint64_t shape;
    uint64_t shape_size;
    uint64_t data;
    uint64_t data_size;
} ar_summary;

#pragma pack(pop)

/* Either form of the arguments, so that one body can serve both. */
typedef struct {
    const char *addresses;
    char *ext_info;
    size_t ext_info_length;
    const void *private_data; /* it may be unaligned, so read it with memcpy */
    size_t private_length;
} ar_call;

static inline ar_call ar_from_head(void *param) {
    const ar_head *head = (const ar_head *)param;
    size_t front = sizeof *head + 8 * (size_t)head->address_count;
    ar_call call = {(const char *)(head + 1), (char *)(uintptr_t)head->ext_info,
                    head->ext_info_length, (const char *)param + front, head->length - front};
    return call;
}

static inline ar_call ar_from_descriptor(void *param) {
    const ar_descriptor *d = (const ar_descriptor *)param;
    ar_call call = {(const char *)(uintptr_t)d->addresses, (char *)(uintptr_t)d->ext_info,
                    d->ext_info_length, (const char *)(uintptr_t)d->workspace + d->private_offset,
                    d->private_length};
    return call;
}

/* Inputs come first, then outputs. An empty tensor is null. */
static inline void *ar_address(ar_call call, size_t slot) {
    uint64_t address;
    memcpy(&address, call.addresses + 8 * slot, sizeof address);
    return (void *)(uintptr_t)address;
}

/* A record's payload and its length, or null if there is no such record. */
static inline void *ar_find_record(ar_call call, int32_t type, size_t *length) {
    size_t at = 0;
    while (call.ext_info_length - at >= sizeof(ar_record)) {
        const ar_record *record = (const ar_record *)(call.ext_info + at);
        at += sizeof *record;
        if (record->length > call.ext_info_length - at) break;
        if (record->type == type) {
            *length = record->length;
            return call.ext_info + at;
        }
        at += record->length;
    }
    return NULL;
}

/* `type` is AR_INPUT_SHAPES or AR_OUTPUT_SHAPES. Null if there are not that many. */
static inline ar_shape *ar_shape_of(ar_call call, int32_t type, size_t index) {
    size_t length = 0;
    ar_shape *shapes = (ar_shape *)ar_find_record(call, type, &length);
    return index < length / sizeof *shapes ? shapes + index : NULL;
}

static inline size_t ar_rank(const ar_shape *shape) {
    size_t rank = 0;
    while (rank < AR_MAX_RANK && shape->dims[rank] != AR_END_OF_SHAPE) rank++;
    return rank;
}

static inline int64_t ar_elements(const ar_shape *shape) {
    int64_t count = 1;
    for (size_t axis = 0; axis < ar_rank(shape); axis++) count *= shape->dims[axis];
    return count;
}

/* Allocates an unbounded output and fills its summary. Null means that memory has run out.
 * Once the kernel has returned 0, the runner copies the result and frees it. */
static inline void *ar_allocate_result(ar_summary *summary, const int64_t *dims, size_t rank,
                                       size_t element_size) {
    size_t size = element_size;
    for (size_t axis = 0; axis < rank; axis++)
        if (dims[axis] < 0 || __builtin_mul_overflow(size, (size_t)dims[axis], &size)) return NULL;
    void *shape = malloc(8 * rank + 1), *data = malloc(size ? size : 1);
    if (!shape || !data) {
        free(shape);
        free(data);
        return NULL;
    }
    if (rank) memcpy(shape, dims, 8 * rank);
    ar_summary filled = {(uintptr_t)shape, 8 * rank, (uintptr_t)data, size};
    *summary = filled;
    return data;
}

/* The copy task. It is part of the kernel's library so that it frees with the same allocator.
 * Its four arrays are release flags, sizes, sources and targets; its private data is their length. */
AR_EXPORT __attribute__((weak)) uint32_t ar_copy_results(void *param) {
    ar_call call = ar_from_head(param);
    const uint64_t *release = (const uint64_t *)ar_address(call, 0);
    const uint64_t *size = (const uint64_t *)ar_address(call, 1);
    const uint64_t *source = (const uint64_t *)ar_address(call, 2);
    const uint64_t *target = (const uint64_t *)ar_address(call, 3);
    uint64_t count;
    memcpy(&count, call.private_data, sizeof count);
    for (uint64_t i = 0; i < count; i++) {
        if (size[i]) memcpy((void *)(uintptr_t)target[i], (void *)(uintptr_t)source[i], size[i]);
        if (release[i]) free((void *)(uintptr_t)source[i]);
    }
    return 0;
}

#endif
