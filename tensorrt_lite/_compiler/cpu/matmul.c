/* A matrix product of any strides, which follows tiles.c. It runs on the same threads as the fused kernels, because a
 * second pool, such as BLAS's, would spin while this one works. The order of a sum never depends on the threads. */

enum { PACKED_ROWS = 48, STREAMS = 8 };

struct plan {
    i64 rows, columns, depth, left_row, left_depth, right_depth, right_column;
    /* The last block of each row or column of blocks takes what is left, be that more or less than the others. */
    i64 block_rows, block_columns, down, across, slice, packs_left, blocks, chunks, batch_axes;
    struct { i64 length, left, right; } batch[];
};

/* Columns that are contiguous along the depth are turned a square at a time. Those past the last repeat it. */
RT_INLINE void pack_turned(T *to, i64 span, const T *from, i64 across, i64 columns, i64 depth) {
    for (i64 k = 0; k < depth; k += WIDTH) {
        const i64 steps = rt_minimum(WIDTH, depth - k);
        held square[WIDTH];
        const T *line = from + k;
        RT_UNROLL for (int n = 0; n < WIDTH; n++, line += n < columns ? across : 0) square[n] = load_part(line, steps);
        RT_UNROLL for (int stage = 1; stage <= __builtin_ctz(WIDTH); stage++) {
            const LANE half = WIDTH >> stage;
            const lanes order = LANE_NUMBERS + ((LANE_NUMBERS & half) != 0 & WIDTH - half);
            RT_UNROLL for (int n = 0; n < WIDTH; n++) {
                if (n & half) continue;
                const vector a = square[n], b = square[n + half];
                square[n] = shuffled(a, b, order), square[n + half] = shuffled(a, b, order + half);
            }
        }
        /* What is written past the depth is overwritten by the next panel, or lies in the scratch's margin. */
        RT_UNROLL for (int n = 0; n < WIDTH; n++, to += span) *(vector *)to = square[n];
    }
}

OUTLINED void pack_panels(T *panels, const T *from, i64 down, i64 across, i64 columns, i64 depth) {
    if (across == 1) {
        const i64 whole = columns / TILE_COLUMNS * TILE_COLUMNS, span = panel_span(columns - whole);
        for (i64 k = 0; k < depth; k++, from += down) {
            for (i64 j = 0; j < whole; j += TILE_COLUMNS)
                RT_UNROLL for (int v = 0; v < TILE_COLUMNS; v += WIDTH)
                    *(vector *)(panels + j * depth + k * TILE_COLUMNS + v) = *(const vector *)(from + j + v);
            for (i64 j = whole; j < columns; j += WIDTH)
                *(vector *)(panels + whole * depth + k * span + j - whole) =
                    load_part(from + j, rt_minimum(WIDTH, columns - j));
        }
        return;
    }
    for (i64 j = 0; j < columns; j += WIDTH) {
        const i64 first = j / TILE_COLUMNS * TILE_COLUMNS, span = panel_span(columns - first);
        T *to = panels + first * depth + j - first;
        if (down == 1) pack_turned(to, span, from + j * across, across, columns - j, depth);
        else for (i64 k = 0; k < depth; k++)
            for (i64 n = 0; n < WIDTH; n++) to[k * span + n] = from[k * down + rt_minimum(j + n, columns - 1) * across];
    }
}

/* Whole strips of a left factor whose rows are adjacent. */
RT_INLINE void pack_strips(T *strips, const T *from, i64 along, i64 rows, i64 depth) {
    for (i64 k = 0; k < depth; k++, from += along) {
        for (i64 i = 0; i < rows; i += LINE) __builtin_prefetch(from + STEPS_AHEAD * along + i, 0, 2);
        for (i64 i = 0; i < rows; i += TILE_ROWS)
            __builtin_memcpy(strips + i * depth + k * TILE_ROWS, from + i, TILE_ROWS * sizeof(T));
    }
}

