/* A matrix product of any strides. It runs on the same threads as the fused kernels, because a second
 * pool, such as BLAS's, would spin while this one works. The order of a sum never depends on the threads. */

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, TILE_ROWS = 12, TILE_VECTORS = 2 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, TILE_ROWS = 6, TILE_VECTORS = 2 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, TILE_ROWS = 6, TILE_VECTORS = 4 };
#else
enum { VECTOR_BYTES = 16, TILE_ROWS = 6, TILE_VECTORS = 2 };
#endif
enum { WIDTH = VECTOR_BYTES / sizeof(T), TILE_COLUMNS = WIDTH * TILE_VECTORS, FEW_ROWS = TILE_ROWS / 3 };
enum { PACKED_ROWS = 48, LINE = 64 / sizeof(T), STEPS_AHEAD = 8, STREAMS = 8 };

typedef T vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
typedef T quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef __typeof__(_Generic((T)0, f32: (i32)0, f64: (i64)0)) quad_order __attribute__((vector_size(sizeof(quad))));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_order){__VA_ARGS__})
#endif
/* With 16 registers, GCC would load every factor first and then spill the sums. */
#ifdef __x86_64__
#define KEEP_ORDER(sum) __asm__ volatile("" : "+v"(sum))
#else
#define KEEP_ORDER(sum)
#endif
#define UNROLL _Pragma("GCC unroll 16")

struct plan {
    i64 rows, columns, depth, left_row, left_depth, right_depth, right_column;
    i64 block_rows, block_columns, blocks, chunks, batch_axes;
    struct { i64 length, left, right; } batch[];
};

/* `count` is a constant, so the sums live in registers. Rows past `rows` repeat the last and are dropped. */
RT_INLINE void multiply_tile(const int count, const T *left, i64 row_step, i64 depth_step, const T *panel,
                             i64 depth, T *out, i64 out_step, i64 rows, i64 columns, int is_first) {
    vector sums[TILE_ROWS][TILE_VECTORS];
    i64 starts[TILE_ROWS];
    UNROLL for (int i = 0; i < count; i++) {
        starts[i] = rt_minimum(i, rows - 1) * row_step;
        __builtin_prefetch(out + rt_minimum(i, rows - 1) * out_step, 1);
        __builtin_prefetch(out + rt_minimum(i, rows - 1) * out_step + TILE_COLUMNS - 1, 1);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = (vector){0};
    }
    _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, left += depth_step, panel += TILE_COLUMNS) {
        UNROLL for (int j = 0; j < TILE_COLUMNS; j += LINE) __builtin_prefetch(panel + STEPS_AHEAD * TILE_COLUMNS + j);
        UNROLL for (int i = 0; i < count; i++) {
            const T factor = left[starts[i]];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                sums[i][v] += factor * ((const vector *)panel)[v];
                KEEP_ORDER(sums[i][v]);
            }
        }
    }
    T edge[TILE_ROWS][TILE_COLUMNS];
    const int is_whole = rows >= count && columns == TILE_COLUMNS;
    UNROLL for (int i = 0; i < count; i++) {
        vector *to = (vector *)(is_whole ? out + i * out_step : edge[i]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            if (is_whole && !is_first) sums[i][v] += to[v];
            to[v] = sums[i][v];
        }
    }
    if (is_whole) return;
    for (i64 i = 0; i < rt_minimum(rows, count); i++) {
        if (is_first) __builtin_memcpy(out + i * out_step, edge[i], columns * sizeof(T));
        else RT_VECTOR_LOOP for (i64 j = 0; j < columns; j++) out[i * out_step + j] += edge[i][j];
    }
}

/* Lay `lines` strided lines side by side, `span` elements for each step of the depth. */
RT_INLINE void pack(const int span, T *restrict to, const T *restrict from, i64 line_step, i64 depth_step,
                    i64 lines, i64 depth) {
    if (lines == span && line_step == 1) {
        for (i64 k = 0; k < depth; k++) __builtin_memcpy(to + k * span, from + k * depth_step, span * sizeof(T));
        return;
    }
    if (lines < span) __builtin_memset(to, 0, depth * span * sizeof(T));
    /* So many lines, for so many steps, are turned four by four. */
    const i64 turned = depth_step == 1 ? lines / 4 * 4 : 0, steps = depth / 4 * 4;
    for (i64 j = 0; j < turned; j += 4) {
        const T *at = from + j * line_step;
        for (i64 d = 0; d < steps; d += 4) {
            const quad a = *(const quad *)(at + d), b = *(const quad *)(at + line_step + d);
            const quad c = *(const quad *)(at + 2 * line_step + d), e = *(const quad *)(at + 3 * line_step + d);
            const quad low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
            const quad low_ce = SHUFFLE(c, e, 0, 4, 1, 5), high_ce = SHUFFLE(c, e, 2, 6, 3, 7);
            *(quad *)(to + d * span + j) = SHUFFLE(low_ab, low_ce, 0, 1, 4, 5);
            *(quad *)(to + (d + 1) * span + j) = SHUFFLE(low_ab, low_ce, 2, 3, 6, 7);
            *(quad *)(to + (d + 2) * span + j) = SHUFFLE(high_ab, high_ce, 0, 1, 4, 5);
            *(quad *)(to + (d + 3) * span + j) = SHUFFLE(high_ab, high_ce, 2, 3, 6, 7);
        }
    }
    for (i64 k = turned == lines ? steps : 0; k < depth; k++) {
        if (line_step == 1) __builtin_memcpy(to + k * span, from + k * depth_step, lines * sizeof(T));
        else for (i64 j = k < steps ? turned : 0; j < lines; j++)
            to[k * span + j] = from[j * line_step + k * depth_step];
    }
}

