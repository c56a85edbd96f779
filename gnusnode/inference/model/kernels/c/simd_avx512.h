// simd.h's `Wide` for AVX-512.
#pragma once
#include <immintrin.h>

typedef __m512 Wide;

INLINE Wide wide_splat(float x) { return _mm512_set1_ps(x); }
INLINE Wide wide_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void wide_store(float *to, Wide x) { _mm512_storeu_ps(to, x); }
INLINE Wide wide_load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE Wide wide_join_halves(const void *first, const void *second) {
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128(first));
    return _mm512_cvtph_ps(_mm256_inserti128_si256(low, _mm_loadu_si128(second), 1));
}

INLINE Wide on_each_side(Floats x) { return _mm512_broadcast_f32x8(x); }
INLINE Floats first_side(Wide x) { return _mm512_castps512_ps256(x); }
INLINE Floats last_side(Wide x) { return _mm512_extractf32x8_ps(x, 1); }

INLINE Wide wide_add(Wide a, Wide b) { return _mm512_add_ps(a, b); }
INLINE Wide wide_subtract(Wide a, Wide b) { return _mm512_sub_ps(a, b); }
INLINE Wide wide_multiply(Wide a, Wide b) { return _mm512_mul_ps(a, b); }
INLINE Wide wide_multiply_add(Wide a, Wide b, Wide c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Wide wide_larger(Wide a, Wide b) { return _mm512_max_ps(a, b); }
INLINE Wide wide_smaller(Wide a, Wide b) { return _mm512_min_ps(a, b); }
INLINE Wide wide_divide(Wide a, Wide b) { return _mm512_div_ps(a, b); }
INLINE Wide wide_magnitude(Wide x) { return _mm512_abs_ps(x); }
INLINE Wide wide_swap_pairs(Wide x) { return _mm512_shuffle_ps(x, x, 0xB1); }
INLINE Wide wide_nearest(Wide x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
INLINE Wide wide_add_to_exponent(Wide x, Wide whole) { return _mm512_scalef_ps(x, whole); }

INLINE Wide wide_add_pairs(Wide a, Wide b) {
    return _mm512_add_ps(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xDD));
}

// `store_sums` of the four first sides, and then of the four second ones.
INLINE void wide_store_sums(float *to, const Wide x[4]) {
    const Wide sums = wide_add_pairs(wide_add_pairs(x[0], x[1]), wide_add_pairs(x[2], x[3]));
    store(to, add(_mm512_castps512_ps256(_mm512_shuffle_f32x4(sums, sums, 0x88)),
                  _mm512_castps512_ps256(_mm512_shuffle_f32x4(sums, sums, 0xDD))));
}