RT_INLINE void multiply_block(const struct plan *plan, const T *left, const T *right, T *out, i64 rows, i64 columns,
                              T *scratch) {
    T *const strips = scratch, *const panels = scratch + PACKED_ROWS * DEPTH;
    const i64 down = plan->left_row, along = plan->left_depth;
    for (i64 k = 0; k < plan->depth; k += plan->slice) {
        const i64 depth = rt_minimum(plan->slice, plan->depth - k);
        pack_panels(panels, right + k * plan->right_depth, plan->right_depth, plan->right_column, columns, depth);
        for (i64 i = 0, count; i < rows; i += count) {
            count = rt_minimum(PACKED_ROWS, rows - i);
            struct strips s = {left + i * down + k * along, down, along, TILE_ROWS * down, count, depth,
                               out + i * plan->columns, plan->columns, k == 0};
            if (plan->packs_left && count >= TILE_ROWS) {
                s.rows = count -= count % TILE_ROWS;
                pack_strips(strips, s.left, along, count, depth);
                s.left = strips, s.depth_step = TILE_ROWS, s.strip_step = TILE_ROWS * depth;
            }
            multiply_strips(&s, panels, columns);
        }
    }
}

/* A few rows use each element of the right factor too seldom to repay packing it. The next two forms read it in
 * place, several lines at a time, at the speed of memory. Their sums too run for DEPTH steps before they start anew. */

RT_INLINE void add_multiples(const int count, T *restrict sums, const T *left, i64 left_step, const T *restrict right,
                             i64 right_step, i64 columns) {
    T factors[STREAMS];
    RT_UNROLL for (int k = 0; k < count; k++) factors[k] = left[k * left_step];
    for (i64 j = 0; j < columns; j += WIDTH) {
        /* The last vector overlaps the columns before it, even those of another block, and has sums of its own. */
        const T *from = right + rt_minimum(j, columns - WIDTH);
        vector sum = *(vector *)(sums + j);
        RT_UNROLL for (int k = 0; k < count; k++) sum += factors[k] * *(const vector *)(from + k * right_step);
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

/* For factors that are both contiguous along the depth. Columns past the last repeat it and are dropped. */
RT_INLINE void stream_columns(const struct plan *plan, const T *left, const T *right, T *out, i64 rows, i64 columns,
                              T *scratch) {
    const i64 whole = plan->depth / WIDTH * WIDTH, across = plan->right_column;
    for (i64 j = 0; j < columns; j += STREAMS)
        for (i64 i = 0; i < rows; i++) {
            const T *row = left + i * plan->left_row, *lines[STREAMS];
            T totals[STREAMS] = {0};
            RT_UNROLL for (int n = 0; n < STREAMS; n++) lines[n] = right + rt_minimum(j + n, columns - 1) * across;
            for (i64 k = 0; k < whole;) {
                held sums[STREAMS];
                RT_UNROLL for (int n = 0; n < STREAMS; n++) sums[n] = (vector){0};
                for (const i64 end = rt_minimum(k + DEPTH * WIDTH, whole); k < end; k += WIDTH)
                    RT_UNROLL for (int n = 0; n < STREAMS; n++)
                        sums[n] += *(const vector *)(row + k) * *(const vector *)(lines[n] + k);
                RT_UNROLL for (int n = 0; n < STREAMS; n++) totals[n] += total_of(sums[n]);
            }
            for (i64 k = whole; k < plan->depth; k++)
                RT_UNROLL for (int n = 0; n < STREAMS; n++) totals[n] += row[k] * lines[n][k];
            for (int n = 0; n < rt_minimum(STREAMS, columns - j); n++) out[i * plan->columns + j + n] = totals[n];
        }
}

int RT_KERNEL(char *const *args, i64 chunk, char *scratch) {
    const struct plan *plan = (const void *)args[0];
    const i64 end = (chunk + 1) * plan->blocks / plan->chunks;
    for (i64 block = chunk * plan->blocks / plan->chunks; block < end; block++) {
        i64 matrix = block;
        const i64 j = take_digit(&matrix, plan->across), i = take_digit(&matrix, plan->down);
        const i64 row = i * plan->block_rows, column = j * plan->block_columns;
        const T *left = (const T *)args[1] + row * plan->left_row;
        const T *right = (const T *)args[2] + column * plan->right_column;
        T *out = (T *)args[3] + (matrix * plan->rows + row) * plan->columns + column;
        for (i64 axis = plan->batch_axes - 1; axis >= 0; axis--) {
            const i64 n = take_digit(&matrix, plan->batch[axis].length);
            left += n * plan->batch[axis].left, right += n * plan->batch[axis].right;
        }
        MULTIPLY(plan, left, right, out, i + 1 < plan->down ? plan->block_rows : plan->rows - row,
                 j + 1 < plan->across ? plan->block_columns : plan->columns - column, (T *)scratch);
    }
    return 0;
}
