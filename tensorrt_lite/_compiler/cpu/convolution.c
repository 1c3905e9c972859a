/* A convolution as a matrix product: filters times patches. It follows tiles.c, and packs the
 * patches straight from the images, a block at a time. Every operand may have any strides. */

enum { MAX_PIXELS = PIXEL_BYTES / sizeof(T) + TILE_COLUMNS };

/* Output `i` reads position `start + i * stride + k * dilation` with tap `k`. The last three are steps in memory. */
struct sweep { i64 length, outputs, taps, start, stride, dilation, x, weight, out; };

/* A plain convolution. A transposed one has a phase for each position within its stride. */
struct phase {
    i64 blocks, groups, filters, pixels, depth, block_groups, block_filters, block_pixels;
    i64 x_size, x_start, weight_start, out_start;
    i64 x_image, x_group, x_channel, weight_group, weight_filter, weight_channel, out_image, out_group, out_filter;
    struct sweep down, across;
};

/* A vector of output pixels. What their first tap reads lies in a few pieces, each one load and one shuffle, and
 * every other tap reads the same pieces further on. */
struct pixels {
    lanes row, column;
    struct { lanes order, mask; } piece[WIDTH];
    i64 start[WIDTH], pieces, lowest, highest;
};

/* A slice of the depth: for each channel and tap, how far it is from the first. */
struct taps { i64 x[DEPTH], weight[DEPTH]; LANE row[DEPTH], column[DEPTH]; };

struct scratch {
    T panels[MAX_PIXELS * DEPTH], sums[MAX_FILTERS * MAX_PIXELS], strip[TILE_ROWS * DEPTH];
    struct pixels pixels[MAX_PIXELS / WIDTH];
    struct taps taps;
    i64 targets[MAX_PIXELS];
};
_Static_assert(sizeof(struct scratch) <= SCRATCH_BYTES, "the scratch is too small");

/* Lanes past `count` belong to no piece, and so are packed as zeros. */
static void find_pixels(const struct phase *p, i64 first, i64 count, i64 padded, struct scratch *s) {
    const struct sweep down = p->down, across = p->across;
    const i64 line = first / across.outputs;
    i64 j = first % across.outputs, i = line % down.outputs, n = line / down.outputs;
    for (i64 at = 0; at < padded; at++) {
        struct pixels *v = &s->pixels[at / WIDTH];
        const int lane = at % WIDTH;
        if (!lane) v->pieces = 0;
        if (at >= count) continue;
        const i64 row = down.start + i * down.stride, column = across.start + j * across.stride;
        const i64 place = n * p->x_image + row * down.x + column * across.x;
        if (!lane || (u64)(place - v->start[v->pieces - 1]) >= WIDTH) {
            v->lowest = lane ? rt_minimum(v->lowest, place) : place;
            v->highest = lane ? rt_maximum(v->highest, place) : place;
            v->piece[v->pieces].order = v->piece[v->pieces].mask = (lanes){0};
            v->start[v->pieces++] = place;
        }
        v->piece[v->pieces - 1].order[lane] = place - v->start[v->pieces - 1];
        v->piece[v->pieces - 1].mask[lane] = -1;
        v->row[lane] = row, v->column[lane] = column;
        s->targets[at] = n * p->out_image + i * down.out + j * across.out;
        if (++j == across.outputs) j = 0, i++;
        if (i == down.outputs) i = 0, n++;
    }
}

/* Returns whether these taps are adjacent in a filter. */
static int find_taps(const struct phase *p, i64 first, i64 count, struct taps *taps) {
    const struct sweep down = p->down, across = p->across;
    i64 j = first % across.taps, i = first / across.taps % down.taps, c = first / across.taps / down.taps;
    const i64 start = c * p->weight_channel + i * down.weight + j * across.weight;
    int are_adjacent = 1;
    for (i64 k = 0; k < count; k++) {
        taps->row[k] = i * down.dilation, taps->column[k] = j * across.dilation;
        taps->x[k] = c * p->x_channel + i * down.dilation * down.x + j * across.dilation * across.x;
        taps->weight[k] = c * p->weight_channel + i * down.weight + j * across.weight;
        are_adjacent &= taps->weight[k] == start + k;
        if (++j == across.taps) j = 0, i++;
        if (i == down.taps) i = 0, c++;
    }
    return are_adjacent;
}

/* Near the ends of the buffer, a whole vector cannot be loaded. */
static __attribute__((noinline)) void pack_by_lane(const struct pixels *v, const T *x, i64 at, const lanes *inside,
                                                   T *to) {
    *(lanes *)to = (lanes){0};
    for (i64 n = 0; n < v->pieces; n++)
        for (int j = 0; j < WIDTH; j++)
            if (v->piece[n].mask[j] & (*inside)[j]) to[j] = x[at + v->start[n] + v->piece[n].order[j]];
}

RT_INLINE lanes load_piece(const T *from, lanes order) {
    const vector piece = *(const vector *)from;
    return (lanes)shuffled(piece, piece, order);
}