/* Pack many lines. Where they are adjacent, a few steps of all of them go together, to read memory in order. */
RT_INLINE void pack_block(const int span, T *to, const T *from, i64 line_step, i64 depth_step, i64 lines, i64 depth) {
    const i64 steps = line_step == 1 ? 8 : depth;
    for (i64 k = 0; k < depth; k += steps)
        for (i64 j = 0; j < lines; j += span)
            pack(span, to + j * depth + k * span, from + j * line_step + k * depth_step, line_step, depth_step,
                 rt_minimum(span, lines - j), rt_minimum(steps, depth - k));
}

static __attribute__((noinline)) void multiply_strip(const T *left, i64 row_step, i64 depth_step, const T *panels,
                                                     i64 depth, T *out, i64 out_step, i64 rows, i64 columns,
                                                     int is_first) {
    for (i64 j = 0; j < columns; j += TILE_COLUMNS) {
        const i64 width = rt_minimum(TILE_COLUMNS, columns - j);
        const T *panel = panels + j * depth;
        /* A packed strip has constant steps, which spare a register for each row. */
        if (rows == TILE_ROWS && row_step == 1 && depth_step == TILE_ROWS)
            multiply_tile(TILE_ROWS, left, 1, TILE_ROWS, panel, depth, out + j, out_step, TILE_ROWS, width, is_first);
        else if (rows > 2 * FEW_ROWS)
            multiply_tile(TILE_ROWS, left, row_step, depth_step, panel, depth, out + j, out_step, rows, width,
                          is_first);
        else for (i64 i = 0; i < rows; i += FEW_ROWS)
            multiply_tile(FEW_ROWS, left + i * row_step, row_step, depth_step, panel, depth, out + i * out_step + j,
                          out_step, rows - i, width, is_first);
    }
}

static void multiply_block(const struct plan *plan, const T *left, const T *right, T *out, i64 rows, i64 columns,
                           T *scratch) {
    T *const strips = scratch, *const panels = scratch + PACKED_ROWS * DEPTH;
    const i64 slices = (plan->depth + DEPTH - 1) / DEPTH, slice = (plan->depth + slices - 1) / slices;
    /* Many rows in place crowd the registers and the cache's sets, which costs more than packing for a few tiles. */
    const int packs_left = plan->left_depth != 1 || (TILE_ROWS > 8 && columns >= 4 * TILE_COLUMNS);
    const i64 together = plan->left_depth == 1 ? TILE_ROWS : PACKED_ROWS;
    for (i64 k = 0; k < plan->depth; k += slice) {
        const i64 depth = rt_minimum(slice, plan->depth - k);
        pack_block(TILE_COLUMNS, panels, right + k * plan->right_depth, plan->right_column, plan->right_depth,
                   columns, depth);
        for (i64 i = 0; i < rows; i += TILE_ROWS) {
            const T *strip = left + i * plan->left_row + k * plan->left_depth;
            if (packs_left && i % together == 0)
                pack_block(TILE_ROWS, strips, strip, plan->left_row, plan->left_depth,
                           rt_minimum(together, rows - i), depth);
            multiply_strip(packs_left ? strips + i % together * depth : strip, packs_left ? 1 : plan->left_row,
                           packs_left ? TILE_ROWS : 1, panels, depth, out + i * plan->columns, plan->columns,
                           rt_minimum(TILE_ROWS, rows - i), columns, k == 0);
        }
    }
}

/* A few rows use each element of the right factor too seldom to repay packing it. The next two forms read it in
 * place, several lines at a time, at the speed of memory. Their sums too run for DEPTH steps before they start anew. */

RT_INLINE void add_multiples(const int count, T *restrict sums, const T *left, i64 left_step, const T *restrict right,
                             i64 right_step, i64 columns) {
    T factors[STREAMS];
    UNROLL for (int k = 0; k < count; k++) factors[k] = left[k * left_step];
    for (i64 j = 0; j < columns; j += WIDTH) {
        /* The last vector overlaps the columns before it, even those of another block, and has sums of its own. */
        const T *from = right + rt_minimum(j, columns - WIDTH);
        vector sum = *(vector *)(sums + j);
        UNROLL for (int k = 0; k < count; k++) sum += factors[k] * *(const vector *)(from + k * right_step);
        *(vector *)(sums + j) = sum;
    }
}

