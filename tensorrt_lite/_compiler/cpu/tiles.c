/* Vectors, and the register tiles of a matrix product, for the products and convolutions that follow this text.
 * A kernel that defines IS_BRIEF as 1 does without 512-bit vectors. */

/* Else GCC would load every factor first, and then spill the sums. */
#pragma GCC optimize("no-schedule-insns", "no-strict-aliasing")

#if defined(__AVX512F__) && !IS_BRIEF
enum { VECTOR_BYTES = 64, TILE_VECTORS = 4 };
#elif defined(__AVX512VL__)
enum { VECTOR_BYTES = 32, TILE_VECTORS = 4 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, TILE_VECTORS = 2 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, TILE_VECTORS = 4 };
#else
enum { VECTOR_BYTES = 16, TILE_VECTORS = 2 };
#endif
/* Six rows can be read where they lie: their addresses fit in registers, and their lines in one set of the cache. */
enum { TILE_ROWS = 6, FEW_ROWS = 2, WIDTH = VECTOR_BYTES / sizeof(T), TILE_COLUMNS = WIDTH * TILE_VECTORS };
enum { LINE = 64 / sizeof(T), STEPS_AHEAD = 8 };

typedef T vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
/* GCC would copy sums of the type above from register to register at each step. */
typedef T held __attribute__((vector_size(VECTOR_BYTES)));
typedef LANE lanes __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
static const LANE lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LANE_NUMBERS (*(const lanes *)lane_numbers)

#define OUTLINED static __attribute__((noinline, noclone))

/* The first `count` lanes, from 1 to WIDTH. The memory of the others is not touched, and they are loaded as zeros. */
typedef f32 words __attribute__((vector_size(VECTOR_BYTES)));
#if defined(__AVX512F__) && !IS_BRIEF
RT_INLINE u16 first_lanes(i64 count) { return (1u << count * (sizeof(T) / 4)) - 1; }
RT_INLINE vector load_part(const T *from, i64 count) {
    return (vector)__builtin_ia32_loadups512_mask((const f32 *)from, (words){0}, first_lanes(count));
}
RT_INLINE void store_part(T *to, vector x, i64 count) {
    __builtin_ia32_storeups512_mask((f32 *)to, (words)x, first_lanes(count));
}
#elif defined(__AVX__)
typedef i32 word_mask __attribute__((vector_size(VECTOR_BYTES)));
RT_INLINE word_mask first_lanes(i64 count) { return (word_mask)(LANE_NUMBERS < (LANE)count); }
RT_INLINE vector load_part(const T *from, i64 count) {
    return (vector)__builtin_ia32_maskloadps256((const words *)from, first_lanes(count));
}
RT_INLINE void store_part(T *to, vector x, i64 count) {
    if (count == WIDTH) *(vector *)to = x;
    else __builtin_ia32_maskstoreps256((words *)to, first_lanes(count), (words)x);
}
#else
RT_INLINE vector load_part(const T *from, i64 count) {
    if (count == WIDTH) return *(const vector *)from;
    vector x = {0};
    RT_UNROLL for (int n = 0; n < WIDTH - 1; n++) if (n < count) x[n] = from[n];
    return x;
}
RT_INLINE void store_part(T *to, vector x, i64 count) {
    if (count == WIDTH) *(vector *)to = x;
    else RT_UNROLL for (int n = 0; n < WIDTH - 1; n++) if (n < count) to[n] = x[n];
}
#endif

/* Lanes of `a` and then `b`, by their numbers. */
RT_INLINE vector shuffled(vector a, vector b, lanes order) {
#ifdef __clang__
    vector to;
    RT_UNROLL for (int n = 0; n < WIDTH; n++) to[n] = (order[n] & WIDTH ? b : a)[order[n] & (WIDTH - 1)];
    return to;
#else
    return __builtin_shuffle(a, b, order);
#endif
}

RT_INLINE T total_of(vector sums) {
    T parts[WIDTH];
    *(vector *)parts = sums;
    RT_UNROLL for (int half = WIDTH / 2; half; half /= 2)
        for (int n = 0; n < half; n++) parts[n] += parts[n + half];
    return parts[0];
}

/* Takes the last digit, in base `length`, off `number`. A division costs as much as a tiny product. */
RT_INLINE i64 take_digit(i64 *number, i64 length) {
    const i64 whole = *number;
    *number = whole < length ? 0 : length == 1 ? whole : whole / length;
    return whole - *number * length;
}

/* The right factor is packed as panels of TILE_COLUMNS columns. The last has as many vectors as it needs. */
RT_INLINE i64 panel_span(i64 columns) { return rt_minimum(TILE_COLUMNS, (columns + WIDTH - 1) / WIDTH * WIDTH); }

