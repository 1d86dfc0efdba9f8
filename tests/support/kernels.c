/* Kernels for the tests of custom operators. */
#include <ascend_runner.h>

/* GE's sizes and offsets. */
_Static_assert(sizeof(ar_head) == 20 && offsetof(ar_head, ext_info_length) == 8 &&
                   offsetof(ar_head, ext_info) == 12, "head");
_Static_assert(sizeof(ar_descriptor) == 112 && offsetof(ar_descriptor, session_id) == 8 &&
                   offsetof(ar_descriptor, kernel_id) == 24 &&
                   offsetof(ar_descriptor, workspace) == 80 &&
                   offsetof(ar_descriptor, addresses) == 88 &&
                   offsetof(ar_descriptor, ext_info) == 104, "descriptor");
_Static_assert(sizeof(ar_record) == 8 && sizeof(ar_shape) == 68 && sizeof(ar_session) == 17, "ext-info");
_Static_assert(sizeof(ar_summary) == 32 && offsetof(ar_summary, shape_size) == 8 &&
                   offsetof(ar_summary, data) == 16, "summary");

typedef struct { uint32_t count; float scale; } tiling_t;

#define EACH(i, t) for (uint32_t i = block_idx; i < (t)->count; i += block_dim)

AR_TILED_KERNEL(scale) {
    const tiling_t *t = args[2];
    EACH(i, t) ((float *)args[1])[i] = ((const float *)args[0])[i] * t->scale;
    return 0;
}

/* The variant without a bias, whose table is one slot shorter, and the one with. */
AR_TILED_KERNEL(affine_0) {
    const float *x = args[0], *w = args[1];
    const tiling_t *t = args[3];
    EACH(i, t) ((float *)args[2])[i] = x[i] * w[i];
    return 0;
}

AR_TILED_KERNEL(affine_7) {
    const float *x = args[0], *w = args[1], *bias = args[2];
    const tiling_t *t = args[4];
    EACH(i, t) ((float *)args[3])[i] = x[i] * w[i] + bias[i];
    return 0;
}

/* For (data, constant, absent, data), an output and three workspaces: each input's first element,
 * where the workspaces are, and the tiling's count. */
AR_TILED_KERNEL(describe_table) {
    int64_t *out = args[3];
    for (int slot = 0; slot < 3; slot++) out[slot] = *(const int64_t *)args[slot];
    memset(args[4], 1, 100);
    memset(args[6], 2, 7);
    out[3] = (int64_t)args[5];
    out[4] = (char *)args[6] - (char *)args[4];
    out[5] = ((const tiling_t *)args[7])->count;
    return 0;
}

AR_TILED_KERNEL(count_blocks) {
    __atomic_fetch_add((int32_t *)args[1], block_idx + 1, __ATOMIC_RELAXED);
    return 0;
}

AR_TILED_KERNEL(fail_in_block_2) { return block_idx == 2 ? 42 : 0; }

AR_TILED_KERNEL(copy_bytes) {
    memcpy(args[1], args[0], ((const tiling_t *)args[2])->count);
    return 0;
}

/* These two copy what they are given into their output, by GE's offsets and not by our structs:
 * 256 bytes of arguments, then the ext-info. */
AR_AICPU_KERNEL(echo_head) {
    uint32_t length, ext_info_length;
    char *ext_info, *out;
    memcpy(&length, param, 4);
    memcpy(&ext_info_length, (char *)param + 8, 4);
    memcpy(&ext_info, (char *)param + 12, 8);
    memcpy(&out, (char *)param + 20 + 2 * 8, 8);
    memcpy(out, param, length);
    memcpy(out + 256, ext_info, ext_info_length);
    return 0;
}

AR_AICPU_KERNEL(echo_descriptor) {
    const uint64_t *field = param, *table = (const uint64_t *)field[11];
    char *out = (char *)table[2];
    memcpy(out, param, 112);
    memcpy(out + 112, table, 3 * 8);
    memcpy(out + 136, (char *)field[10] + field[5], field[4]);
    memcpy(out + 256, (char *)field[13], field[12]);
    return 0;
}