/* For a right factor whose rows are contiguous, and at least a vector long. */
RT_INLINE void stream_rows(const struct plan *plan, const T *left, const T *right, T *out, i64 rows, i64 columns,
                           T *sums) {
    const i64 whole = columns / WIDTH * WIDTH, span = whole + WIDTH, down = plan->right_depth, along = plan->left_depth;
    for (i64 start = 0; start < plan->depth; start += DEPTH) {
        const i64 end = rt_minimum(start + DEPTH, plan->depth);
        __builtin_memset(sums, 0, rows * span * sizeof(T));
        for (i64 k = start; k < end; k += k + STREAMS <= end ? STREAMS : 1)
            for (i64 i = 0; i < rows; i++) {
                const T *factors = left + i * plan->left_row + k * along, *lines = right + k * down;
                if (k + STREAMS <= end) add_multiples(STREAMS, sums + i * span, factors, along, lines, down, columns);
                else add_multiples(1, sums + i * span, factors, along, lines, down, columns);
            }
        for (i64 i = 0; i < rows; i++) {
            T *to = out + i * plan->columns, *from = sums + i * span;
            __builtin_memmove(from + whole, from + span - (columns - whole), (columns - whole) * sizeof(T));
            RT_VECTOR_LOOP for (i64 j = 0; j < columns; j++) to[j] = start ? to[j] + from[j] : from[j];
        }
    }
}

RT_INLINE T total_of(vector sums) {
    T lanes[WIDTH];
    *(vector *)lanes = sums;
    UNROLL for (int half = WIDTH / 2; half; half /= 2)
        for (int n = 0; n < half; n++) lanes[n] += lanes[n + half];
    return lanes[0];
}

/* For factors that are both contiguous along the depth. Columns past the last repeat it and are dropped. */
RT_INLINE void stream_columns(const struct plan *plan, const T *left, const T *right, T *out, i64 rows, i64 columns,
                              T *scratch) {
    const i64 whole = plan->depth / WIDTH * WIDTH, across = plan->right_column;
    for (i64 j = 0; j < columns; j += STREAMS)
        for (i64 i = 0; i < rows; i++) {
            const T *row = left + i * plan->left_row, *lines[STREAMS];
            T totals[STREAMS] = {0};
            UNROLL for (int n = 0; n < STREAMS; n++) lines[n] = right + rt_minimum(j + n, columns - 1) * across;
            for (i64 k = 0; k < whole;) {
                vector sums[STREAMS];
                UNROLL for (int n = 0; n < STREAMS; n++) sums[n] = (vector){0};
                for (const i64 end = rt_minimum(k + DEPTH * WIDTH, whole); k < end; k += WIDTH)
                    UNROLL for (int n = 0; n < STREAMS; n++)
                        sums[n] += *(const vector *)(row + k) * *(const vector *)(lines[n] + k);
                UNROLL for (int n = 0; n < STREAMS; n++) totals[n] += total_of(sums[n]);
            }
            for (i64 k = whole; k < plan->depth; k++)
                UNROLL for (int n = 0; n < STREAMS; n++) totals[n] += row[k] * lines[n][k];
            for (int n = 0; n < rt_minimum(STREAMS, columns - j); n++) out[i * plan->columns + j + n] = totals[n];
        }
}

#ifndef MULTIPLY
#define MULTIPLY multiply_block
#endif

int RT_KERNEL(char *const *args, i64 chunk, char *scratch) {
    const struct plan *plan = (const void *)args[0];
    const i64 down = (plan->rows + plan->block_rows - 1) / plan->block_rows;
    const i64 across = (plan->columns + plan->block_columns - 1) / plan->block_columns;
    const i64 end = (chunk + 1) * plan->blocks / plan->chunks;
    for (i64 block = chunk * plan->blocks / plan->chunks; block < end; block++) {
        const i64 row = block / across % down * plan->block_rows, column = block % across * plan->block_columns;
        i64 matrix = block / across / down;
        const T *left = (const T *)args[1] + row * plan->left_row;
        const T *right = (const T *)args[2] + column * plan->right_column;
        T *out = (T *)args[3] + (matrix * plan->rows + row) * plan->columns + column;
        for (i64 axis = plan->batch_axes - 1; axis >= 0; matrix /= plan->batch[axis--].length) {
            left += matrix % plan->batch[axis].length * plan->batch[axis].left;
            right += matrix % plan->batch[axis].length * plan->batch[axis].right;
        }
        MULTIPLY(plan, left, right, out, rt_minimum(plan->block_rows, plan->rows - row),
                 rt_minimum(plan->block_columns, plan->columns - column), (T *)scratch);
    }
    return 0;
}
