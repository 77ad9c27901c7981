/* float32 rows times a bfloat16 matrix. linear.py lays the matrix out and calls this.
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
    const float *values;
    const words *panels;
    float *products;
    int64_t rows, inputs, outputs;
};

/* The tiles that share a panel each fetch `share` bytes of the weights to come, for every input. */
INLINE void tile(const struct product *call, int rows, int64_t start, int64_t number, const char *ahead, int64_t share)
{
    const int64_t inputs = call->inputs;
    const words *panel = call->panels + number * inputs;
    const float *values = call->values + start * inputs;
    floats first[TILE_ROWS] = {0}, second[TILE_ROWS] = {0};
    for (int64_t input = 0; input < inputs; input++, ahead += share) {
        __builtin_prefetch(ahead);
        /* a bfloat16 is the upper half of a float32 */
        floats low = (floats)(panel[input] << 16), high = (floats)(panel[input] & 0xffff0000u);
        UNROLLED(row, rows) {
            first[row] += low * values[row * inputs + input];
            second[row] += high * values[row * inputs + input];
        }
    }
    UNROLLED(row, rows) {
        floats *products = (floats *)(call->products + (start + row) * call->outputs) + 2 * number;
        products[0] = first[row];
        products[1] = second[row];
    }
}

/* The compiler unrolls a tile only for a count of rows that it knows. */
#define TILE_OF(count) \
    if (count <= TILE_ROWS && end - start == count) \
        tile(call, count, start, number, ahead + (at - first) * call->inputs * share, share);

INLINE void multiply_block(const struct product *call, int64_t tiles, int64_t first, int64_t last, int64_t number)
{
    const int64_t size = call->inputs * sizeof(words), share = (sizeof(words) + last - first - 1) / (last - first);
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
        for (int64_t number = 0; number < call->outputs / (2 * LANES); number++)
            multiply_block(call, tiles, first, first + block < tiles ? first + block : tiles, number);
}
