/* Rows times a bfloat16 matrix, on Intel's matrix unit (AMX). panels.py lays the matrix out and calls this.
 *
 * The unit multiplies bfloat16 and adds in float32. A float32 is the exact sum of three bfloat16, so float32 rows lose
 * nothing, and sixteen of them cost what one does. A row's result does not depend on the rows beside it.
 */
#include <stdlib.h>

#include "vectors.h"

#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)

/* A tile is ROWS lines of LINE bytes: DEPTH inputs of each row, or two inputs of each of LANES outputs. */
enum { ROWS = 16, LINE = 64, TILE = ROWS * LINE, DEPTH = 32 };
/* A block of rows stays in the second-level cache while all panels pass over it. */
enum { BLOCK_BYTES = 768 * 1024, FEWEST_BYTES_AHEAD = 8192 };

/* `inputs` is a multiple of DEPTH, and `outputs` of 2 * LANES. */
struct product {
    const char *values, *panels;
    char *products;
    int64_t rows, inputs, outputs;
    int64_t bytes; /* of a value and a product */
};

/* One row into its line of the tiles [steps, pieces]. */
INLINE void split(const char *values, char *line, int64_t inputs, int64_t pieces, int bytes)
{
    for (int64_t at = 0; at < inputs; at += LANES) {
        floats rest = load_vector(values, at, bytes);
        for (int64_t piece = 0; piece < pieces; piece++) {
            words upper = (words)rest & 0xffff0000u;
            *(halves *)(line + (at / DEPTH * pieces + piece) * TILE + at % DEPTH * 2) = upper_halves(upper);
            rest -= (floats)upper;
        }
    }
}

/* Up to two tiles of rows times one panel. Meanwhile it fetches `lines` lines of weights a step, from `ahead` on. */
__attribute__((target("amx-tile,amx-bf16"))) static void multiply_panel(
    const char *tiles, const char *panel, int64_t steps, int64_t pieces, int two, const char *ahead, int64_t lines,
    floats sums[2 * ROWS][2])
{
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t step = 0; step < steps; step++, panel += 2 * TILE) {
        for (int64_t line = 0; line < lines; line++, ahead += LINE)
            __builtin_prefetch(ahead, 0, 2);
        _tile_loadd(6, panel, LINE);
        _tile_loadd(7, panel + TILE, LINE);
        for (int64_t piece = 0; piece < pieces; piece++, tiles += TILE) {
            _tile_stream_loadd(4, tiles, LINE);
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(1, 4, 7);
            if (two) {
                _tile_stream_loadd(5, tiles + steps * pieces * TILE, LINE);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
        }
    }
    _tile_stored(0, &sums[0][0], 2 * LINE);
    _tile_stored(1, &sums[0][1], 2 * LINE);
    if (two) {
        _tile_stored(2, &sums[ROWS][0], 2 * LINE);
        _tile_stored(3, &sums[ROWS][1], 2 * LINE);
    }
}

__attribute__((target("amx-tile"))) static void configure_tiles(void)
{
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t line_bytes[16];
        uint8_t lines[16];
    } shapes = {1, {0}, {[0 ... 7] = LINE}, {[0 ... 7] = ROWS}};
    _tile_loadconfig(&shapes);
}

/* oneDNN expects to find the tiles as it left them, or released. */
__attribute__((target("amx-tile"))) static void release_tiles(void) { _tile_release(); }

INLINE void multiply_block(const struct product *call, int64_t first, int64_t rows, char *tiles, int bytes)
{
    int64_t inputs = call->inputs, outputs = call->outputs, steps = inputs / DEPTH, pieces = bytes == 4 ? 3 : 1;
    int64_t row_tile = steps * pieces * TILE, size = steps * 2 * TILE, pairs = (rows + 2 * ROWS - 1) / (2 * ROWS);
    int64_t lines = (2 * ROWS + pairs - 1) / pairs, distance = pairs > 1 ? size : FEWEST_BYTES_AHEAD;
    floats sums[2 * ROWS][2] __attribute__((aligned(LINE)));
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
        char *line = tiles + row / ROWS * row_tile + row % ROWS * LINE;
        split(call->values + (first + row) * inputs * bytes, line, inputs, pieces, bytes);
    }
#pragma omp for schedule(static)
    for (int64_t number = 0; number < outputs / (2 * LANES); number++)
        for (int64_t pair = 0, start = 0; pair < pairs; pair++, start += 2 * ROWS) {
            const char *panel = call->panels + number * size, *ahead = panel + distance + pair * steps * lines * LINE;
            multiply_panel(tiles + 2 * pair * row_tile, panel, steps, pieces, rows - start > ROWS, ahead, lines, sums);
            for (int64_t row = 0; row < 2 * ROWS && start + row < rows; row++)
                for (int half = 0; half < 2; half++) {
                    int64_t at = (first + start + row) * outputs + (2 * number + half) * LANES;
                    store_vector(call->products, at, bytes, sums[row][half]);
                }
        }
}

void multiply_tiles(const struct product *call)
{
    int64_t row_bytes = call->inputs * (call->bytes == 4 ? 6 : 2);
    int64_t block = (BLOCK_BYTES / row_bytes / (2 * ROWS) + 1) * 2 * ROWS;
    char *tiles = aligned_alloc(LINE, block * row_bytes);
    if ((out_of_memory = !tiles))
        return;
#pragma omp parallel
    {
        configure_tiles();
        for (int64_t first = 0; first < call->rows; first += block) {
            int64_t rows = call->rows - first < block ? call->rows - first : block;
            if (call->bytes == 4)
                multiply_block(call, first, rows, tiles, 4);
            else
                multiply_block(call, first, rows, tiles, 2);
        }
        release_tiles();
    }
    free(tiles);
}
#endif
