/* Attention that never stores its scores. A block owns 64 queries and passes over the keys, or the other way round.

   The forward pass saves each query's largest score and the inverse of its total. They stay apart, since a large
   score would swallow the total's logarithm. A result in halves follows them in float32, because the gradient
   subtracts its dot product from numbers that may be nearly equal. */

enum { Q, K, V, SCALE, MASK, SEED, MEMBERS, RATE, GAIN, OUT, SAVED, G, SUMMARY, BY_Q, BY_K, BY_V, OPERANDS };

struct Geometry { i64 queries, keys, batch[RANK], strides[OPERANDS][RANK + 2]; };

constexpr bool OWNS_KEYS = PART & (KEYS | VALUES), IS_HALF = sizeof(element) == 2;

RT_INLINE real weight_of(real score, real peak) {
#ifdef RT_TENSOR_CORES
    if (ON_TENSOR_CORES) return rt_rough_exp2((score - peak) * 1.4426950408889634f);
#endif
    return exp(score - peak);
}

/* One member of the batch, and the block's place in it. */
struct Head {
    char *const *args;
    const Geometry *geometry;
    int queries, keys, first, row, index[RANK];
    real scale, gain;
    Matrix<const MASK_ELEMENT> mask;
    u64 seed, member;
    RATE_ELEMENT rate;

    __device__ __forceinline__ Head(char *const *given) : args(given), geometry(rt_global<const Geometry>(given[0])) {
        queries = geometry->queries, keys = geometry->keys;
        const u32 blocks = ((OWNS_KEYS ? keys : queries) + ROWS - 1) / ROWS;
        /* Under a causal mask the last queries and the first keys have the most work, so they start first. */
        first = (OWNS_KEYS ? blockIdx.x % blocks : blocks - 1 - blockIdx.x % blocks) * ROWS;
        row = first + threadIdx.x / 32 * 16 + LANE / 4;
        u32 rest = blockIdx.x / blocks;
        EACH(i, RANK) {
            const u32 length = geometry->batch[RANK - 1 - i];
            index[RANK - 1 - i] = rest % length, rest /= length;
        }
        scale = *matrix<const real>(SCALE).at;
        if (HAS_MASK) mask = matrix<const MASK_ELEMENT>(MASK);
        if (DROPPED_DIGITS) {
            seed = *matrix<const u64>(SEED).at, member = *matrix<const i64>(MEMBERS).at;
            rate = *matrix<const RATE_ELEMENT>(RATE).at, gain = *matrix<const real>(GAIN).at;
        }
    }

    template <typename T> __device__ __forceinline__ Matrix<T> matrix(int operand) const {
        const i64 *strides = geometry->strides[operand];
        T *at = rt_global<T>(args[1 + operand]);
        EACH(i, RANK) at += index[i] * strides[i];
        return {at, strides[RANK], strides[RANK + 1]};
    }

    __device__ __forceinline__ int query(int start, int j, int e) const {
        return OWNS_KEYS ? start + column_of(j, e, QUARTER) : row + 8 * (e / 2);
    }

    __device__ __forceinline__ int key(int start, int j, int e) const {
        return OWNS_KEYS ? row + 8 * (e / 2) : start + column_of(j, e, QUARTER);
    }

    /* From the dot products with the tile at `start`. What cannot be seen is minus infinity. */
    __device__ __forceinline__ Share<TILE> scores(Share<TILE> dots, int start) const {
        EACH(j, TILE / 8) EACH(e, 4) dots.at[j][e] *= scale;
        const bool meets_diagonal = IS_CAUSAL && (OWNS_KEYS ? start < first + ROWS : start + TILE > first);
        if (HAS_MASK || meets_diagonal || start + TILE > (OWNS_KEYS ? queries : keys)) EACH(j, TILE / 8) EACH(e, 4) {
            const int from = query(start, j, e), to = key(start, j, e);
            real &score = dots.at[j][e];
            if (from >= queries || to >= keys || (IS_CAUSAL && to > from)) score = -RT_INFINITY;
            else if (HAS_MASK) score = MASKED(score, mask.at[from * mask.row + to * mask.column]);
        }
        return dots;
    }

