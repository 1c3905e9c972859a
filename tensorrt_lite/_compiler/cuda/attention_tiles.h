/* The matrices of attention, and their two products: on tensor cores for halves, or else by multiply-adds.

   A warp owns 16 rows, which stay in its registers. Four adjacent lanes, a quad, share rows r and r + 8. The other
   operand passes through shared memory in tiles. Widths are padded with zeros to a multiple of 16. */

enum { FORWARD = 1, QUERIES = 2, KEYS = 4, VALUES = 8 };

typedef ELEMENT element;
typedef REAL real;

#ifdef RT_TENSOR_CORES
constexpr bool ON_TENSOR_CORES = sizeof(element) == 2;
#else
constexpr bool ON_TENSOR_CORES = false;
#endif

constexpr int THREADS = 128, ROWS = 64;
template <int n> constexpr int PADDED = (n + 15) / 16 * 16;
/* Two tiles of each operand must fit 48 KiB, and their scores the registers. */
constexpr int ROW_BYTES = (PADDED<DEPTH> + PADDED<WIDTH>) * sizeof(element);
constexpr int TILE_BYTES = PART == FORWARD ? 16384 : 8192, LONGEST_TILE = ON_TENSOR_CORES ? 64 : 128 / sizeof(real);
constexpr int FITTING_TILE = ROW_BYTES * 64 <= TILE_BYTES ? 64 : ROW_BYTES * 32 <= TILE_BYTES ? 32 : 16;
constexpr int TILE = FITTING_TILE < LONGEST_TILE ? FITTING_TILE : LONGEST_TILE;

#define EACH(i, count) RT_UNROLL for (int i = 0; i < (count); i++)
#define LANE ((int)threadIdx.x % 32)
#define QUARTER ((int)threadIdx.x % 4)

template <typename T> struct Matrix { T *at; i64 row, column; };

/* Rows lie 16 bytes further apart than they are long, which spreads them over the banks. */
template <typename T, int n> struct __align__(16) Tile { T at[TILE][n + 16 / sizeof(T)]; };

/* A thread's share of its warp's rows: at[j][e] is in row r + 8 * (e / 2), at column_of(j, e). */
template <int n> struct Share { real at[n / 8][4]; };

RT_INLINE int column_of(int j, int e, int quarter) {
    return ON_TENSOR_CORES ? 8 * j + 2 * quarter + e % 2 : 16 * (j / 2) + 4 * quarter + 2 * (j % 2) + e % 2;
}

RT_INLINE f32 multiply_add(f32 x, f32 y, f32 z) { return fmaf(x, y, z); }
RT_INLINE f64 multiply_add(f64 x, f64 y, f64 z) { return fma(x, y, z); }
RT_INLINE real from_quad(real x, int reach) { return __shfl_xor_sync(0xFFFFFFFFu, x, reach); }

RT_INLINE real quad_total(real x) {
    x += from_quad(x, 1);
    return x + from_quad(x, 2);
}

/* Rows from `first` on, with zeros past `count`. They are there after rt_finish_copies and a barrier. */
template <int width, bool is_packed, typename T, int n>
RT_INLINE void fill(Tile<T, n> &tile, Matrix<const T> from, int first, int count) {
    constexpr int pack = is_packed ? 16 / sizeof(T) : 1, packs = n / pack;
    _Pragma("unroll 8") for (int turn = 0; turn < (TILE * packs + THREADS - 1) / THREADS; turn++) {
        const u32 i = turn * THREADS + threadIdx.x;
        const int row = i / packs, column = i % packs * pack;
        if (TILE * packs % THREADS && row >= TILE) break;
        const bool is_there = first + row < count && (width == n || column < width);
        const i64 place = is_there ? (first + row) * from.row + (is_packed ? column : column * from.column) : 0;
        if (is_packed) rt_start_copy(&tile.at[row][column], from.at + place, is_there);
        else tile.at[row][column] = is_there ? from.at[place] : T();
    }
}

template <int width> RT_INLINE Share<PADDED<width>> read(Matrix<const element> from, int row, int count) {
    Share<PADDED<width>> share = {};
    EACH(j, PADDED<width> / 8) EACH(half, 2) {
        const int own = row + 8 * half, column = column_of(j, 0, QUARTER);
        if (own >= count || column >= width) continue;
        Pack<element, 2> pair = {};
        if (IS_PACKED) pair = *(const Pack<element, 2> *)(from.at + own * from.row + column);
        else EACH(e, 2) if (column + e < width) pair.at[e] = from.at[own * from.row + (column + e) * from.column];
        EACH(e, 2) share.at[j][2 * half + e] = WIDEN(pair.at[e]);
    }
    return share;
}