/* Rows of the left factor, and the rows of results that they set or add to. */
struct strips {
    const T *left;
    /* The last step is from a strip of TILE_ROWS rows to the next. */
    i64 row_step, depth_step, strip_step, rows, depth;
    T *out;
    i64 out_step, is_first;
};

/* `count` and `vectors` are constants, so the sums live in registers. Rows past the last repeat it and are dropped. */
RT_INLINE void multiply_tile(const int count, const int vectors, const struct strips *s, const T *left, i64 rows,
                             const T *panel, T *out, i64 rest) {
    const i64 depth_step = s->depth_step, out_step = s->out_step, span = vectors * WIDTH, is_first = s->is_first;
    const T *const end = panel + s->depth * span;
    held sums[TILE_ROWS][TILE_VECTORS];
    i64 starts[TILE_ROWS];
    RT_UNROLL for (int i = 0; i < count; i++) {
        starts[i] = rt_minimum(i, rows - 1) * s->row_step;
        RT_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = (vector){0};
        RT_UNROLL for (int j = 0; j < span; j += LINE) __builtin_prefetch(out + i * out_step + j, 1);
    }
    _Pragma("GCC unroll 2") do {
        RT_UNROLL for (int j = 0; j < span; j += 2 * LINE) __builtin_prefetch(panel + STEPS_AHEAD * span + j);
        RT_UNROLL for (int i = 0; i < count; i++)
            RT_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += left[starts[i]] * ((const vector *)panel)[v];
        left += depth_step, panel += span;
    } while (panel != end);
    RT_UNROLL for (int i = 0; i < count; i++) {
        if (i >= rows) continue;
        vector *const to = (vector *)(out + i * out_step);
        if (!is_first)
            RT_UNROLL for (int v = 0; v < vectors; v++)
                sums[i][v] += v < vectors - 1 ? to[v] : load_part((T *)(to + v), rest);
        RT_UNROLL for (int v = 0; v < vectors - 1; v++) to[v] = sums[i][v];
        store_part((T *)(to + vectors - 1), sums[i][vectors - 1], rest);
    }
}

/* The processor follows a long row by itself, but cannot guess where the next ones start. */
RT_INLINE void prefetch_strip(const T *left, i64 row_step) {
    RT_UNROLL for (int i = 0; i < TILE_ROWS; i++, left += row_step)
        __builtin_prefetch(left), __builtin_prefetch(left + LINE);
}

/* The tiles of one shape, between two rows and two columns. */
#define TILES(name, count, vectors) \
    OUTLINED void name(const struct strips *s, const T *panels, i64 top, i64 bottom, i64 first, i64 end) { \
        const T *left = s->left + top / TILE_ROWS * s->strip_step; \
        for (i64 i = top; i < bottom; i += TILE_ROWS, left += s->strip_step) { \
            prefetch_strip(left + s->strip_step, s->row_step); \
            for (i64 j = first; j < end; j += TILE_COLUMNS) \
                multiply_tile(count, vectors, s, left, bottom - i, panels + j * s->depth, \
                              s->out + i * s->out_step + j, rt_minimum(WIDTH, end - j - (vectors - 1) * WIDTH)); \
        } \
    }
TILES(whole_tiles, TILE_ROWS, TILE_VECTORS)
TILES(low_tiles, FEW_ROWS, TILE_VECTORS)
TILES(tiles_of_one, TILE_ROWS, 1)
TILES(tiles_of_two, TILE_ROWS, 2)
TILES(tiles_of_three, TILE_ROWS, 3)

static void multiply_strips(const struct strips *s, const T *panels, i64 columns) {
    const i64 rows = s->rows, tall = rows % TILE_ROWS > FEW_ROWS ? rows : rows - rows % TILE_ROWS;
    const i64 vectors = panel_span(columns % TILE_COLUMNS) / WIDTH % TILE_VECTORS;
    const i64 wide = vectors ? columns - columns % TILE_COLUMNS : columns;
    if (wide) whole_tiles(s, panels, 0, tall, 0, wide);
    if (wide && tall < rows) low_tiles(s, panels, tall, rows, 0, wide);
    if (vectors == 1) tiles_of_one(s, panels, 0, rows, wide, columns);
    if (TILE_VECTORS > 2 && vectors == 2) tiles_of_two(s, panels, 0, rows, wide, columns);
    if (TILE_VECTORS > 3 && vectors == 3) tiles_of_three(s, panels, 0, rows, wide, columns);
}
