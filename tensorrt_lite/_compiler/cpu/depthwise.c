/* A convolution of one channel at a time, and the gradient of its weights. It follows tiles.c.
 *
 * A band of an image is copied amid zeros, as one sheet for each position within the stride. A tap then reads at one
 * distance from every pixel, so vectors run on from row to row. What they give between two rows is dropped. */

enum { RUN = 4 };

/* Pixel `i` meets position `start + i * stride + k * dilation` with tap `k`. The last three are steps in memory. */
struct sweep { i64 length, pixels, taps, start, stride, dilation, x, pixel, tap; };

/* The pixels are the results and the taps the weights, or the other way round if IS_GRADIENT. */
struct phase {
    i64 chunks, jobs, images, groups, filters, band, pitch, sheet;
    i64 x_start, x_image, x_group, pixel_start, pixel_image, pixel_group, pixel_filter;
    i64 tap_start, tap_group, tap_filter;
    struct sweep down, across;
};

struct scratch {
    T sheets[MAX_SHEETS + RUN * WIDTH], pixels[MAX_SHEETS + RUN * WIDTH];
    LANE is_pixel[MAX_SHEETS + RUN * WIDTH];
    i64 distances[MAX_TAPS], places[MAX_TAPS];
};
_Static_assert(sizeof(struct scratch) <= SCRATCH_BYTES, "the scratch is too small");

OUTLINED void copy_rows(T *to, i64 to_row, i64 to_step, const T *from, i64 from_row, i64 from_step, i64 rows,
                        i64 columns) {
    for (; rows > 0; rows--, to += to_row, from += from_row) {
        i64 j = 0;
        for (; to_step == 1 && from_step == 1 && j < columns; j += WIDTH) {
            const i64 count = rt_minimum(WIDTH, columns - j);
            store_part(to + j, load_part(from + j, count), count);
        }
        for (; to_step == 1 && from_step == 2 && j < columns; j += WIDTH) {
            const i64 count = rt_minimum(WIDTH, columns - j), reach = 2 * count - 1;
            const vector low = load_part(from + 2 * j, rt_minimum(WIDTH, reach));
            const vector high = reach > WIDTH ? load_part(from + 2 * j + WIDTH, reach - WIDTH) : low;
            store_part(to + j, shuffled(low, high, 2 * LANE_NUMBERS), count);
        }
        for (; j < columns; j++) to[j * to_step] = from[j * from_step];
    }
}

/* Of `count` positions from `start` on, `stride` apart, those that lie in the image. */
struct inside { i64 first, count, position; };
RT_INLINE struct inside find_inside(const struct sweep *sweep, i64 start, i64 count) {
    i64 first = 0;
    while (first < count && start + first * sweep->stride < 0) first++;
    while (count > first && start + (count - 1) * sweep->stride >= sweep->length) count--;
    return (struct inside){first, count - first, start + first * sweep->stride};
}

/* The zeros are in the same places for every image, and are not written again. */
OUTLINED void copy_band(const struct phase *p, T *sheet, const T *x, i64 top, i64 height) {
    const struct sweep *down = &p->down, *across = &p->across;
    for (i64 a = 0; a < down->stride; a++)
        for (i64 b = 0; b < across->stride; b++, sheet += p->sheet) {
            const struct inside i = find_inside(down, down->start + top * down->stride + a, height);
            const struct inside j = find_inside(across, across->start + b, p->pitch);
            const T *from = x + i.position * down->x + j.position * across->x;
            copy_rows(sheet + i.first * p->pitch + j.first, p->pitch, 1, from, down->stride * down->x,
                      across->stride * across->x, i.count, j.count);
        }
}

static void find_taps(const struct phase *p, struct scratch *s) {
    const struct sweep down = p->down, across = p->across;
    for (i64 k = 0, n = 0; k < down.taps; k++)
        for (i64 l = 0; l < across.taps; l++, n++) {
            const u32 row = k * down.dilation, column = l * across.dilation, high = down.stride, wide = across.stride;
            s->distances[n] = (row % high * wide + column % wide) * p->sheet + row / high * p->pitch + column / wide;
            s->places[n] = k * down.tap + l * across.tap;
        }
}

RT_INLINE void weigh(struct scratch *s, const T *weight, i64 taps, i64 size) {
    for (i64 j = 0; j < size; j += RUN * WIDTH) {
        held sums[RUN] = {0};
        for (i64 n = 0; n < taps; n++) {
            const vector *from = (const vector *)(s->sheets + j + s->distances[n]);
            RT_UNROLL for (int v = 0; v < RUN; v++) sums[v] += weight[s->places[n]] * from[v];
        }
        RT_UNROLL for (int v = 0; v < RUN; v++) ((vector *)(s->pixels + j))[v] = sums[v];
    }
}

