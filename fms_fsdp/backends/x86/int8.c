/* Rows times a matrix, both rounded to 8 bits with a scale for each group of inputs. linear.py lays the matrix out.
 *
 * A batch of rows is bound by arithmetic, and a lane multiplies four bytes at once. The groups keep a model's few huge
 * activations from drowning the rest. A row's result does not depend on the rows beside it.
 *
 * AVX2 sums a group in two halves of 16 bits, which halves its multiplications. A sum may wrap on the way, but by the
 * Cauchy-Schwarz inequality it ends in range: the scales keep a half's norm under 256 here, and under 128 in a weight.
 */
#include <stdlib.h>

#include "vectors.h"

enum { GROUP = 64, TILE_ROWS = LANES == 16 ? 8 : 4 };
/* A block of rows stays in the second-level cache while all panels pass over it. */
enum { BLOCK_ROWS = 128 };
enum { LARGEST = 127, LONGEST_HALF = 253 }; /* rounding adds up to 2.83 to a half's norm */

/* A group of inputs for 2 * LANES outputs. Each lane holds four weights, to which `zero` was added. */
struct weights {
    words quads[GROUP / 4][2];
    floats scales[2];
};

/* A group of one row's inputs. `start` takes the weights' `zero` back out of a sum. */
struct values {
    int32_t quads[GROUP / 4];
    int32_t start;
    float scale;
};

struct product {
    const char *values;
    const struct weights *panels;
    char *products;
    int64_t rows, inputs, outputs;
    int64_t bytes; /* of a value and a product */
    int64_t zero;
};

/* Adds the products of each lane's four bytes. AVX-512 needs VNNI, and AVX2 weights under 128, or it saturates. */
INLINE ints add_quads(ints sums, words weights, int32_t values)
{
    ints repeated = values - (ints){0};
#ifdef __AVX512F__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(repeated));
#else /* with intrinsics, gcc holds the sums twice and spills them */
    ints pairs;
    __asm__("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+x"(sums), "=&x"(pairs) : "x"(weights), "x"(repeated));
#endif
    return sums;
}

INLINE floats total_of(ints sums)
{
#ifndef __AVX512F__
    sums = (ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#endif
    return __builtin_convertvector(sums, floats);
}

/* Lanes 0 and 2 get the sums over the first two, and the last two, of every four lanes. */
INLINE floats by_half(floats values)
{
    values += swapped(values, 1);
    return values + swapped(values, 4);
}

INLINE void quantize(struct values *group, const char *values, int32_t zero, int bytes)
{
    typedef int8_t chars __attribute__((vector_size(LANES), aligned(1), may_alias));
    floats peaks = all(1e-30f), totals = {0}, squares = {0};
    for (int at = 0; at < GROUP; at += LANES) {
        floats sizes = (floats)((words)load_vector(values, at, bytes) & 0x7fffffff);
        peaks = where(sizes > peaks, sizes, peaks);
        squares += sizes * sizes;
    }
    group->scale = largest_of(peaks) / LARGEST;
    if (LANES == 8) {
        float least = _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(largest_of(by_half(squares))))) / LONGEST_HALF;
        group->scale = least > group->scale ? least : group->scale;
    }
    for (int at = 0; at < GROUP; at += LANES) {
        floats whole = rounded(load_vector(values, at, bytes) * (1 / group->scale));
        *(chars *)(group->quads + at / 4) = __builtin_convertvector(__builtin_convertvector(whole, ints), chars);
        totals += whole;
    }
    ints halves = -zero * __builtin_convertvector(by_half(totals), ints);
    group->start = LANES == 8 ? (uint16_t)halves[0] | (uint32_t)halves[2] << 16 : -zero * (int32_t)sum_of(totals);
}

/* `values` are [groups, TILE_ROWS]. Meanwhile it fetches `share` bytes of weights for each group, from `ahead` on. */
INLINE void tile(
    floats results[TILE_ROWS][2], const struct values *values, const struct weights *weights, int64_t groups,
    const char *ahead, int64_t share)
{
    UNROLLED(row, TILE_ROWS) results[row][0] = results[row][1] = all(0);
    for (const struct weights *end = weights + groups; weights < end; weights++, values += TILE_ROWS, ahead += share) {
        ints sums[TILE_ROWS][2];
        fetch(ahead, share);
        UNROLLED(row, TILE_ROWS) sums[row][0] = sums[row][1] = values[row].start - (ints){0};
#ifdef __AVX512F__
#pragma GCC unroll 1
#else
#pragma GCC unroll 16
#endif
        for (int step = 0; step < GROUP / 4; step++)
            UNROLLED(row, TILE_ROWS) UNROLLED(half, 2)
                sums[row][half] = add_quads(sums[row][half], weights->quads[step][half], values[row].quads[step]);
        UNROLLED(row, TILE_ROWS) UNROLLED(half, 2)
            results[row][half] += total_of(sums[row][half]) * (weights->scales[half] * values[row].scale);
    }
}

INLINE void multiply_block(const struct product *call, int64_t first, int64_t rows, struct values *values, int bytes)
{
    const int64_t groups = call->inputs / GROUP, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const int64_t share = (sizeof(struct weights) + tiles - 1) / tiles;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < tiles * TILE_ROWS; row++) { /* the last row also fills its tile */
        const char *given = call->values + (first + (row < rows ? row : rows - 1)) * call->inputs * bytes;
        for (int64_t group = 0; group < groups; group++) {
            int64_t at = (row / TILE_ROWS * groups + group) * TILE_ROWS + row % TILE_ROWS;
            quantize(values + at, given + group * GROUP * bytes, call->zero, bytes);
        }
    }
#pragma omp for schedule(static)
    for (int64_t number = 0; number < call->outputs / (2 * LANES); number++)
        for (int64_t start = 0; start < rows; start += TILE_ROWS) {
            const struct weights *panel = call->panels + number * groups;
            const char *ahead = (const char *)(panel + groups) + start / TILE_ROWS * groups * share;
            floats results[TILE_ROWS][2];
            tile(results, values + start * groups, panel, groups, ahead, share);
            UNROLLED(row, TILE_ROWS) UNROLLED(half, 2) {
                int64_t at = (first + start + row) * call->outputs + (2 * number + half) * LANES;
                if (start + row < rows)
                    store_vector(call->products, at, bytes, results[row][half]);
            }
        }
}

void multiply_int8(const struct product *call)
{
    struct values *values = malloc(BLOCK_ROWS * call->inputs / GROUP * sizeof(struct values));
    if ((out_of_memory = !values))
        return;
#pragma omp parallel
    for (int64_t first = 0; first < call->rows; first += BLOCK_ROWS) {
        int64_t rows = call->rows - first < BLOCK_ROWS ? call->rows - first : BLOCK_ROWS;
        if (call->bytes == 4)
            multiply_block(call, first, rows, values, 4);
        else
            multiply_block(call, first, rows, values, 2);
    }
    free(values);
}
