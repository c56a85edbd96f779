// All that may be used before the CPU is known to be good enough.
#include "plan.h"

const int kernels_version = 3;

#if defined(__x86_64__)

__attribute__((target("no-avx"))) const char *kernels_name(void) {
    __builtin_cpu_init();
    // Every CPU with these two has F16C, which older compilers cannot ask for.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "avx2" : NULL;
}

#elif defined(__linux__)
#include <sys/auxv.h>

const char *kernels_name(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon" : NULL; }

#else

const char *kernels_name(void) { return NULL; }

#endif
