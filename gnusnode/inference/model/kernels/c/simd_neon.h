// simd.h for AArch64. Each vector is two registers.
#pragma once
#include <arm_neon.h>

typedef struct {
    float32x4_t low, high;
} Floats;

#define EACH(f, x) ((Floats){f((x).low), f((x).high)})
#define BOTH(f, a, b) ((Floats){f((a).low, (b).low), f((a).high, (b).high)})

INLINE Floats splat(float x) { return (Floats){vdupq_n_f32(x), vdupq_n_f32(x)}; }
INLINE Floats load(const float *from) { return (Floats){vld1q_f32(from), vld1q_f32(from + 4)}; }
INLINE void store(float *to, Floats x) {
    vst1q_f32(to, x.low);
    vst1q_f32(to + 4, x.high);
}

INLINE Floats load_halves(const void *from) {
    float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(from));
    return (Floats){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

INLINE void store_halves(void *to, Floats x) {
    vst1q_u8(to, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.low), x.high)));
}

INLINE float from_half(Half x) {
    return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(x))), 0);
}

INLINE Floats add(Floats a, Floats b) { return BOTH(vaddq_f32, a, b); }
INLINE Floats subtract(Floats a, Floats b) { return BOTH(vsubq_f32, a, b); }
INLINE Floats multiply(Floats a, Floats b) { return BOTH(vmulq_f32, a, b); }
INLINE Floats divide(Floats a, Floats b) { return BOTH(vdivq_f32, a, b); }
INLINE Floats larger(Floats a, Floats b) { return BOTH(vmaxq_f32, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return BOTH(vminq_f32, a, b); }
INLINE Floats magnitude(Floats x) { return EACH(vabsq_f32, x); }
INLINE Floats nearest(Floats x) { return EACH(vrndnq_f32, x); }
INLINE Floats swap_pairs(Floats x) { return EACH(vrev64q_f32, x); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

INLINE float32x4_t add_to_exponent4(float32x4_t x, float32x4_t whole) {
    int32x4_t exponent = vshlq_n_s32(vcvtq_s32_f32(whole), 23);
    return vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(x), exponent));
}

INLINE Floats add_to_exponent(Floats x, Floats whole) { return BOTH(add_to_exponent4, x, whole); }

INLINE float sum_lanes(Floats x) {
    float32x4_t four = vaddq_f32(x.low, x.high);
    return vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}

INLINE float largest_lane(Floats x) { return vmaxvq_f32(vmaxq_f32(x.low, x.high)); }

// The sums of the lanes of four vectors.
INLINE void store_sums(float *to, const Floats x[4]) {
    Floats first = BOTH(vpaddq_f32, x[0], x[1]), second = BOTH(vpaddq_f32, x[2], x[3]);
    Floats sums = BOTH(vpaddq_f32, first, second);
    vst1q_f32(to, vaddq_f32(sums.low, sums.high));
}

// 32 whole numbers, as bytes.
INLINE void store_bytes(void *to, const Floats x[4]) {
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        int16x8_t eight =
            vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(x[i].low)), vcvtq_s32_f32(x[i].high));
        vst1_s8((int8_t *)to + LANES * i, vmovn_s16(eight));
    }
}

INLINE void relax(void) { __asm__ volatile("yield"); }
