// dots.h for AVX2 and AVX-512, with VNNI and without.
#pragma once

enum { PAIRS_PAY = 1 };  // two bands at once share the work of spreading `q` over the lanes

#ifdef WITH_AVX512
typedef __m512i Bytes;
#define X86(name) _mm512_##name
#define VNNI_DOT _mm512_dpbusd_epi32
#else
typedef __m256i Bytes;
#define X86(name) _mm256_##name
#define VNNI_DOT _mm256_dpbusd_avx_epi32
#endif

// Sums have their lanes' own type, or GCC copies them from register to register at every step.
typedef int16_t Shorts __attribute__((vector_size(sizeof(Bytes))));
typedef int32_t Ints __attribute__((vector_size(sizeof(Bytes))));

// Keeps the rows interleaved. The compiler's own order is a fifth slower.
#ifndef KEEP_ORDER
#define KEEP_ORDER(sum) __asm__ volatile("" : "+v"(sum))
#endif

INLINE Bytes no_bytes(void) { return X86(set1_epi32)(0); }
INLINE Bytes either(Bytes a, Bytes b) { return a | b; }

INLINE Bytes load_bytes(const void *from) {
    Bytes x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Bytes field(Bytes x, int down, int mask) {
    return (down ? X86(srli_epi16)(x, down) : x) & X86(set1_epi8)((char)mask);
}

INLINE Bytes spliced(Bytes x, Bytes y, int up, int at) {
    if (up) y = up > 0 ? X86(slli_epi16)(y, up) : X86(srli_epi16)(y, -up);
    if (!at) return y;
    return x ^ ((x ^ y) & X86(set1_epi8)((char)(0xFF << at)));
}

#ifdef WITH_VNNI

typedef Ints Sum;

INLINE Bytes prepared(Bytes run, int bits) {
    return bits < 8 ? X86(slli_epi16)(run, 8 - bits) : run;
}

INLINE void add_run(Sum *sum, Bytes run, Bytes q, int bits) {
    (void)bits;
    *sum = (Ints)VNNI_DOT((Bytes)*sum, run, q);
    KEEP_ORDER(*sum);
}

INLINE Bytes total(Sum sum, int bits) {
    (void)bits;
    return (Bytes)sum;
}

#else

typedef struct {
    Shorts narrow;  // for weights of fewer than 8 bits: see `Activation`
    Ints whole;
} Sum;

INLINE Bytes prepared(Bytes run, int bits) {
    (void)bits;
    return run;
}

INLINE void add_run(Sum *sum, Bytes run, Bytes q, int bits) {
    const Bytes pairs = X86(maddubs_epi16)(run, q);
    if (bits < 8) {
        sum->narrow += (Shorts)pairs;
        KEEP_ORDER(sum->narrow);
    } else {
        sum->whole += (Ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
        KEEP_ORDER(sum->whole);
    }
}

INLINE Bytes total(Sum sum, int bits) {
    const Bytes factor = X86(set1_epi16)((short)(1 << (8 - bits)));
    return bits < 8 ? X86(madd_epi16)((Bytes)sum.narrow, factor) : (Bytes)sum.whole;
}

#endif

INLINE void dots(Wide out[][MAX_DOTS], Bytes weights[][RUNS], int bands, const Activation *a,
                 int rows, Runs runs, int bits) {
    Sum sums[MAX_BANDS][MAX_DOTS] = {0};
    FOR_UNROLLED (int run = runs.first; run < runs.end; run++)
        FOR_UNROLLED (int row = 0; row < rows; row++) {
            int32_t four;
            memcpy(&four, a[row].q + 4 * run, sizeof four);
            const Bytes q = X86(set1_epi32)(four);
            FOR_UNROLLED (int band = 0; band < bands; band++)
                add_run(&sums[band][row], weights[band][run], q, bits);
        }
    FOR_UNROLLED (int row = 0; row < rows; row++)
        FOR_UNROLLED (int band = 0; band < bands; band++)
            out[band][row] = X86(cvtepi32_ps)(total(sums[band][row], bits));
}
