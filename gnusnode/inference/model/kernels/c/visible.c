#include "visible.h"

#include <stdlib.h>

enum { MINUS_INFINITY = 0xFC00 };

bool visible_init(Visible *v, int rows, int cells) {
    v->stride = (size_t)cells + CELL_STEP;
    v->stamps = calloc(cells, sizeof *v->stamps);
    v->order = calloc(cells, sizeof *v->order);
    v->cells = calloc(rows * v->stride, sizeof *v->cells);
    v->counts = calloc(rows, sizeof *v->counts);
    return v->stamps && v->order && v->cells && v->counts;
}

void visible_free(Visible *v) {
    free(v->stamps);
    free(v->order);
    free(v->cells);
    free(v->counts);
}

static int by_stamp(const void *a, const void *b) {
    const Column *first = a, *second = b;
    return (first->stamp > second->stamp) - (first->stamp < second->stamp);
}

static int order_columns(Visible *v, int slice) {
    const int32_t *cells = v->columns ? (int32_t *)v->columns->data + slice * v->mask->ne[0] : NULL;
    int count = 0;
    bool sorted = true;
    for (int column = 0; column < v->mask->ne[0]; column++) {
        const int32_t cell = cells ? cells[column] : column;
        if (cell < 0) continue;
        sorted &= !count || v->order[count - 1].stamp <= v->stamps[cell];
        v->order[count++] = (Column){v->stamps[cell], column, cell};
    }
    if (!sorted) qsort(v->order, count, sizeof *v->order, by_stamp);
    return count;
}

static void list_row(Visible *v, int row, int columns) {
    const uint16_t *mask = (uint16_t *)v->mask->data + row * v->mask->ne[0];
    int32_t *cells = v->cells + row * v->stride;
    int count = 0;
    for (const Column *c = v->order; c < v->order + columns; c++) {
        cells[count] = c->cell;
        count += mask[c->column] != MINUS_INFINITY;
    }
    v->counts[row] = count;
    for (int i = count; i % CELL_STEP; i++) cells[i] = cells[count - 1];
}

void visible_survey(Visible *v, int rows) {
    const int64_t *written = v->written->data;
    for (int row = 0; row < v->written->ne[0]; row++) v->stamps[written[row]] = ++v->clock;
    for (int slice = 0, row = 0; row < rows; slice++) {
        const int columns = order_columns(v, slice);
        for (int i = 0; i < v->mask->ne[1] && row < rows; i++) list_row(v, row++, columns);
    }
}
