// Vectors of 8 floats or 32 bytes. The kernels are written once, against these two headers,
// which round alike.
#pragma once
#include <string.h>

#include "activation.h"

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define FOR_UNROLLED _Pragma("GCC unroll 8") for

enum { LANES = 8, CACHE_LINE = 64, MAX_DOTS = 4 };
typedef uint16_t Half;

#if defined(__AVX2__)
#include "simd_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "simd_neon.h"
#else
#error "The kernels need AVX2, or NEON with dot products."
#endif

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
