// What every library that Python loads has in common.
#pragma once

#define EXPORT __attribute__((visibility("default")))

// Of what Python sees: the exported functions and `Shared`. It gives a stale build away.
enum { KERNELS_VERSION = 5 };
EXPORT extern const int kernels_version;