/* To a dense matrix, with each of the two rows times its factor. */
template <int width, int n>
RT_INLINE void write(element *to, const Share<n> &share, real upper, real lower, int row, int count) {
    EACH(j, n / 8) EACH(half, 2) {
        const int own = row + 8 * half, column = column_of(j, 0, QUARTER);
        if (own >= count || column >= width) continue;
        Pack<element, 2> pair;
        EACH(e, 2) pair.at[e] = NARROW(share.at[j][2 * half + e] * (half ? lower : upper));
        if (width % 2 == 0) *(Pack<element, 2> *)(to + (i64)own * width + column) = pair;
        else EACH(e, 2) if (column + e < width) to[(i64)own * width + column + e] = pair.at[e];
    }
}

/* A share as the left factor of products. `dots` gives it times a tile's transpose, and `add_to` it times a tile. */
template <int n, bool on_tensor_cores = ON_TENSOR_CORES> struct Factor {
    Share<n> share;

    __device__ __forceinline__ Factor(const Share<n> &given) : share(given) {}

    /* Each lane sums over its own columns, for itself and the other three. */
    __device__ __forceinline__ Share<TILE> dots(const Tile<element, n> &tile) const {
        Share<TILE> result;
        EACH(j, TILE / 8) EACH(e, 2) {
            real parts[4][2] = {};
            EACH(reach, 4) EACH(four, n / 16) {
                const Pack<element, 4> right = quarter_of(tile, column_of(j, e, QUARTER ^ reach), four);
                EACH(c, 4) EACH(half, 2) parts[reach][half] = multiply_add(
                    share.at[2 * four + c / 2][2 * half + c % 2], WIDEN(right.at[c]), parts[reach][half]);
            }
            EACH(half, 2) result.at[j][2 * half + e] = parts[0][half] + from_quad(parts[1][half], 1) +
                                                       from_quad(parts[2][half] + from_quad(parts[3][half], 1), 2);
        }
        return result;
    }

    template <int m> __device__ __forceinline__ void add_to(Share<m> &total, const Tile<element, m> &tile) const {
        /* Or the compiler would keep the whole tile in registers, from when `dots` read it. */
        __syncwarp();
        EACH(j, n / 8) EACH(e, 2) EACH(reach, 4) {
            real left[2];
            EACH(half, 2) left[half] = reach ? from_quad(share.at[j][2 * half + e], reach) : share.at[j][2 * half + e];
            EACH(four, m / 16) {
                const Pack<element, 4> right = quarter_of(tile, column_of(j, e, QUARTER ^ reach), four);
                EACH(c, 4) EACH(half, 2) {
                    real &sum = total.at[2 * four + c / 2][2 * half + c % 2];
                    sum = multiply_add(left[half], WIDEN(right.at[c]), sum);
                }
            }
        }
    }

    template <int m> RT_INLINE Pack<element, 4> quarter_of(const Tile<element, m> &tile, int row, int four) {
        return *(const Pack<element, 4> *)&tile.at[row][16 * four + 4 * QUARTER];
    }
};

#ifdef RT_TENSOR_CORES
template <int n> struct Factor<n, true> {
    u32 at[n / 16][4];

    __device__ __forceinline__ Factor(const Share<n> &given) {
        EACH(step, n / 16) EACH(i, 4) {
            const real(&four)[4] = given.at[2 * step + i / 2];
            at[step][i] = rt_pair<IS_BFLOAT>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
        }
    }

    template <typename T> __device__ __forceinline__ Share<TILE> dots(const Tile<T, n> &tile) const {
        Share<TILE> result = {};
        EACH(step, n / 16) EACH(j, TILE / 16) {
            u32 right[4];
            rt_load_matrices<false>(right, &tile.at[16 * j + LANE % 8 + LANE / 16 * 8][16 * step + (LANE & 8)]);
            EACH(i, 2) rt_mma<IS_BFLOAT>(result.at[2 * j + i], at[step], right[2 * i], right[2 * i + 1]);
        }
        return result;
    }

    template <typename T, int m> __device__ __forceinline__ void add_to(Share<m> &total, const Tile<T, m> &tile) const {
        EACH(step, n / 16) EACH(j, m / 16) {
            u32 right[4];
            rt_load_matrices<true>(right, &tile.at[16 * step + LANE % 16][16 * j + LANE / 16 * 8]);
            EACH(i, 2) rt_mma<IS_BFLOAT>(total.at[2 * j + i], at[step], right[2 * i], right[2 * i + 1]);
        }
    }
};
#endif
