// Stands in for AVX-512 and VNNI on a CPU with AVX2. It is included before the kernels' sources.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define KEEP_ORDER(sum) (void)(sum)  // there is no register to keep it in

// Debian 12's SIMDe lacks these. Each is made of AVX2's instructions on the halves.
static inline simde__m512 joined(__m256 low, __m256 high) {
    const __m256 halves[] = {low, high};
    return simde_mm512_loadu_ps(halves);
}

static inline __m256 half(simde__m512 x, int index) {
    __m256 halves[2];
    simde_mm512_storeu_ps(halves, x);
    return halves[index];
}

#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps half

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) \
    joined(_mm256_cvtph_ps(_mm256_castsi256_si128(x)), \
           _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))

#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(x)                                         \
    joined(_mm256_cvtepi32_ps((__m256i)half((simde__m512)(x), 0)), \
           _mm256_cvtepi32_ps((__m256i)half((simde__m512)(x), 1)))

#undef _mm512_shuffle_ps
#define _mm512_shuffle_ps(a, b, order)                       \
    joined(_mm256_shuffle_ps(half(a, 0), half(b, 0), order), \
           _mm256_shuffle_ps(half(a, 1), half(b, 1), order))

// Their aliases are missing, or take the wrong arguments.
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe's rounds twice.
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps(a, b, c)                                \
    joined(_mm256_fmadd_ps(half(a, 0), half(b, 0), half(c, 0)), \
           _mm256_fmadd_ps(half(a, 1), half(b, 1), half(c, 1)))

// The same instruction in another encoding.
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