#define BOTH_FORMS(name)                                              \
    AR_AICPU_KERNEL(name##_library) { return name(ar_from_head(param)); } \
    AR_AICPU_KERNEL(name##_descriptor) { return name(ar_from_descriptor(param)); }

static uint32_t negate(ar_call call) {
    const int32_t *x = ar_address(call, 0);
    int32_t *y = ar_address(call, 1);
    for (int64_t i = 0; i < ar_elements(ar_shape_of(call, AR_INPUT_SHAPES, 0)); i++) y[i] = -x[i];
    return 0;
}
BOTH_FORMS(negate)

/* Each positive element with its position, as rows, and their number as a scalar. */
static uint32_t positives(ar_call call) {
    const int32_t *x = ar_address(call, 0);
    size_t length;
    int64_t count = ar_elements(ar_shape_of(call, AR_INPUT_SHAPES, 0)), dims[] = {0, 2};
    for (int64_t i = 0; i < count; i++) dims[0] += x[i] > 0;
    int32_t *rows = ar_address(call, 1), kind;
    int64_t *total = ar_address(call, 2);
    memcpy(&kind, ar_find_record(call, AR_SHAPE_KIND, &length), 4);
    if (kind == 4) {
        rows = ar_allocate_result((ar_summary *)rows, dims, 2, 4);
        total = ar_allocate_result((ar_summary *)total, NULL, 0, 8);
    } else {
        ar_shape_of(call, AR_OUTPUT_SHAPES, 0)->dims[0] = dims[0];
    }
    *total = dims[0];
    for (int64_t i = 0; i < count; i++)
        if (x[i] > 0) *rows++ = i, *rows++ = x[i];
    return 0;
}
BOTH_FORMS(positives)

/* The first element of its input says what to get wrong. */
AR_AICPU_KERNEL(misreport) {
    ar_call call = ar_from_head(param);
    ar_shape *shape = ar_shape_of(call, AR_OUTPUT_SHAPES, 0);
    int32_t fault = *(const int32_t *)ar_address(call, 0);
    int64_t dims[] = {fault == 13 ? 1 << 18 : 3, 1};
    ar_summary *summary = ar_address(call, 1);
    if (fault >= 10) memset(ar_allocate_result(summary, dims, fault == 10 ? 2 : 1, 4), 1, 4 * dims[0]);
    switch (fault) {
    case 1: shape->dims[0] += 1; break;
    case 2: shape->dims[0] = -1; break;
    case 3: shape->dims[1] = 1, shape->dims[2] = AR_END_OF_SHAPE; break;
    case 4: ((ar_record *)shape)[-1].length = 1u << 31; break;
    case 5: ((ar_record *)shape)[-1].type = 99; break;
    case 6: return 9;
    case 11: summary->data_size -= 4; break;
    case 12: summary->data_size = 1ull << 62; break;
    case 13: summary->shape_size = 3; break;
    }
    return 0;
}

/* y = 2x over [x][y][two workspaces][tiling], with the fault that the tiling's scale selects. */
AR_TILED_KERNEL(faulty) {
    float *x = args[0], *y = args[1], *first = args[2], *second = args[3];
    const tiling_t *t = args[4];
    uint32_t n = t->count, fault = t->scale, padded = (n + 15) / 16 * 16;
    if (block_idx > 0) return 0;
    for (uint32_t i = 0; i < n; i++) first[i] = second[i + (fault == 11 && i == 0)] = x[i];
    for (uint32_t i = 0; i < (fault == 1 ? padded : n); i++) {
        if (fault == 2 && i == n - 1) continue;
        y[i] = fault == 3 ? y[i] + 2 * x[i] : 2 * x[i];
    }
    if (fault == 4) y[-1] = 0;
    if (fault == 5) first[n] = 0;
    if (fault == 6) second[n] = 0;
    if (fault == 7) x[n / 2] = -1;
    if (fault == 8) for (uint32_t i = n; i < padded; i++) y[0] += 0 * x[i];
    if (fault == 9) y[n - 1] = x[n] > y[n - 1] ? x[n] : y[n - 1];
    if (fault == 10) y[0] += second[n + 1];
    if (fault == 12) y[0] = x[n] < y[0] ? x[n] : y[0];
    if (fault == 13) y[0] += x[n] != 0;
    if (fault == 11) y[0] = second[0];
    return 0;
}

AR_TILED_KERNEL(copy_all_but_one) {
    const tiling_t *t = args[2];
    EACH(i, t) if (i != t->scale) ((char *)args[1])[i] = ((const char *)args[0])[i];
    return 0;
}
