/* The small operations between a model's products, on float32 tensors of four dimensions with any strides.
 *
 * On one token each is a few dozen instructions, which torch takes microseconds to get to.
 */
#include <math.h>

#include "vectors.h"

enum { WORTH_THREADS = 16384 }; /* numbers */

struct operand {
    float *start;
    int64_t strides[4];
};

struct operation {
    int64_t sizes[4];
    struct operand result, first, second;
};

INLINE float *line(const struct operand *operand, int64_t i, int64_t j, int64_t k)
{
    return operand->start + i * operand->strides[0] + j * operand->strides[1] + k * operand->strides[2];
}

INLINE floats load(const float *start, int64_t stride, int64_t count)
{
    if (stride == 1 && count >= LANES)
        return *(const floats *)start;
    if (stride == 0)
        return all(*start);
    floats values = {0};
    for (int lane = 0; lane < LANES && lane < count; lane++)
        values[lane] = start[lane * stride];
    return values;
}

INLINE void store(float *start, int64_t stride, int64_t count, floats values)
{
    if (stride == 1 && count >= LANES)
        *(floats *)start = values;
    else
        for (int lane = 0; lane < LANES && lane < count; lane++)
            start[lane * stride] = values[lane];
}

/* Runs `body` on each line along the last dimension. */
#define FOR_LINES(body) \
    if (call->sizes[0] * call->sizes[1] * call->sizes[2] * call->sizes[3] < WORTH_THREADS) \
        LINES(body) \
    else { \
        _Pragma("omp parallel for collapse(3)") LINES(body) \
    }
#define LINES(body) \
    for (int64_t i = 0; i < call->sizes[0]; i++) \
        for (int64_t j = 0; j < call->sizes[1]; j++) \
            for (int64_t k = 0; k < call->sizes[2]; k++) { \
                body; \
            }

INLINE void apply(
    floats formula(floats, floats), const struct operation *call, float *result, int64_t i, int64_t j, int64_t k)
{
    const float *first = line(&call->first, i, j, k), *second = line(&call->second, i, j, k);
    int64_t size = call->sizes[3], r = call->result.strides[3], f = call->first.strides[3], s = call->second.strides[3];
    for (int64_t at = 0; at < size; at += LANES) {
        floats a = load(first + at * f, f, size - at), b = load(second + at * s, s, size - at);
        store(result + at * r, r, size - at, formula(a, b));
    }
}

#define ELEMENTWISE(name, formula) \
    INLINE floats name##_formula(floats a, floats b) { return formula; } \
    void name(const struct operation *call) \
    { \
        FOR_LINES(apply(name##_formula, call, line(&call->result, i, j, k), i, j, k)) \
    }

INLINE floats root(floats values)
{
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = sqrtf(values[lane]);
    return values;
}

ELEMENTWISE(copy, a)
ELEMENTWISE(add, a + b)
ELEMENTWISE(mul, a * b)
ELEMENTWISE(rsqrt, 1 / root(a))
ELEMENTWISE(silu, a / (1 + exponential(-a)))

INLINE float mean_of(const float *values, int64_t stride, int64_t size)
{
    floats sums = {0};
    for (int64_t at = 0; at < size; at += LANES)
        sums += load(values + at * stride, stride, size - at);
    return sum_of(sums) / size;
}

/* Over the last dimension, whose stride is not 0. */
void mean(const struct operation *call)
{
    const struct operand *values = &call->first;
    FOR_LINES(*line(&call->result, i, j, k) = mean_of(line(values, i, j, k), values->strides[3], call->sizes[3]))
}

struct indexed_operation {
    struct operation operation;
    const int64_t *index;
};

/* Copies line k of the third dimension to line index[k]. */
void scatter(const struct indexed_operation *indexed)
{
    const struct operation *call = &indexed->operation;
    FOR_LINES(apply(copy_formula, call, line(&call->result, i, j, indexed->index[k]), i, j, k))
}
