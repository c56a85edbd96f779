// Whether this build gives the bytes that every other does, on this CPU.
#pragma once
#include <stdint.h>

#include "library.h"

// Of the results of some fixed work. 0 if memory is short.
EXPORT uint64_t kernels_digest(void);