RT_INLINE void pack_pixels(const i64 pieces, const struct phase *p, const struct pixels *restrict v,
                           const struct taps *restrict taps, i64 depth, const T *x, i64 start, T *restrict to,
                           i64 span) {
    typedef __typeof__(_Generic((T)0, f32: (u32)0, f64: (u64)0)) position;
    typedef position positions __attribute__((vector_size(VECTOR_BYTES)));
    const positions rows = (positions)v->row, columns = (positions)v->column;
    const position height = p->down.length, width = p->across.length;
    const i64 first = -v->lowest, last = p->x_size - WIDTH - v->highest;
    const lanes order = v->piece[0].order, mask = v->piece[0].mask;
    const T *const head = x + v->start[0];
    for (i64 k = 0; k < depth; k++, to += span) {
        const lanes inside = (rows + (position)taps->row[k] < height) & (columns + (position)taps->column[k] < width);
        const i64 at = start + taps->x[k];
        if (__builtin_expect(at < first || at > last, 0)) {
            pack_by_lane(v, x, at, (lanes[]){inside}, to);
            continue;
        }
        lanes found = load_piece(head + at, order) & mask;
        for (i64 n = 1; n < pieces; n++)
            found |= load_piece(x + at + v->start[n], v->piece[n].order) & v->piece[n].mask;
        *(lanes *)to = found & inside;
    }
}

static void pack_patches(const struct phase *p, struct scratch *s, i64 pixels, i64 depth, const T *x, i64 start) {
    for (i64 j = 0; j < pixels; j += WIDTH) {
        const struct pixels *v = &s->pixels[j / WIDTH];
        const i64 first = j - j % TILE_COLUMNS, span = panel_span(pixels - first);
        T *to = s->panels + first * depth + j - first;
        if (v->pieces == 1) pack_pixels(1, p, v, &s->taps, depth, x, start, to, span);
        else if (v->pieces == 2) pack_pixels(2, p, v, &s->taps, depth, x, start, to, span);
        else if (v->pieces == 3) pack_pixels(3, p, v, &s->taps, depth, x, start, to, span);
        else pack_pixels(v->pieces, p, v, &s->taps, depth, x, start, to, span);
    }
}

static void multiply_filters(const struct phase *p, struct scratch *s, const T *weight, i64 filters, i64 pixels,
                             i64 depth, int are_adjacent, int is_first) {
    const i64 *taps = s->taps.weight, step = p->weight_filter;
    struct strips strips = {weight + taps[0], step, 1, TILE_ROWS * step, filters, depth, s->sums, pixels, is_first};
    if (are_adjacent) return multiply_strips(&strips, s->panels, pixels);
    strips.left = s->strip, strips.row_step = DEPTH;
    for (i64 i = 0; i < filters; i += TILE_ROWS) {
        strips.rows = rt_minimum(TILE_ROWS, filters - i), strips.out = s->sums + i * pixels;
        for (i64 n = 0; n < strips.rows; n++)
            for (i64 k = 0; k < depth; k++) s->strip[n * DEPTH + k] = weight[(i + n) * step + taps[k]];
        multiply_strips(&strips, s->panels, pixels);
    }
}

static void store_sums(const struct phase *p, const struct scratch *s, T *out, i64 filters, i64 pixels, i64 padded) {
    const i64 *targets = s->targets;
    for (i64 j = 0, end; j < pixels; j = end) {
        const i64 step = j + 1 < pixels ? targets[j + 1] - targets[j] : 1;
        for (end = j + 1; end < pixels && targets[end] - targets[end - 1] == step;) end++;
        for (i64 i = 0; i < filters; i++) {
            const T *from = s->sums + i * padded + j;
            T *to = out + i * p->out_filter + targets[j];
            if (step == 1) __builtin_memcpy(to, from, (end - j) * sizeof(T));
            else for (i64 k = 0; k < end - j; k++) to[k * step] = from[k];
        }
    }
}

int RT_KERNEL(char *const *args, i64 chunk, char *scratch) {
    const struct phase *p = (const void *)args[0];
    for (; chunk >= p->blocks; p++) chunk -= p->blocks;
    struct scratch *s = (void *)scratch;
    const i64 down = (p->filters + p->block_filters - 1) / p->block_filters;
    const i64 across = (p->pixels + p->block_pixels - 1) / p->block_pixels;
    const i64 pixel = chunk % across * p->block_pixels, filter = chunk / across % down * p->block_filters;
    const i64 first_group = chunk / across / down * p->block_groups;
    const i64 pixels = rt_minimum(p->block_pixels, p->pixels - pixel);
    const i64 filters = rt_minimum(p->block_filters, p->filters - filter);
    const i64 padded = (pixels + WIDTH - 1) / WIDTH * WIDTH;
    const i64 slices = (p->depth + DEPTH - 1) / DEPTH, slice = slices ? (p->depth + slices - 1) / slices : 0;
    find_pixels(p, pixel, pixels, padded, s);
    if (!slices) __builtin_memset(s->sums, 0, filters * padded * sizeof(T));
    for (i64 group = first_group; group < rt_minimum(first_group + p->block_groups, p->groups); group++) {
        const T *weight = (const T *)args[2] + p->weight_start + group * p->weight_group + filter * p->weight_filter;
        for (i64 k = 0; k < p->depth; k += slice) {
            const i64 depth = rt_minimum(slice, p->depth - k);
            const int are_adjacent = find_taps(p, k, depth, &s->taps);
            pack_patches(p, s, padded, depth, (const T *)args[1], p->x_start + group * p->x_group);
            multiply_filters(p, s, weight, filters, padded, depth, are_adjacent, k == 0);
        }
        store_sums(p, s, (T *)args[3] + p->out_start + group * p->out_group + filter * p->out_filter, filters, pixels,
                   padded);
    }
    return 0;
}
