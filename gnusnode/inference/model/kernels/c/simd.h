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
#define wide_store store
#define wide_load_halves load_halves
#define wide_join_halves(first, second) load_halves(first)
#define wide_add add
#define wide_subtract subtract
#define wide_multiply multiply
#define wide_multiply_add multiply_add
#define wide_larger larger
#define wide_smaller smaller
#define wide_divide divide
#define wide_magnitude magnitude
#define wide_swap_pairs swap_pairs
#define wide_nearest nearest
#define wide_add_to_exponent add_to_exponent
#define wide_store_sums store_sums
#define on_each_side(x) (x)
#define first_side(x) (x)
#define last_side(x) (x)
#endif

enum { WIDE = sizeof(Wide) / sizeof(float), SIDES = WIDE / LANES };

// 2 to the power of x, to under a millionth. Clamped, so that no product becomes subnormal.
INLINE Wide wide_power_of_two(Wide x) {
    static const float series[] = {1.3400432e-3f, 9.6760366e-3f, 5.5503272e-2f,
                                   2.4022107e-1f, 6.9314718e-1f, 1.0f};
    x = wide_smaller(wide_larger(x, wide_splat(-64)), wide_splat(64));
    Wide whole = wide_nearest(x), fraction = wide_subtract(x, whole), sum = wide_splat(series[0]);
    FOR_UNROLLED (int i = 1; i < 6; i++)
        sum = wide_multiply_add(sum, fraction, wide_splat(series[i]));
    return wide_add_to_exponent(sum, whole);
}

INLINE Floats power_of_two(Floats x) { return first_side(wide_power_of_two(on_each_side(x))); }

#define LOG2_E 1.44269504f

INLINE Wide wide_silu(Wide x) {
    const Wide power = wide_power_of_two(wide_multiply(x, wide_splat(-LOG2_E)));
    return wide_divide(x, wide_add(wide_splat(1), power));
}

INLINE Floats silu(Floats x) { return first_side(wide_silu(on_each_side(x))); }

INLINE void prefetch_range(const void *from, size_t size) {
    for (size_t i = 0; i < size; i += CACHE_LINE) __builtin_prefetch((const char *)from + i);
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
