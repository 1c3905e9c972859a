// The warp-wide instructions that the library wraps for Ampere, with the layouts of NVIDIA's PTX manual, as shuffles.
#pragma once
#define RT_TENSOR_CORES

// `sent` as the lane `source` has it.
inline unsigned long long emu_from_lane(unsigned long long sent, int source) {
    return emu_shuffle_xor(-1, 0, ~0u, sent, threadIdx.x % 32 ^ source);
}

template <bool is_bfloat> inline float emu_half(unsigned bits) {
    if (is_bfloat) return __uint_as_float(bits << 16);
    const unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
    return rest >= 0x7c00u << 13 ? __uint_as_float(sign | 0x7f800000u | rest) : __uint_as_float(sign | rest) * 0x1p112f;
}

// Rounds to nearest by way of a sum whose last place is the half's.
template <bool is_bfloat> inline unsigned emu_to_half(float x) {
    const unsigned bits = __float_as_uint(x), sign = bits >> 16 & 0x8000u, rest = bits & 0x7fffffffu;
    if (x != x) return 0x7fff;
    if (is_bfloat) return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00u;
    if (fabsf(x) < 0x1p-14f) return sign | (__float_as_uint(fabsf(x) + 0.5f) & 0x7ffu);
    return sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
}

template <bool is_bfloat> inline unsigned rt_pair(float low, float high) {
    return emu_to_half<is_bfloat>(low) | emu_to_half<is_bfloat>(high) << 16;
}

template <bool is_bfloat>
__attribute__((noinline)) void rt_mma(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const int group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    for (int t = 0; t < 4; t++) {
        // Each holds the terms 2t, 2t + 1, 2t + 8 and 2t + 9 of one row or column.
        unsigned long long rows[2], columns[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = emu_from_lane(a[i] | (unsigned long long)a[i + 2] << 32, 4 * group + t);
            columns[i] = emu_from_lane(b0 | (unsigned long long)b1 << 32, 4 * (2 * quarter + i) + t);
        }
        for (int e = 0; e < 4; e++)
            for (int shift = 0; shift < 64; shift += 16)
                total[e] += emu_half<is_bfloat>(rows[e / 2] >> shift) * emu_half<is_bfloat>(columns[e % 2] >> shift);
    }
}

template <bool transposes> __attribute__((noinline)) void rt_load_matrices(unsigned (&to)[4], const unsigned short *row) {
    const int group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    if ((unsigned long long)row % 16) emu_fail("a row of ldmatrix is misaligned", 0);
    for (int matrix = 0; matrix < 4; matrix++) {
        to[matrix] = 0;
        for (int i = 0; i < 2; i++) {
            const int line = transposes ? 2 * quarter + i : group, place = transposes ? group : 2 * quarter + i;
            const auto found = (const unsigned short *)emu_from_lane((unsigned long long)row, 8 * matrix + line);
            to[matrix] |= (unsigned)found[place] << 16 * i;
        }
    }
}

inline float rt_rough_exp2(float x) { return exp2f(x); }