    __device__ __forceinline__ real after_dropout(real x, int start, int j, int e) const {
        if (!DROPPED_DIGITS) return x;
        const u64 bits = rt_philox(seed, seed, (member * queries + query(start, j, e)) * keys + key(start, j, e));
        return (f32)(u32)(bits >> 1 >> (63 - DROPPED_DIGITS)) / (1 << DROPPED_DIGITS) >= rate ? x * gain : 0;
    }

    /* Calls visit(start, deep, wide, summaries) for each tile of the rows that the block does not own. */
    template <typename Visit> __device__ __forceinline__ void pass(Visit visit) const {
        __shared__ Tile<element, PADDED<DEPTH>> deep[2];
        __shared__ Tile<element, PADDED<WIDTH>> wide[2];
        __shared__ Tile<real, 4> summaries[2];
        const Matrix<const element> left = matrix<const element>(OWNS_KEYS ? Q : K);
        const Matrix<const element> right = matrix<const element>(OWNS_KEYS ? G : V);
        const Matrix<const real> summary = matrix<const real>(SUMMARY);
        const int count = OWNS_KEYS ? queries : keys, begin = OWNS_KEYS && IS_CAUSAL ? first : 0;
        const int end = IS_CAUSAL && !OWNS_KEYS && first + ROWS < keys ? first + ROWS : count;
        /* One tile is on its way while the one before is used. */
        for (int start = begin - TILE, side = 0; start < end; start += TILE, side ^= 1) {
            rt_finish_copies();
            __syncthreads();
            if (start + TILE < end) {
                fill<DEPTH, IS_PACKED>(deep[side], left, start + TILE, count);
                fill<WIDTH, IS_PACKED>(wide[side], right, start + TILE, count);
                if (OWNS_KEYS) fill<4, true>(summaries[side], summary, start + TILE, count);
            }
            if (start >= begin) visit(start, deep[side ^ 1], wide[side ^ 1], summaries[side ^ 1]);
        }
    }
};

template <int part> RT_INLINE void attend(const Head &head) {
    const Factor<PADDED<DEPTH>> q(read<DEPTH>(head.matrix<const element>(Q), head.row, head.queries));
    Share<PADDED<WIDTH>> out = {};
    real largest[2] = {-RT_INFINITY, -RT_INFINITY}, peak[2] = {}, total[2] = {};
    head.pass([&](int start, const auto &k, const auto &v, const auto &) {
        Share<TILE> weights = head.scores(q.dots(k), start);
        EACH(half, 2) {
            real most = largest[half];
            EACH(j, TILE / 8) EACH(e, 2) most = fmax(most, weights.at[j][2 * half + e]);
            most = fmax(most, from_quad(most, 1));
            most = fmax(most, from_quad(most, 2));
            peak[half] = most == -RT_INFINITY ? 0 : most;
            const real shrink = weight_of(largest[half], peak[half]);
            largest[half] = most;
            EACH(j, PADDED<WIDTH> / 8) EACH(e, 2) out.at[j][2 * half + e] *= shrink;
            real added = 0;
            EACH(j, TILE / 8) EACH(e, 2) {
                real &weight = weights.at[j][2 * half + e];
                added += weight = weight_of(weight, peak[half]);
                weight = head.after_dropout(weight, start, j, 2 * half + e);
            }
            total[half] = multiply_add(total[half], shrink, added);
        }
        Factor<TILE>(weights).add_to(out, v);
    });
    EACH(half, 2) {
        total[half] = quad_total(total[half]);
        total[half] = total[half] == 0 ? 0 : 1 / total[half];
        const i64 row = head.row + 8 * half;
        if (row >= head.queries) continue;
        const Matrix<real> saved = head.matrix<real>(SAVED);
        real *own = saved.at + row * saved.row;
        if (QUARTER == 0) own[0] = peak[half], own[1] = total[half];
        if (IS_HALF) EACH(j, PADDED<WIDTH> / 8) EACH(e, 2) {
            const int column = column_of(j, e, QUARTER);
            if (column < WIDTH) own[2 + column] = out.at[j][2 * half + e] * total[half];
        }
    }
    write<WIDTH>(head.matrix<element>(OUT).at, out, total[0], total[1], head.row, head.queries);
}

/* A query's summary is its peak, its inverse total, and the dot product of its result with that result's gradient. */
RT_INLINE real by_score(real score, real weight, real by_weight, const Pack<real, 4> &summary) {
    return score == -RT_INFINITY ? 0 : weight * (by_weight - summary.at[2]);
}

