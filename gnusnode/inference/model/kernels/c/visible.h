// Which cells of the KV cache each row of a pass attends to, in the order of their positions.
#pragma once
#include <stdbool.h>

#include "ggml_abi.h"

enum { CELL_STEP = 8 };  // a row's list repeats its last cell up to a multiple of this

typedef struct {
    uint64_t stamp;
    int32_t column, cell;
} Column;

typedef struct {
    const Tensor *mask;     // [column, row of the slice, 1, slice]
    const Tensor *columns;  // [column, slice]: its cell or -1. Without it, columns are cells.
    const Tensor *written;  // [row]: the cell that the row is stored in

    // A sequence only grows at its end, so the order of writing is the order of positions.
    uint64_t clock, *stamps;
    Column *order;

    size_t stride;
    int32_t *cells, *counts;  // cells[row * stride + i], for i below counts[row]
} Visible;

bool visible_init(Visible *v, int rows, int cells);
void visible_free(Visible *v);

// Lists the first `rows`. Once a pass, for all the layers that share the mask.
void visible_survey(Visible *v, int rows);
