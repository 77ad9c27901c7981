/* Attention to a static cache, in float32 arithmetic. Blocks of slots that the mask hides are never read, so one shape
 * serves texts of any length. A query's result does not depend on the queries beside it.
 */
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define HIDDEN -1e30f /* the mask is added to the scores, and hides a slot with anything below this */

/* Strides count numbers. A head's slots lie side by side, and their count and all widths are multiples of LANES. */
struct attention {
    const float *query;
    int64_t query_row, query_head, query_token;
    const char *keys;
    int64_t key_row, key_head;
    const char *values;
    int64_t value_row, value_head;
    const float *mask;
    int64_t mask_row, mask_token;
    const float *scale;
    float *result; /* [rows, tokens, heads, value width], contiguous */
    int64_t rows, key_heads, group, tokens, slots, key_width, value_width;
    int64_t bytes; /* of a cached number: 2 for bfloat16, 4 for float32 */
};

/* The sum of each of LANES vectors, which are overwritten. */
INLINE floats sums_of(floats *vectors)
{
    ints even;
    for (int lane = 0; lane < LANES; lane++)
        even[lane] = 2 * lane;
#pragma GCC unroll 16
    for (int pair = 0; pair < LANES - 1; pair++) { /* a queue: two go out, and their halves' sums come in */
        floats a = vectors[2 * pair % LANES], b = vectors[(2 * pair + 1) % LANES];
        vectors[pair % LANES] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
    }
    return vectors[LANES - 2];
}

INLINE floats products_with(const float *query, const char *keys, int64_t width, int bytes)
{
    floats products[LANES] = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        floats part = *(const floats *)(query + at);
#pragma GCC unroll 16
        for (int slot = 0; slot < LANES; slot++)
            products[slot] += part * load_vector(keys, slot * width + at, bytes);
    }
    return sums_of(products);
}

/* Turns scores into weights that are not yet divided by their total, which it returns. */
INLINE float exponentiate(floats *scores, int64_t count)
{
    floats peaks = all(HIDDEN), totals = {0};
    for (int64_t block = 0; block < count; block++)
        peaks = where(scores[block] > peaks, scores[block], peaks);
    float peak = HIDDEN;
    for (int lane = 0; lane < LANES; lane++)
        peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int64_t block = 0; block < count; block++)
        totals += scores[block] = exponential(scores[block] - peak);
    return sum_of(totals);
}

INLINE void add_values(float *result, const float *weights, const char *values, int64_t width, int bytes)
{
    for (int64_t at = 0; at < width; at += LANES) {
        floats sums[4] = {0}; /* apart, so that no addition waits for the one before */
#pragma GCC unroll 16
        for (int slot = 0; slot < LANES; slot++)
            sums[slot % 4] += weights[slot] * load_vector(values, slot * width + at, bytes);
        *(floats *)(result + at) += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

INLINE void fetch(const char *start, int64_t size, int64_t part, int64_t parts)
{
    for (int64_t at = 64 * part; at < size; at += 64 * parts)
        __builtin_prefetch(start + at, 0, 2);
}

/* One token's heads that share a key head. `seen` and `scores` are room to work in. */
INLINE void attend_group(
    const struct attention *call, int64_t row, int64_t head, int64_t token, int64_t *seen, floats *scores, int bytes)
{
    int64_t group = call->group, width = call->value_width, count = 0;
    int64_t key_block = LANES * call->key_width * bytes, value_block = LANES * width * bytes;
    const float *query =
        call->query + row * call->query_row + head * group * call->query_head + token * call->query_token;
    const char *keys = call->keys + (row * call->key_row + head * call->key_head) * bytes;
    const char *values = call->values + (row * call->value_row + head * call->value_head) * bytes;
    const floats *mask = (const floats *)(call->mask + row * call->mask_row + token * call->mask_token);
    float *result = call->result + ((row * call->tokens + token) * call->key_heads + head) * group * width;

    for (int64_t block = 0; block < call->slots / LANES; block++) {
        union { ints lanes; int64_t pairs[LANES / 2]; } visible = {mask[block] > HIDDEN};
        int64_t any = 0;
        for (int pair = 0; pair < LANES / 2; pair++)
            any |= visible.pairs[pair];
        seen[count] = block;
        count += any != 0;
    }
    for (int64_t at = 0; at < count; at++)
        for (int64_t member = 0; member < group; member++) {
            if (token == 0) /* later tokens find the cache in the processor's */
                fetch(values + seen[at] * value_block, value_block, member, group);
            const char *block = keys + seen[at] * key_block;
            floats products = products_with(query + member * call->query_head, block, call->key_width, bytes);
            scores[member * count + at] = products * *call->scale + mask[seen[at]];
        }
    for (int64_t member = 0; member < group; member++) {
        float total = exponentiate(scores + member * count, count);
        for (int64_t at = 0; at < count; at++)
            scores[member * count + at] *= 1 / total;
    }
    memset(result, 0, group * width * sizeof(float));
    for (int64_t at = 0; at < count; at++)
        for (int64_t member = 0; member < group; member++) {
            if (token == 0) /* the next head, which this thread most likely does next */
                fetch(keys + call->key_head * bytes + seen[at] * key_block, key_block, member, group);
            const float *weights = (const float *)(scores + member * count + at);
            add_values(result + member * width, weights, values + seen[at] * value_block, width, bytes);
        }
}

void attend(const struct attention *call)
{
#pragma omp parallel
    {
        int64_t *seen = malloc(call->slots / LANES * sizeof(int64_t));
        floats *scores = malloc(call->group * call->slots * sizeof(float));
#pragma omp for collapse(3) schedule(guided)
        for (int64_t row = 0; row < call->rows; row++)
            for (int64_t head = 0; head < call->key_heads; head++)
                for (int64_t token = 0; token < call->tokens; token++)
                    if (call->bytes == 4)
                        attend_group(call, row, head, token, seen, scores, 4);
                    else
                        attend_group(call, row, head, token, seen, scores, 2);
        free(seen);
        free(scores);
    }
}
