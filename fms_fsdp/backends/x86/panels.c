/* Rows times a bfloat16 matrix, summed in float32. panels.py lays the matrix out and calls this.
 *
 * Decoding reads every weight from memory once in each pass. In torch's kernels each drafted token adds its arithmetic
 * to the time of that reading. Here the weights are one stream, fetched well ahead, and the arithmetic of several rows
 * hides behind it. A row's result does not depend on the rows beside it.
 */
#include "vectors.h"

/* A tile's sums, two vectors for each row, must stay in the registers. */
enum { TILE_ROWS = LANES == 16 ? 12 : 6 };
/* A block of rows stays in the second-level cache while all panels pass over it. */
enum { BLOCK_ROWS = 96, BYTES_AHEAD = 4096 };

struct product {
    const char *values;
    const words *panels;
    char *products;
    int64_t rows, inputs, outputs;
    int64_t bytes; /* of a value and a product */
};

/* Adds the products of each lane's two bfloat16. Only for processors with AVX512-BF16. */
INLINE floats add_pairs(floats sums, words weights, uint32_t values)
{
#ifdef __AVX512F__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values - (words){0}));
#endif
    return sums;
}

/* The tiles that share a panel each fetch `share` bytes of the weights to come, for every four bytes of a row. */
INLINE void tile(
    const struct product *call, int rows, int64_t start, int64_t number, const char *ahead, int64_t share, int bytes)
{
    const int64_t inputs = call->inputs, steps = inputs * bytes / 4;
    const words *panel = call->panels + number * inputs;
    const char *values = call->values + start * inputs * bytes;
    floats first[TILE_ROWS] = {0}, second[TILE_ROWS] = {0};
    for (int64_t step = 0; step < steps; step++, ahead += share) {
        __builtin_prefetch(ahead);
        if (bytes == 4) { /* a bfloat16 is the upper half of a float32 */
            floats low = (floats)(panel[step] << 16), high = (floats)(panel[step] & 0xffff0000u);
#pragma GCC unroll 12
            for (int row = 0; row < rows; row++) {
                first[row] += low * ((const float *)values)[row * steps + step];
                second[row] += high * ((const float *)values)[row * steps + step];
            }
        } else {
            __builtin_prefetch(ahead + share / 2);
#pragma GCC unroll 12
            for (int row = 0; row < rows; row++) {
                uint32_t pair = ((const uint32_t *)values)[row * steps + step];
                first[row] = add_pairs(first[row], panel[2 * step], pair);
                second[row] = add_pairs(second[row], panel[2 * step + 1], pair);
            }
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        int64_t at = (start + row) * call->outputs + number * 2 * LANES;
        store_vector(call->products, at, bytes, first[row]);
        store_vector(call->products, at + LANES, bytes, second[row]);
    }
}

/* The compiler unrolls a tile only for a count of rows that it knows. */
#define TILE_OF(count) \
    if (count <= TILE_ROWS && end - start == count) \
        tile(call, count, start, number, ahead + (at - first) * steps * share, share, bytes);

INLINE void multiply_block(const struct product *call, int64_t first, int64_t last, int64_t number, int bytes)
{
    const int64_t tiles = (call->rows + TILE_ROWS - 1) / TILE_ROWS, steps = call->inputs * bytes / 4;
    const int64_t size = call->inputs * sizeof(words), share = (size / steps + last - first - 1) / (last - first);
    const char *ahead = (const char *)call->panels + number * size + (last - first > 1 ? size : BYTES_AHEAD);
    for (int64_t at = first; at < last; at++) {
        int64_t start = at * call->rows / tiles, end = (at + 1) * call->rows / tiles;
        TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
        TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
    }
}

void multiply(const struct product *call)
{
    const int64_t tiles = (call->rows + TILE_ROWS - 1) / TILE_ROWS, block = BLOCK_ROWS / TILE_ROWS;
#pragma omp parallel for collapse(2) schedule(static)
    for (int64_t first = 0; first < tiles; first += block)
        for (int64_t number = 0; number < call->outputs / (2 * LANES); number++) {
            int64_t last = first + block < tiles ? first + block : tiles;
            if (call->bytes == 4)
                multiply_block(call, first, last, number, 4);
            else if (LANES == 16)
                multiply_block(call, first, last, number, 2);
        }
}
