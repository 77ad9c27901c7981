/* Attention to a static cache, in float32 arithmetic. Blocks of slots that the mask hides are never read, so one shape
 * serves texts of any length. A query's result does not depend on the queries beside it.
 */
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define HIDDEN -1e30f /* the mask is added to the scores, and hides a slot with anything below this */

/* The sums of so many heads for so many slots stay in the registers. */
enum { MOST_HEADS = 4, SLOTS = LANES / 4 };
enum { PAGE = 32 }; /* slots */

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
    const int64_t *pages; /* if the cache's rows are pages: [rows, slots / PAGE], those that each row holds */
};

/* Where a block of slots starts among the keys or the values of a head, in numbers. */
INLINE int64_t place(const struct attention *call, int64_t row, uint64_t block, int64_t stride, int64_t width)
{
    if (!call->pages)
        return row * stride + block * LANES * width;
    return call->pages[(row * call->slots + block * LANES) / PAGE] * stride + block * LANES % PAGE * width;
}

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

/* The scores of one block of slots for each of a few heads, whose queries lie `stride` apart.
 * Each load also fetches its like from `ahead`, here and in add_values: a burst of fetches would stall. */
INLINE void score_block(
    int heads, floats *scores, const float *query, int64_t stride, const char *keys, const char *ahead, int64_t width,
    int bytes)
{
    floats products[MOST_HEADS][LANES];
    for (int first = 0; first < LANES; first += SLOTS) {
        floats sums[MOST_HEADS][SLOTS] = {0};
        for (int64_t at = 0; at < width; at += LANES)
            UNROLLED(slot, SLOTS) {
                fetch(ahead + ((first + slot) * width + at) * bytes, 1);
                floats key = load_vector(keys, (first + slot) * width + at, bytes);
                UNROLLED(head, heads) sums[head][slot] += key * *(const floats *)(query + head * stride + at);
            }
        UNROLLED(head, heads) UNROLLED(slot, SLOTS) products[head][first + slot] = sums[head][slot];
    }
    UNROLLED(head, heads) scores[head] = sums_of(products[head]);
}

/* Turns scores that lie `stride` apart into weights. */
INLINE void softmax(floats *scores, int64_t count, int stride)
{
    floats peaks = all(HIDDEN), totals = {0}, *end = scores + count * stride;
    for (floats *block = scores; block < end; block += stride)
        peaks = where(*block > peaks, *block, peaks);
    float peak = largest_of(peaks);
    for (floats *block = scores; block < end; block += stride)
        totals += *block = exponential(*block - peak);
    float share = 1 / sum_of(totals);
    for (floats *block = scores; block < end; block += stride)
        *block *= share;
}

INLINE void add_values(
    int heads, float *result, const floats *weights, const char *values, const char *ahead, int64_t width, int bytes)
{
    for (int64_t at = 0; at < width; at += LANES) {
        floats sums[MOST_HEADS][2] = {0}; /* apart, so that no addition waits for the one before */
        UNROLLED(slot, LANES) {
            fetch(ahead + (at * LANES + slot * LANES) * bytes, 1);
            floats value = load_vector(values, slot * width + at, bytes);
            UNROLLED(head, heads) sums[head][slot % 2] += ((const float *)(weights + head))[slot] * value;
        }
        UNROLLED(head, heads) *(floats *)(result + head * width + at) += sums[head][0] + sums[head][1];
        __asm__("" ::: "memory"); /* or the compiler holds every weight as a whole vector, and spills them */
    }
}

/* One token of one row, and the blocks of slots that it sees. */
struct token {
    int64_t row, number, count, *seen;
    const floats *mask;
};

/* A few query heads from `first` on, which share each load of their key head. `scores` is room to work in. */
INLINE void attend_heads(
    const struct attention *call, const struct token *token, int64_t first, int heads, floats *scores, int bytes)
{
    const int64_t row = token->row, width = call->value_width, count = token->count, *seen = token->seen;
    const float *query =
        call->query + row * call->query_row + first * call->query_head + token->number * call->query_token;
    const char *keys = call->keys + first / call->group * call->key_head * bytes;
    const char *values = call->values + first / call->group * call->value_head * bytes;
    float *result =
        call->result + ((row * call->tokens + token->number) * call->key_heads * call->group + first) * width;
    const char *next_keys = keys + call->key_head * bytes; /* which this thread most likely does next */

    for (int64_t at = 0; at < count; at++) {
        floats *block = scores + at * heads;
        const char *own = keys + place(call, row, seen[at], call->key_row, call->key_width) * bytes;
        const char *ahead = values + place(call, row, seen[at], call->value_row, width) * bytes;
        score_block(heads, block, query, call->query_head, own, ahead, call->key_width, bytes);
        UNROLLED(head, heads) block[head] = block[head] * *call->scale + token->mask[seen[at]];
    }
    for (int head = 0; head < heads; head++)
        softmax(scores + head, count, heads);
    memset(result, 0, heads * width * sizeof(float));
    for (int64_t at = 0; at < count; at++) {
        const char *own = values + place(call, row, seen[at], call->value_row, width) * bytes;
        const char *ahead = next_keys + place(call, row, seen[at], call->key_row, call->key_width) * bytes;
        add_values(heads, result, scores + at * heads, own, ahead, width, bytes);
    }
}

/* The compiler unrolls only for a count of heads that it knows. */
#define WITH_HEADS(count) \
    if (heads == count) \
        call->bytes == 4 ? attend_heads(call, &token, first, count, scores, 4) \
                         : attend_heads(call, &token, first, count, scores, 2);

static void attend_group(
    const struct attention *call, int64_t row, int64_t key_head, int64_t number, int64_t *seen, floats *scores)
{
    const floats *mask = (const floats *)(call->mask + row * call->mask_row + number * call->mask_token);
    struct token token = {row, number, 0, seen, mask};
    for (int64_t block = 0; block < call->slots / LANES; block++) {
        union { ints lanes; int64_t pairs[LANES / 2]; } visible = {mask[block] > HIDDEN};
        int64_t any = 0;
        for (int pair = 0; pair < LANES / 2; pair++)
            any |= visible.pairs[pair];
        seen[token.count] = block;
        token.count += any != 0;
    }
    for (int64_t first = key_head * call->group, end = first + call->group; first < end; first += MOST_HEADS) {
        int64_t heads = end - first < MOST_HEADS ? end - first : MOST_HEADS;
        WITH_HEADS(1) WITH_HEADS(2) WITH_HEADS(3) WITH_HEADS(4)
    }
}

void attend(const struct attention *call)
{
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        int64_t *seen = malloc(call->slots / LANES * sizeof(int64_t));
        floats *scores = malloc(MOST_HEADS * call->slots * sizeof(float));
        failed = !seen || !scores;
#pragma omp for collapse(3) schedule(guided)
        for (int64_t row = 0; row < call->rows; row++)
            for (int64_t head = 0; head < call->key_heads; head++)
                for (int64_t token = 0; token < call->tokens; token++)
                    if (!failed)
                        attend_group(call, row, head, token, seen, scores);
        free(seen);
        free(scores);
    }
    out_of_memory = failed;
}
