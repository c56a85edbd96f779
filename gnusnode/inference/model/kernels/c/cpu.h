// The choice of an instruction set.
#pragma once
#include <stdint.h>

#include "library.h"

enum { FEATURE_WORDS = 5 };

// On x86: CPUID's ECX of leaf 1, EBX and ECX of leaf 7, and EAX of leaf 7.1; then XCR0.
// On Arm: Linux's HWCAP and HWCAP2.
typedef struct {
    uint32_t words[FEATURE_WORDS];
} Features;

// The sets that these features allow, fastest first. NULL past the last.
EXPORT const char *set_for(const Features *has, int rank);

// The same for this machine.
EXPORT const char *cpu_set(int rank);