/* Between the rows both factors are zeros, since an infinity there would give NaN. */
RT_INLINE void correlate(const struct scratch *s, f64 *totals, i64 taps, i64 size) {
    for (i64 n = 0; n < taps; n++) {
        held sums[RUN] = {0};
        for (i64 j = 0; j < size; j += RUN * WIDTH) {
            const lanes *from = (const lanes *)(s->sheets + j + s->distances[n]);
            const lanes *mask = (const lanes *)(s->is_pixel + j);
            RT_UNROLL for (int v = 0; v < RUN; v++)
                sums[v] += (vector)(from[v] & mask[v]) * ((const vector *)(s->pixels + j))[v];
        }
        totals[n] += total_of(sums[0] + sums[1] + (sums[2] + sums[3]));
    }
}

/* A job is a band of one group of one image, or for the gradient one filter of a group. */
int RT_KERNEL(char *const *args, i64 chunk, char *scratch) {
    const struct phase *p = (const void *)args[0];
    for (; chunk >= p->chunks; p++) chunk -= p->chunks;
    struct scratch *s = (void *)scratch;
    const struct sweep down = p->down, across = p->across;
    const T *const x = (const T *)args[1] + p->x_start;
    T *const pixels = (T *)args[2] + p->pixel_start, *const taps = (T *)args[3] + p->tap_start;
    const i64 count = down.taps * across.taps, margin = p->sheet / p->pitch - p->band;
    const i64 sheet_bytes = (down.stride * across.stride * p->sheet + RUN * WIDTH) * sizeof(T);
    const i64 first = chunk * p->jobs / p->chunks, end = (chunk + 1) * p->jobs / p->chunks;
    find_taps(p, s);
#if IS_GRADIENT
    for (i64 job = first; job < end; job++) {
        const i64 group = job / p->filters, filter = job % p->filters;
        f64 totals[MAX_TAPS];
        __builtin_memset(totals, 0, count * sizeof(f64));
        for (i64 top = 0; top < down.pixels; top += p->band) {
            const i64 rows = rt_minimum(p->band, down.pixels - top), size = (rows - 1) * p->pitch + across.pixels;
            if (job == first || rows < down.pixels) {
                __builtin_memset(s->sheets, 0, sheet_bytes);
                __builtin_memset(s->pixels, 0, (size + RUN * WIDTH) * sizeof(T));
                __builtin_memset(s->is_pixel, 0, (size + RUN * WIDTH) * sizeof(T));
                for (i64 i = 0; i < rows; i++)
                    __builtin_memset(s->is_pixel + i * p->pitch, -1, across.pixels * sizeof(T));
            }
            for (i64 image = 0; image < p->images; image++) {
                const T *from = pixels + image * p->pixel_image + group * p->pixel_group + filter * p->pixel_filter;
                copy_band(p, s->sheets, x + image * p->x_image + group * p->x_group, top, rows + margin);
                copy_rows(s->pixels, p->pitch, 1, from + top * down.pixel, down.pixel, across.pixel, rows,
                          across.pixels);
                correlate(s, totals, count, size);
            }
        }
        for (i64 n = 0; n < count; n++) taps[group * p->tap_group + filter * p->tap_filter + s->places[n]] = totals[n];
    }
#else
    for (i64 job = first; job < end; job++) {
        i64 band = job;
        const i64 group = take_digit(&band, p->groups), image = take_digit(&band, p->images);
        const i64 top = band * p->band, rows = rt_minimum(p->band, down.pixels - top);
        const i64 size = (rows - 1) * p->pitch + across.pixels;
        if (job == first || group + image == 0) __builtin_memset(s->sheets, 0, sheet_bytes);
        copy_band(p, s->sheets, x + image * p->x_image + group * p->x_group, top, rows + margin);
        for (i64 filter = 0; filter < p->filters; filter++) {
            T *to = pixels + image * p->pixel_image + group * p->pixel_group + filter * p->pixel_filter;
            weigh(s, taps + group * p->tap_group + filter * p->tap_filter, count, size);
            copy_rows(to + top * down.pixel, down.pixel, across.pixel, s->pixels, p->pitch, 1, rows, across.pixels);
        }
    }
#endif
    return 0;
}