template <int part> RT_INLINE void pull_back_to_queries(const Head &head) {
    const Share<PADDED<WIDTH>> upstream = read<WIDTH>(head.matrix<const element>(G), head.row, head.queries);
    const Matrix<const real> saved = head.matrix<const real>(SAVED), out = IS_HALF ? saved : head.matrix<const real>(OUT);
    Pack<real, 4> summary[2] = {};
    EACH(half, 2) {
        const i64 row = head.row + 8 * half;
        const bool is_there = row < head.queries;
        real dot = 0;
        EACH(j, PADDED<WIDTH> / 8) EACH(e, 2) {
            const int column = column_of(j, e, QUARTER);
            const real result = is_there && column < WIDTH ? out.at[row * out.row + (2 * IS_HALF + column) * out.column] : 0;
            dot = multiply_add(upstream.at[j][2 * half + e], result, dot);
        }
        summary[half].at[2] = quad_total(dot);
        if (!is_there) continue;
        EACH(i, 2) summary[half].at[i] = saved.at[row * saved.row + i * saved.column];
        if (QUARTER == 0) *(Pack<real, 4> *)(head.matrix<real>(SUMMARY).at + 4 * row) = summary[half];
    }
    const Factor<PADDED<WIDTH>> g(upstream);
    const Factor<PADDED<DEPTH>> q(read<DEPTH>(head.matrix<const element>(Q), head.row, head.queries));
    Share<PADDED<DEPTH>> by_q = {};
    head.pass([&](int start, const auto &k, const auto &v, const auto &) {
        const Share<TILE> scores = head.scores(q.dots(k), start);
        Share<TILE> slopes = g.dots(v);
        EACH(j, TILE / 8) EACH(e, 4) {
            const Pack<real, 4> &own = summary[e / 2];
            const real score = scores.at[j][e], weight = weight_of(score, own.at[0]) * own.at[1];
            slopes.at[j][e] = by_score(score, weight, head.after_dropout(slopes.at[j][e], start, j, e), own);
        }
        Factor<TILE>(slopes).add_to(by_q, k);
    });
    write<DEPTH>(head.matrix<element>(BY_Q).at, by_q, head.scale, head.scale, head.row, head.queries);
}

template <int part> RT_INLINE void pull_back_to_keys(const Head &head) {
    const Factor<PADDED<DEPTH>> k(read<DEPTH>(head.matrix<const element>(K), head.row, head.keys));
    const Factor<PADDED<WIDTH>> v(read<WIDTH>(head.matrix<const element>(V), head.row, head.keys));
    Share<PADDED<DEPTH>> by_k = {};
    Share<PADDED<WIDTH>> by_v = {};
    head.pass([&](int start, const auto &q, const auto &g, const auto &summaries) {
        Share<TILE> weights = head.scores(k.dots(q), start), slopes = part & KEYS ? v.dots(g) : Share<TILE>{};
        EACH(j, TILE / 8) EACH(e, 4) {
            const Pack<real, 4> own = *(const Pack<real, 4> *)summaries.at[column_of(j, e, QUARTER)];
            const real score = weights.at[j][e], weight = weight_of(score, own.at[0]) * own.at[1];
            slopes.at[j][e] = by_score(score, weight, head.after_dropout(slopes.at[j][e], start, j, e), own);
            weights.at[j][e] = head.after_dropout(weight, start, j, e);
        }
        if (part & VALUES) Factor<TILE>(weights).add_to(by_v, g);
        if (part & KEYS) Factor<TILE>(slopes).add_to(by_k, q);
    });
    if (part & VALUES) write<WIDTH>(head.matrix<element>(BY_V).at, by_v, 1, 1, head.row, head.keys);
    if (part & KEYS) write<DEPTH>(head.matrix<element>(BY_K).at, by_k, head.scale, head.scale, head.row, head.keys);
}

extern "C" __global__ void __launch_bounds__(128, 1) rt_kernel(char *const *args) {
    const Head head(args);
    if constexpr (PART == FORWARD) attend<PART>(head);
    else if constexpr (PART == QUERIES) pull_back_to_queries<PART>(head);
    else pull_back_to_keys<PART>(head);
}
