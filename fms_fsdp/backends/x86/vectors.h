/* What the kernels share. Each takes one struct of 64-bit fields, which library.py fills in order. */
#include <immintrin.h>
#include <stdint.h>

/* The library holds the text of each of its sources between zeros, by which library.py tells a stale one. */
#define EMBED(file) __asm__(".pushsection .rodata\n.byte 0\n.incbin \"" file "\"\n.byte 0\n.popsection")
EMBED(__BASE_FILE__);
EMBED(__FILE__);

/* Set by a kernel that got no memory, in the thread that called it. */
extern _Thread_local int out_of_memory;

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

INLINE void fetch(const char *start, int64_t size)
{
    for (int64_t at = 0; at < size; at += 64)
        __builtin_prefetch(start + at, 0, 2);
}

INLINE floats all(float value) { return value - (floats){0}; }

INLINE halves upper_halves(words bits) { return __builtin_convertvector(bits >> 16, halves); }

/* A number in memory has 4 bytes, or 2 for a bfloat16, which is the upper half of a float32. */
INLINE floats load_vector(const char *start, int64_t at, int bytes)
{
    if (bytes == 4)
        return *(const floats *)(start + 4 * at);
#ifdef __AVX512F__ /* gcc would widen it in two halves */
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(start + 2 * at))) << 16);
#else
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(start + 2 * at))) << 16);
#endif
}

INLINE void store_vector(char *start, int64_t at, int bytes, floats values)
{
    words bits = (words)values;
    if (bytes == 4)
        *(floats *)(start + 4 * at) = values;
    else /* to the nearest, and ties to even */
        *(halves *)(start + 2 * at) = upper_halves(bits + 0x7fff + (bits >> 16 & 1));
}

INLINE floats where(ints condition, floats yes, floats no)
{
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

/* Lane i of the result is lane i ^ distance. */
INLINE floats swapped(floats values, int distance)
{
    ints order;
    UNROLLED(lane, LANES) order[lane] = lane ^ distance;
    return __builtin_shuffle(values, order);
}

INLINE float sum_of(floats values)
{
    UNROLLED(round, __builtin_ctz(LANES)) values += swapped(values, 1 << round);
    return values[0];
}

INLINE float largest_of(floats values)
{
    UNROLLED(round, __builtin_ctz(LANES)) {
        floats others = swapped(values, 1 << round);
        values = where(others > values, others, values);
    }
    return values[0];
}

/* To whole numbers, for sizes under 2^22. */
INLINE floats rounded(floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

/* e^x = 2^n e^r, with r so small that Taylor's series to its seventh power is exact in float32. */
INLINE floats exponential(floats x)
{
    ints vanishes = x < -87.0f;
    x = where(vanishes, all(0), where(x > 88.0f, all(88), x));
    floats n = rounded(x * 1.44269504f);
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts */
    floats series = all(1);
#pragma GCC unroll 7
    for (int power = 7; power > 0; power--)
        series = 1 + series * (r * (1.0f / power));
    return where(vanishes, all(0), series * (floats)((__builtin_convertvector(n, ints) + 127) << 23));
}
