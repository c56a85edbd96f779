// Which instruction sets this CPU and its operating system can run. This file is a library of its
// own, compiled for the oldest CPU of its architecture.
#include "cpu.h"

#include <stddef.h>

const int kernels_version = KERNELS_VERSION;

typedef struct {
    const char *name;
    Features needs;
} Set;

#ifdef __x86_64__
#include <cpuid.h>

enum {
    YMM_STATE = 0x06,  // in XCR0: the system saves these registers when it switches threads
    ZMM_STATE = 0xE6,
    BASICS = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_OSXSAVE | bit_AVX |
             bit_FMA | bit_F16C,
    AVX_VNNI = 1 << 4,  // older compilers have no name for it
};
#define AVX512 (bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)

static const Set SETS[] = {
    {"avx512-vnni", {{BASICS, AVX512, bit_AVX512VNNI, 0, ZMM_STATE}}},
    {"avx512", {{BASICS, AVX512, 0, 0, ZMM_STATE}}},
    {"avx-vnni", {{BASICS, bit_AVX2, 0, AVX_VNNI, YMM_STATE}}},
    {"avx2", {{BASICS, bit_AVX2, 0, 0, YMM_STATE}}},
};

static Features present(void) {
    Features has = {0};
    uint32_t *word = has.words, subleaves = 0, unused;
    __get_cpuid(1, &unused, &unused, &word[0], &unused);
    __get_cpuid_count(7, 0, &subleaves, &word[1], &word[2], &unused);
    if (subleaves >= 1) __get_cpuid_count(7, 1, &word[3], &unused, &unused, &unused);
    if (word[0] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(word[4]), "=d"(unused) : "c"(0));
    return has;
}

#else
#include <sys/auxv.h>

enum {
    NEON = HWCAP_FP | HWCAP_ASIMD,
    DOTPROD = NEON | HWCAP_ATOMICS | HWCAP_ASIMDDP,  // it is compiled for Armv8.2, with its atomics
    I8MM = 1 << 13,                                  // older C libraries have no name for it
};

static const Set SETS[] = {
    {"neon-i8mm", {{DOTPROD, I8MM}}},
    {"neon-dotprod", {{DOTPROD}}},
    {"neon", {{NEON}}},
};

static Features present(void) { return (Features){{getauxval(AT_HWCAP), getauxval(AT_HWCAP2)}}; }

#endif

const char *set_for(const Features *has, int rank) {
    for (const Set *set = SETS; set < SETS + sizeof SETS / sizeof *SETS; set++) {
        uint32_t lacking = 0;
        for (int i = 0; i < FEATURE_WORDS; i++) lacking |= set->needs.words[i] & ~has->words[i];
        if (!lacking && !rank--) return set->name;
    }
    return NULL;
}

const char *cpu_set(int rank) {
    const Features has = present();
    return set_for(&has, rank);
}
