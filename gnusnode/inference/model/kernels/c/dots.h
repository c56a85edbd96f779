// Sums of products of bytes. They are whole numbers, so each instruction set may take its own way.
//
// Each header defines `Bytes`, which is four for each lane of a `Wide`, and:
//
//   PAIRS_PAY              whether `dots` is faster for each band if it is given two
//   no_bytes(), load_bytes(from), either(a, b)
//   field(x, down, mask)   (x >> down) & mask in each byte. The mask stays within the byte's bits
//   spliced(x, y, up, at)  in each byte, the bits of x below `at`, and from there those of y << up.
//                          A negative `up` shifts down, and leaves the top bits undefined
//   prepared(run, bits)    weights of that many bits, in the form that `dots` takes
//   dots(out, weights, bands, a, rows, runs, bits)
//                          for each line and row, the sum of (weight << (8 - bits)) * q
#pragma once
#include "activation.h"
#include "simd.h"

enum { RUNS = 8, MAX_BANDS = 2, MAX_DOTS = 4 };  // a run is 4 columns; `dots` takes up to 4 rows

typedef struct {
    int first, end;
} Runs;

#ifdef __x86_64__
#include "dots_x86.h"
#else
#include "dots_neon.h"
#endif
