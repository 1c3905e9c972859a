/* Max pooling of dense planes, and its two derivatives. `_ops/pooling.py` says what they give. */

enum { POOL, PICK, UNPOOL };
enum { RUN = 256 };

struct sweep { i64 length, outputs, taps, stride, dilation, padding; };
struct plan { i64 planes, chunks, job; struct sweep down, across; };

/* Let one tap compete for some outputs of a row. With a constant `stride`, this vectorises. */
RT_INLINE void compete(const i64 stride, const int has_winners, const T *x, i64 start, i64 from, i64 to,
                       T *restrict peaks, LANE *restrict winners) {
    RT_VECTOR_LOOP for (i64 j = from; j < to; j++) {
        const T rival = x[start + j * stride];
        const int wins = (rival > peaks[j]) | (rival != rival) | (has_winners && winners[j] < 0);
        peaks[j] = wins ? rival : peaks[j];
        if (has_winners) winners[j] = wins ? (LANE)start + (LANE)j * (LANE)stride : winners[j];
    }
}

RT_INLINE void find_peaks(const int has_winners, const struct plan *plan, const T *x, i64 i, i64 first, i64 count,
                          T *peaks, LANE *winners) {
    const struct sweep down = plan->down, across = plan->across;
    for (i64 j = 0; j < count; j++) peaks[j] = -RT_INFINITY;
    for (i64 j = 0; has_winners && j < count; j++) winners[j] = -1;
    for (i64 k = 0, row = i * down.stride - down.padding; k < down.taps; k++, row += down.dilation) {
        if (row < 0 || row >= down.length) continue;
        for (i64 l = 0, left = first * across.stride - across.padding; l < across.taps; l++, left += across.dilation) {
            i64 from = 0, to = count;
            while (from < to && left + from * across.stride < 0) from++;
            while (from < to && left + (to - 1) * across.stride >= across.length) to--;
            const i64 start = row * across.length + left;
            if (across.stride == 1) compete(1, has_winners, x, start, from, to, peaks, winners);
            else if (across.stride == 2) compete(2, has_winners, x, start, from, to, peaks, winners);
            else compete(across.stride, has_winners, x, start, from, to, peaks, winners);
        }
    }
}

int RT_KERNEL(char *const *args, i64 chunk, char *scratch) {
    const struct plan *plan = (const void *)args[0];
    const i64 width = plan->across.outputs, area = plan->down.length * plan->across.length;
    T peaks[RUN];
    LANE winners[RUN];
    for (i64 n = chunk * plan->planes / plan->chunks; n < (chunk + 1) * plan->planes / plan->chunks; n++) {
        const T *x = (const T *)args[2] + n * area;
        T *out = (T *)args[1];
        if (plan->job == UNPOOL) __builtin_memset(out + n * area, 0, area * sizeof(T));
        for (i64 i = 0; i < plan->down.outputs; i++) {
            for (i64 first = 0; first < width; first += RUN) {
                const i64 count = rt_minimum(RUN, width - first), at = (n * plan->down.outputs + i) * width + first;
                if (plan->job == POOL) {
                    find_peaks(0, plan, x, i, first, count, out + at, winners);
                    continue;
                }
                find_peaks(1, plan, x, i, first, count, peaks, winners);
                const T *values = (const T *)args[3];
                for (i64 j = 0; j < count; j++) {
                    if (plan->job == PICK) out[at + j] = winners[j] < 0 ? 0 : 0 + values[n * area + winners[j]];
                    else if (winners[j] >= 0) out[n * area + winners[j]] += values[at + j];
                }
            }
        }
    }
    return 0;
}
