/* Scalar functions that are the same on every target. */

/* The quotient is rounded from the exact remainder, so that the two agree wherever both operands are finite. */
#define RT_FLOOR_DIVISION(T, f)                                        \
    RT_INLINE T rt_remainder##f(T x, T y) {                            \
        const T rest = fmod##f(x, y);                                  \
        if (rest == 0) return copysign##f((T)0, y);                       \
        return (rest < 0) != (y < 0) ? rest + y : rest;                \
    }                                                                  \
    RT_INLINE T rt_floor_divide##f(T x, T y) {                         \
        if (y == 0 || fabs##f(x) == RT_INFINITY || fabs##f(y) == RT_INFINITY) return x / y; \
        const T rest = fmod##f(x, y);                                  \
        const T near = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0)); \
        if (near == 0) return copysign##f((T)0, x / y);                   \
        const T below = floor##f(near);                                \
        return near - below > (T)0.5 ? below + 1 : below;              \
    }
RT_FLOOR_DIVISION(f32, f)
RT_FLOOR_DIVISION(f64, )

/* `mean_squares.py` explains these. A vector loop shrinks every mean, so terms that a large one does not feel are added
   to keep the others from turning subnormal, which is slow. */
#define RT_MEAN_SQUARES(T, f, shrink)                                                                  \
    RT_INLINE T rt_add_square##f(T kept, T weight, T x) {                                              \
        const T plain = weight * x * x + kept, small = (fabs##f(x) + (T)1e6) * (T)shrink;              \
        const T old = kept < 0 ? -kept : (kept + (T)1e12) * (T)shrink * (T)shrink;                     \
        const T shrunk = weight * small * small + old;                                                 \
        const T held = shrunk < (T)(1.0 / 256) ? shrunk * (T)(1 / shrink) * (T)(1 / shrink) : -shrunk; \
        return (kept < 0) | (plain == RT_INFINITY) ? held : plain;                                     \
    }                                                                                                  \
    RT_INLINE T rt_root_of_mean##f(T x) { return sqrt##f(fabs##f(x)) * (x < 0 ? (T)(1 / shrink) : 1); }
RT_MEAN_SQUARES(f32, f, 1.3552527156068805e-20)
RT_MEAN_SQUARES(f64, , 1.8645851828000517e-155)

RT_INLINE f32 rt_from_bf16(bf16 x) { return rt_from_bits((u32)x << 16); }

RT_INLINE bf16 rt_to_bf16(f32 x) {
    const u32 bits = rt_bits(x);
    /* A NaN keeps its sign, which signbit and copysign show. */
    return (bf16)(x != x ? 0x7FC0u | (bits >> 16 & 0x8000u) : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16);
}

/* These cut digits off, and set the last bit if any was lost. Rounding that to a half is as rounding x would be. */
RT_INLINE f32 rt_narrow_f64(f64 x) {
    const f32 near = (f32)x;
    return rt_from_bits((rt_bits(near) - (fabs((f64)near) > fabs(x))) | ((f64)near != x));
}
RT_INLINE f32 rt_narrow_u64(u64 x) { return rt_narrow_f64((f64)(x >> 53 ? (x | ((x & 2047) + 2047)) & ~2047ull : x)); }
RT_INLINE f32 rt_narrow_i64(i64 x) { return x < 0 ? -rt_narrow_u64(-(u64)x) : rt_narrow_u64(x); }

/* The bits of the float that follows x on the way to y. No float is compared, so subnormals are never flushed. */
#define RT_NEXT_BITS(U, name, infinity)                                                  \
    RT_INLINE U name(U x, U y) {                                                         \
        const U sign = (U)1 << (8 * sizeof(U) - 1), size = x & ~sign, goal = y & ~sign;  \
        if ((size > infinity) | (goal > infinity)) return ~sign;                         \
        if ((x == y) | ((size | goal) == 0)) return y;                                   \
        if (size == 0) return (y & sign) | 1;                                            \
        return (((x ^ y) & sign) == 0) & (size < goal) ? x + 1 : x - 1;                  \
    }
RT_NEXT_BITS(u16, rt_next_f16, 0x7C00u)
RT_NEXT_BITS(u16, rt_next_bf16, 0x7F80u)
RT_NEXT_BITS(u32, rt_next_f32, 0x7F800000u)
RT_NEXT_BITS(u64, rt_next_f64, 0x7FF0000000000000ull)

RT_INLINE f32 rt_nextafterf(f32 x, f32 y) { return rt_from_bits(rt_next_f32(rt_bits(x), rt_bits(y))); }

RT_INLINE f64 rt_nextafter(f64 x, f64 y) {
    union { f64 number; u64 bits; } from = {x}, to = {y};
    from.bits = rt_next_f64(from.bits, to.bits);
    return from.number;
}

RT_INLINE u64 rt_integer_power(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

RT_INLINE u64 rt_philox(u64 key, u64 draw, u64 position) {
    u32 a = (u32)position, b = (u32)(position >> 32), c = (u32)draw, d = (u32)(draw >> 32);
    RT_UNROLL for (u32 round = 0; round < 10; round++) {
        const u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
        a = (u32)(second >> 32) ^ b ^ ((u32)key + round * 0x9E3779B9u);
        c = (u32)(first >> 32) ^ d ^ ((u32)(key >> 32) + round * 0xBB67AE85u);
        b = (u32)second;
        d = (u32)first;
    }
    return a | (u64)b << 32;
}
