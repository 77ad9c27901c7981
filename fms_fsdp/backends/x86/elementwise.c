/* The small operations between a model's matmuls, on float32 or bfloat16 tensors of four dimensions.
 *
 * On one token each is a few dozen instructions, which torch takes microseconds to get to.
 */
#include <math.h>
#include <string.h>

#include "vectors.h"

enum { WORTH_THREADS = 16384 }; /* numbers */

struct operand {
    char *start;
    int64_t bytes, strides[4];
};

struct operation {
    int64_t sizes[4];
    struct operand result, first, second;
};

/* The numbers along the last dimension. */
struct line {
    char *start;
    int64_t bytes, stride;
};

INLINE struct line line(const struct operand *operand, int64_t i, int64_t j, int64_t k)
{
    const int64_t *strides = operand->strides, at = i * strides[0] + j * strides[1] + k * strides[2];
    return (struct line){operand->start + at * operand->bytes, operand->bytes, strides[3]};
}

INLINE void copy_number(char *to, const char *from, int64_t bytes)
{
    bytes == 4 ? memcpy(to, from, 4) : memcpy(to, from, 2);
}

/* The numbers from `at` on, of `size` in all. */
INLINE floats load(struct line line, int64_t at, int64_t size)
{
    if (line.stride == 1 && at + LANES <= size)
        return load_vector(line.start, at, line.bytes);
    if (line.stride == 0) {
        union { uint32_t bits; float value; } one = {0};
        copy_number((char *)&one + 4 - line.bytes, line.start, line.bytes);
        return all(one.value);
    }
    char gathered[4 * LANES] = {0};
    for (int lane = 0; lane < LANES && at + lane < size; lane++)
        copy_number(gathered + lane * line.bytes, line.start + (at + lane) * line.stride * line.bytes, line.bytes);
    return load_vector(gathered, 0, line.bytes);
}

INLINE void store(struct line line, int64_t at, int64_t size, floats values)
{
    if (line.stride == 1 && at + LANES <= size)
        return store_vector(line.start, at, line.bytes, values);
    char gathered[4 * LANES];
    store_vector(gathered, 0, line.bytes, values);
    for (int lane = 0; lane < LANES && at + lane < size; lane++)
        copy_number(line.start + (at + lane) * line.stride * line.bytes, gathered + lane * line.bytes, line.bytes);
}

/* Runs `body` on each line along the last dimension. */
#define FOR_LINES(body) \
    if (given->sizes[0] * given->sizes[1] * given->sizes[2] * given->sizes[3] < WORTH_THREADS) { \
        OWN_COPY LINES(body) \
    } else \
        _Pragma("omp parallel") { OWN_COPY _Pragma("omp for collapse(3) nowait") LINES(body) }
/* The compiler knows that no store changes a local copy, and reads its fields once. */
#define OWN_COPY const struct operation own = *given, *call = &own;
#define LINES(body) \
    for (int64_t i = 0; i < call->sizes[0]; i++) \
        for (int64_t j = 0; j < call->sizes[1]; j++) \
            for (int64_t k = 0; k < call->sizes[2]; k++) { \
                body; \
            }

/* Lines of whole vectors, of which the second may be one number. With constant `bytes` the loop has no branches. */
INLINE void apply_to_vectors(
    floats formula(floats, floats), char *result, const char *first, struct line second, int64_t size, int result_bytes,
    int bytes)
{
    if (second.stride == 0) {
        floats number = load(second, 0, size);
        for (int64_t at = 0; at < size; at += LANES)
            store_vector(result, at, result_bytes, formula(load_vector(first, at, bytes), number));
    } else
        for (int64_t at = 0; at < size; at += LANES) {
            floats values = formula(load_vector(first, at, bytes), load_vector(second.start, at, bytes));
            store_vector(result, at, result_bytes, values);
        }
}

#define WITH_BYTES(to, from) \
    if (result.bytes == to && first.bytes == from) \
        return apply_to_vectors(formula, result.start, first.start, second, size, to, from);

INLINE void apply(
    floats formula(floats, floats), const struct operation *call, struct line result, int64_t i, int64_t j, int64_t k)
{
    struct line first = line(&call->first, i, j, k), second = line(&call->second, i, j, k);
    int64_t size = call->sizes[3];
    int alike = second.stride == 0 || (second.stride == 1 && second.bytes == first.bytes);
    if (alike && size % LANES == 0 && result.stride == 1 && first.stride == 1) {
        WITH_BYTES(4, 4) WITH_BYTES(2, 2) WITH_BYTES(4, 2) WITH_BYTES(2, 4)
    }
    for (int64_t at = 0; at < size; at += LANES)
        store(result, at, size, formula(load(first, at, size), load(second, at, size)));
}

#define ELEMENTWISE(name, formula) \
    INLINE floats name##_formula(floats a, floats b) { return formula; } \
    void name(const struct operation *given) \
    { \
        FOR_LINES(apply(name##_formula, call, line(&call->result, i, j, k), i, j, k)) \
    }

INLINE floats root(floats values)
{
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = sqrtf(values[lane]);
    return values;
}

/* The normal distribution's share below x, to 1e-7, by formula 7.1.26 of Abramowitz and Stegun. */
INLINE floats normal_share(floats x)
{
    floats t = 1 / (1 + 0.23164189f * where(x < 0, -x, x));
    floats series = t * (0.127414796f + t * (-0.142248368f + t * (0.71070687f + t * (-0.72657601f + t * 0.53070271f))));
    floats tail = series * exponential(-0.5f * x * x);
    return where(x < 0, tail, 1 - tail);
}

ELEMENTWISE(copy, a)
ELEMENTWISE(add, a + b)
ELEMENTWISE(mul, a * b)
ELEMENTWISE(divide, a / b)
ELEMENTWISE(rsqrt, 1 / root(a))
ELEMENTWISE(silu, a / (1 + exponential(-a)))
ELEMENTWISE(gelu, a * normal_share(a))

INLINE floats mean_of(struct line values, int64_t size)
{
    floats sums = {0};
    for (int64_t at = 0; at < size; at += LANES)
        sums += load(values, at, size);
    return all(sum_of(sums) / size);
}

/* Over the last dimension, whose stride is not 0. */
void mean(const struct operation *given)
{
    FOR_LINES(store(line(&call->result, i, j, k), 0, 1, mean_of(line(&call->first, i, j, k), call->sizes[3])))
}

struct indexed_operation {
    struct operation operation;
    const uint64_t *index;
    uint64_t lines; /* that the index chooses from */
};

/* Copies line k of the third dimension to line index[k]. No index leaves the tensor. */
void scatter(const struct indexed_operation *indexed)
{
    const struct operation *given = &indexed->operation;
    const uint64_t *index = indexed->index, lines = indexed->lines;
    FOR_LINES(apply(copy_formula, call, line(&call->result, i, j, index[k] % lines), i, j, k))
}
