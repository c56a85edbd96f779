// dots.h for NEON: plain, with dot products, and with i8mm's 2 by 2 matrix products.
#pragma once

enum { PAIRS_PAY = 0 };  // one band's weights take half of the registers

typedef struct {
    uint8x16_t low, high;
} Bytes;

INLINE Bytes no_bytes(void) { return (Bytes){vdupq_n_u8(0), vdupq_n_u8(0)}; }

INLINE Bytes load_bytes(const void *from) {
    return (Bytes){vld1q_u8(from), vld1q_u8((const uint8_t *)from + 16)};
}

INLINE Bytes either(Bytes a, Bytes b) { return (Bytes){a.low | b.low, a.high | b.high}; }

INLINE Bytes field(Bytes x, int down, int mask) {
    return (Bytes){x.low >> down & (uint8_t)mask, x.high >> down & (uint8_t)mask};
}

INLINE Bytes spliced(Bytes x, Bytes y, int up, int at) {
    const uint8x16_t taken = vdupq_n_u8((uint8_t)(0xFF << at));
    y = up > 0 ? (Bytes){y.low << up, y.high << up} : (Bytes){y.low >> -up, y.high >> -up};
    return at ? (Bytes){vbslq_u8(taken, y.low, x.low), vbslq_u8(taken, y.high, x.high)} : y;
}

// The instructions are signed, so whole bytes lose their offset here, and `total` puts it back.
INLINE Bytes prepared(Bytes run, int bits) {
    return bits == 8 ? (Bytes){run.low ^ 128, run.high ^ 128} : run;
}

INLINE float32x4_t total(int32x4_t sum, const Activation *a, int bits) {
    return vcvtq_f32_s32(bits == 8 ? sum + a->offset : sum << (8 - bits));
}

// The four lines in one half of a run.
INLINE int8x16_t half_of(Bytes run, int half) {
    return vreinterpretq_s8_u8(half ? run.high : run.low);
}

#ifdef __ARM_FEATURE_DOTPROD

INLINE int32x4_t dot_run(int32x4_t sum, int8x16_t weights, int8x16_t q, int lane) {
    switch (lane) {
        case 0: return vdotq_laneq_s32(sum, weights, q, 0);
        case 1: return vdotq_laneq_s32(sum, weights, q, 1);
        case 2: return vdotq_laneq_s32(sum, weights, q, 2);
        default: return vdotq_laneq_s32(sum, weights, q, 3);
    }
}

INLINE Wide one_row(const Bytes weights[RUNS], const Activation *a, Runs runs, int bits) {
    int32x4_t sums[2] = {0};
    FOR_UNROLLED (int run = runs.first; run < runs.end; run++) {
        const int8x16_t q = vld1q_s8(a->q + 16 * (run / 4));
        FOR_UNROLLED (int half = 0; half < 2; half++)
            sums[half] = dot_run(sums[half], half_of(weights[run], half), q, run % 4);
    }
    return (Wide){total(sums[0], a, bits), total(sums[1], a, bits)};
}

#else

INLINE Wide one_row(const Bytes weights[RUNS], const Activation *a, Runs runs, int bits) {
    const int fit = bits == 8 ? 2 : runs.end - runs.first;  // how many products 16 bits can hold
    int32x4_t pairs[2][2] = {0};                            // two sums for each line
    FOR_UNROLLED (int first = runs.first; first < runs.end; first += fit) {
        int16x8_t columns[2][2] = {0};
        FOR_UNROLLED (int run = first; run < first + fit; run++) {
            int32_t four;
            memcpy(&four, a->q + 4 * run, sizeof four);
            const int8x16_t q = vreinterpretq_s8_s32(vdupq_n_s32(four));
            FOR_UNROLLED (int half = 0; half < 2; half++) {
                const int8x16_t lines = half_of(weights[run], half);
                columns[half][0] = vmlal_s8(columns[half][0], vget_low_s8(lines), vget_low_s8(q));
                columns[half][1] = vmlal_high_s8(columns[half][1], lines, q);
            }
        }
        FOR_UNROLLED (int i = 0; i < 4; i++)
            pairs[i / 2][i % 2] = vpadalq_s16(pairs[i / 2][i % 2], columns[i / 2][i % 2]);
    }
    return (Wide){total(vpaddq_s32(pairs[0][0], pairs[0][1]), a, bits),
                  total(vpaddq_s32(pairs[1][0], pairs[1][1]), a, bits)};
}

#endif

#ifdef __ARM_FEATURE_MATMUL_INT8

// The instruction takes 8 columns of two lines and of two rows, and gives line by line, row by row.
INLINE void two_rows(Wide out[2], const Bytes weights[RUNS], const Activation a[2], Runs runs,
                     int bits) {
    int32x4_t sums[2][2] = {0};
    FOR_UNROLLED (int run = runs.first; run < runs.end; run += 2) {
        const int8x16_t q = vcombine_s8(vld1_s8(a[0].q + 4 * run), vld1_s8(a[1].q + 4 * run));
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            const int32x4x2_t lines =
                vzipq_s32(vreinterpretq_s32_s8(half_of(weights[run], half)),
                          vreinterpretq_s32_s8(half_of(weights[run + 1], half)));
            FOR_UNROLLED (int i = 0; i < 2; i++)
                sums[half][i] = vmmlaq_s32(sums[half][i], vreinterpretq_s8_s32(lines.val[i]), q);
        }
    }
    const int32x4x2_t low = vuzpq_s32(sums[0][0], sums[0][1]);
    const int32x4x2_t high = vuzpq_s32(sums[1][0], sums[1][1]);
    FOR_UNROLLED (int row = 0; row < 2; row++)
        out[row] = (Wide){total(low.val[row], a + row, bits), total(high.val[row], a + row, bits)};
}

#endif

INLINE void dots(Wide out[][MAX_DOTS], Bytes weights[][RUNS], int bands, const Activation *a,
                 int rows, Runs runs, int bits) {
    FOR_UNROLLED (int band = 0; band < bands; band++) {
        int row = 0;
#ifdef __ARM_FEATURE_MATMUL_INT8
        FOR_UNROLLED (; row + 2 <= rows; row += 2)
            two_rows(out[band] + row, weights[band], a + row, runs, bits);
#endif
        FOR_UNROLLED (; row < rows; row++)
            out[band][row] = one_row(weights[band], a + row, runs, bits);
    }
}
