/* float32 rows times a bfloat16 matrix, in float32 arithmetic. panels.py lays the matrix out and calls this.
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

INLINE void tile(int rows, const float *values, const words *panel, float *products, int64_t inputs, int64_t outputs)
{
    floats first[TILE_ROWS] = {0}, second[TILE_ROWS] = {0};
    for (int64_t input = 0; input < inputs; input++) {
        __builtin_prefetch((const char *)(panel + input) + BYTES_AHEAD);
        /* A bfloat16 is the upper half of a float32. */
        floats low = (floats)(panel[input] << 16), high = (floats)(panel[input] & 0xffff0000u);
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) {
            first[row] += low * values[row * inputs + input];
            second[row] += high * values[row * inputs + input];
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        *(floats *)(products + row * outputs) = first[row];
        *(floats *)(products + row * outputs + LANES) = second[row];
    }
}

/* The compiler unrolls a tile only for a count of rows that it knows. */
#define TILE_OF(count) \
    if (count <= TILE_ROWS && end - start == count) \
        tile(count, values + start * inputs, panels + panel * inputs, \
             products + start * outputs + panel * 2 * LANES, inputs, outputs);

struct product {
    const float *values;
    const words *panels;
    float *products;
    int64_t rows, inputs, outputs;
};

void multiply(const struct product *call)
{
    const float *values = call->values;
    const words *panels = call->panels;
    float *products = call->products;
    int64_t rows = call->rows, inputs = call->inputs, outputs = call->outputs;
    int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, block_tiles = BLOCK_ROWS / TILE_ROWS;
#pragma omp parallel for collapse(2) schedule(static)
    for (int64_t block = 0; block < tiles; block += block_tiles)
        for (int64_t panel = 0; panel < outputs / (2 * LANES); panel++)
            for (int64_t number = block; number < tiles && number < block + block_tiles; number++) {
                int64_t start = number * rows / tiles, end = (number + 1) * rows / tiles;
                TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
                TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
            }
}
