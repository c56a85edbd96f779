// The kernels are written once, against these headers, and compiled once for each instruction set.
// Every set rounds alike. `Floats` has 8 lanes everywhere, since that fixes the order of sums
// across lanes. `Wide` is one `Floats`, or two side by side, for work in which the two never meet.
#pragma once
#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define FOR_UNROLLED _Pragma("GCC unroll 8") for

enum { LANES = 8, CACHE_LINE = 64 };
typedef uint16_t Half;

#ifdef __x86_64__
#include "simd_avx2.h"
#else
#include "simd_neon.h"
#endif

#ifdef WITH_AVX512
#include "simd_avx512.h"
#else
typedef Floats Wide;
#define wide_splat splat
#define wide_load load
#define wide_repeat load
#define wide_store store
#define wide_load_halves load_halves
#define wide_join_halves(first, second) load_halves(first)
#define wide_subtract subtract
#define wide_multiply multiply
#define wide_multiply_add multiply_add
#define wide_store_sums store_sums
#endif

enum { WIDE = sizeof(Wide) / sizeof(float), SIDES = WIDE / LANES };

// 2 to the power of x, to under a millionth. Clamped, so that no product becomes subnormal.
INLINE Floats power_of_two(Floats x) {
    static const float series[] = {1.3400432e-3f, 9.6760366e-3f, 5.5503272e-2f,
                                   2.4022107e-1f, 6.9314718e-1f, 1.0f};
    x = smaller(larger(x, splat(-64)), splat(64));
    Floats whole = nearest(x), fraction = subtract(x, whole), sum = splat(series[0]);
    FOR_UNROLLED (int i = 1; i < 6; i++) sum = multiply_add(sum, fraction, splat(series[i]));
    return add_to_exponent(sum, whole);
}

#define LOG2_E 1.44269504f

INLINE Floats silu(Floats x) {
    return divide(x, add(splat(1), power_of_two(multiply(x, splat(-LOG2_E)))));
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
