/* Math for the CPU. It declares what it needs, because parsing math.h would double a kernel's build time. */

#include <limits.h>

#define RT_INLINE static inline __attribute__((always_inline))
#define RT_INFINITY __builtin_inff()
#define RT_UNROLL _Pragma("GCC unroll 16")
#ifdef __clang__
#define RT_VECTOR_LOOP _Pragma("clang loop vectorize(assume_safety)")
#define RT_LANE_LOOP
#define RT_TWO_VECTORS
#else
#define RT_VECTOR_LOOP _Pragma("GCC ivdep")
#define RT_LANE_LOOP _Pragma("GCC unroll 4")
/* A long chain of dependent operations runs faster beside a second one. GCC takes as many elements a turn as
 * fill a vector of the loop's narrowest type, so this gives it a 16-bit store that it cannot drop. */
#define RT_TWO_VECTORS pace[i] = i;
#endif
#if defined(__AVX512F__) && __GNUC__ >= 8 && !defined(__clang__)
#define RT_WIDE __attribute__((target("prefer-vector-width=512")))
#else
#define RT_WIDE
#endif
#if defined(__FMA__) || defined(__aarch64__)
#define RT_FMA __builtin_fmaf
#define RT_FMA64 __builtin_fma
#else
#define RT_FMA(a, b, c) ((a) * (b) + (c))
#define RT_FMA64 RT_FMA
#endif

/* glibc has vector forms of the common functions from 2.22, and of the others from 2.35. */
#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__clang__)
#define RT_GLIBC __GLIBC_MINOR__
#else
#define RT_GLIBC 0
#endif
#define RT_SCALAR __attribute__((const))
#define RT_VECTOR __attribute__((const, simd("notinbranch")))
#if RT_GLIBC >= 22
#define RT_COMMON RT_VECTOR
#else
#define RT_COMMON RT_SCALAR
#endif
#if RT_GLIBC >= 35
#define RT_OTHER RT_VECTOR
#else
#define RT_OTHER RT_SCALAR
#endif
#define RT_UNARY(kind, name) kind f32 name##f(f32); kind f64 name(f64);
#define RT_BINARY(kind, name) kind f32 name##f(f32, f32); kind f64 name(f64, f64);

RT_UNARY(RT_SCALAR, fabs) RT_UNARY(RT_SCALAR, sqrt) RT_UNARY(RT_SCALAR, floor) RT_UNARY(RT_SCALAR, ceil)
RT_UNARY(RT_SCALAR, trunc) RT_UNARY(RT_SCALAR, rint) RT_BINARY(RT_SCALAR, fmod) RT_BINARY(RT_SCALAR, copysign)
RT_UNARY(RT_COMMON, exp) RT_UNARY(RT_COMMON, sin) RT_UNARY(RT_COMMON, cos) RT_BINARY(RT_COMMON, pow)
RT_UNARY(RT_OTHER, expm1) RT_UNARY(RT_OTHER, log1p) RT_UNARY(RT_OTHER, log2) RT_UNARY(RT_OTHER, log10)
RT_UNARY(RT_OTHER, tan) RT_UNARY(RT_OTHER, asin) RT_UNARY(RT_OTHER, acos) RT_UNARY(RT_OTHER, atan)
RT_UNARY(RT_OTHER, sinh) RT_UNARY(RT_OTHER, cosh) RT_UNARY(RT_OTHER, cbrt) RT_UNARY(RT_OTHER, erf)
RT_UNARY(RT_OTHER, asinh) RT_UNARY(RT_OTHER, acosh) RT_UNARY(RT_OTHER, atanh)
RT_BINARY(RT_OTHER, atan2) RT_BINARY(RT_OTHER, hypot)

#define rt_erf erf

/* The commonest functions are inline and have no branch: a call would spill every register.
 * docs/accuracy.md has their bounds, and how to check them. */

RT_INLINE u32 rt_bits(f32 x) { return (union { f32 number; u32 bits; }){x}.bits; }
RT_INLINE f32 rt_from_bits(u32 x) { return (union { u32 bits; f32 number; }){x}.number; }

RT_INLINE f32 rt_from_f16(f16 x) {
    const u32 size = x & 0x7FFFu, normal = (size << 13) + (size >= 0x7C00u ? 0x70000000u : 0x38000000u);
    const u32 is_tiny = -(u32)(size < 0x400u), tiny = rt_bits((f32)(i32)size * 0x1p-24f);
    return rt_from_bits((tiny & is_tiny) | (normal & ~is_tiny) | (u32)(x & 0x8000u) << 16);
}

RT_INLINE f16 rt_to_f16(f32 x) {
    const u32 size = rt_bits(x) & 0x7FFFFFFFu, normal = (size - 0x38000000u + 0xFFFu + (size >> 13 & 1)) >> 13;
    /* Beside a half, a float has just the digits of a subnormal float16 left. */
    const u32 is_tiny = -(u32)(size < 0x38800000u), tiny = rt_bits(rt_from_bits(size) + 0.5f) - 0x3F000000u;
    const u32 finite = (tiny & is_tiny) | (normal & ~is_tiny);
    return (size > 0x7F800000u ? 0x7E00u : size >= 0x47800000u ? 0x7C00u : finite) | (rt_bits(x) >> 16 & 0x8000u);
}

/* Adding 1.5 * 2^23 to a small number rounds it to a whole one, which then stands in the float's low bits. */
#define RT_ROUNDER 12582912.0f

/* Being weak hides these from the compiler, which would else copy the code after a clamp for each outcome. */
#define RT_LIMIT __attribute__((weak, visibility("hidden"))) const
RT_LIMIT f32 rt_exp_lowest = -120, rt_exp_highest = 89, rt_tanh_highest = 10, rt_erf_highest = 4;
RT_INLINE f32 rt_at_most(f32 x, f32 bound) { return bound < x ? bound : x; }
RT_INLINE f32 rt_at_least(f32 x, f32 bound) { return x < bound ? bound : x; }

RT_INLINE f32 rt_expf(f32 x) {
    /* Write x as n ln 2 + r. The low bits of `shifted` are n + 254. */
    x = rt_at_least(rt_at_most(x, rt_exp_highest), rt_exp_lowest);
    const f32 rounded = RT_FMA(x, 1.44269504f, RT_ROUNDER + 254), n = rounded - (RT_ROUNDER + 254);
    const f32 r = RT_FMA(n, 2.12194440e-4f, RT_FMA(n, -0.693359375f, x));
    const f32 p = RT_FMA(RT_FMA(RT_FMA(0.00139465067f, r, 0.00836658385f), r, 0.0416662805f), r, 0.166665435f);
    const f32 fraction = RT_FMA(RT_FMA(RT_FMA(p, r, 0.5f), r, 1), r, 1);
    /* Scaling by half of 2^n twice reaches both the subnormals and the overflow. */
    const u32 shifted = rt_bits(rounded), half = shifted >> 1 << 23;
    return fraction * rt_from_bits(half) * rt_from_bits((shifted << 23) - half);
}

RT_INLINE f32 rt_tanhf(f32 x) {
    /* With |x| as n ln 2 / 2 + r, `grown` is (exp(2 |x|) - 1) / 2 in a form that keeps its digits near zero. */
    const f32 size = rt_at_most(fabsf(x), rt_tanh_highest), rounded = RT_FMA(size, 2.88539008f, RT_ROUNDER + 127);
    const f32 r = RT_FMA(rounded - (RT_ROUNDER + 127), -0.346573591f, size);
    const f32 high = RT_FMA(32 * 0.00139465067f, r, 16 * 0.00836658385f);
    const f32 p = RT_FMA(RT_FMA(high, r, 8 * 0.0416662805f), r, 4 * 0.166665435f);
    const f32 scale = rt_from_bits(rt_bits(rounded) << 23);
    const f32 grown = RT_FMA(scale, RT_FMA(RT_FMA(p, r, 1), r * r, r), RT_FMA(scale, 0.5f, -0.5f));
    return rt_from_bits(rt_bits(grown / (grown + 1)) | (rt_bits(x) & 0x80000000u));
}

RT_INLINE f32 rt_logf(f32 x) {
    /* Write x as 2^n (1 + f), with 1 + f between the roots of a half and of two. */
    const i32 is_tiny = x < 1.17549435e-38f;
    const u32 bits = rt_bits(x * (is_tiny ? 8388608.0f : 1.0f)) - 0x3F3504F3u;
    const f32 n = (f32)(((i32)bits >> 23) - (is_tiny ? 23 : 0));
    const f32 f = rt_from_bits((bits & 0x7FFFFFu) + 0x3F3504F3u) - 1, s = f / (2 + f), z = s * s;
    /* log(1 + f) is 2 atanh(s), and 2 s is f - s f. */
    const f32 series = z * RT_FMA(RT_FMA(RT_FMA(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const f32 result = RT_FMA(n, 0.693359375f, f + RT_FMA(s, series - f, n * -2.12194440e-4f));
    const f32 special = x == 0 ? -RT_INFINITY : x < 0 ? __builtin_nanf("") : x;
    return (x > 0) & (x < RT_INFINITY) ? result : special;
}

RT_INLINE f32 rt_erff(f32 x) {
    const f32 size = rt_at_most(fabsf(x), rt_erf_highest), z = size * size;
    f32 near = RT_FMA(RT_FMA(RT_FMA(7.88912002e-05f, z, -0.000802084163f), z, 0.00518953521f), z, -0.0268544443f);
    near = RT_FMA(RT_FMA(RT_FMA(RT_FMA(near, z, 0.112836003f), z, -0.37612626f), z, 0.128379166f), size, size);
    /* From 1 to 4, 1 - erf is 2^far. */
    f32 far = RT_FMA(RT_FMA(RT_FMA(-0.00165974197f, size, 0.0213206038f), size, -0.127873003f), size, -0.944226503f);
    far = RT_FMA(RT_FMA(far, size, -1.61212409f), size, -0.00385410758f);
    const f32 rounded = far + (RT_ROUNDER + 127), r = far - (rounded - (RT_ROUNDER + 127));
    const f32 p = RT_FMA(RT_FMA(RT_FMA(0.0013269434f, r, 0.00967129692f), r, 0.0555071123f), r, 0.240222469f);
    const f32 fraction = RT_FMA(RT_FMA(p, r, 0.693147004f), r, 1);
    return copysignf(size < 1 ? near : RT_FMA(-fraction, rt_from_bits(rt_bits(rounded) << 23), 1), x);
}

/* Float64 takes the same steps. */

RT_INLINE u64 rt_bits64(f64 x) { return (union { f64 number; u64 bits; }){x}.bits; }
RT_INLINE f64 rt_from_bits64(u64 x) { return (union { u64 bits; f64 number; }){x}.number; }
#define RT_ROUNDER64 0x1.8p52
/* Two parts of ln 2, the first so short that its product with any exponent is exact. */
#define RT_LN2_HIGH 0x1.62e42ffp-1
#define RT_LN2_LOW -4.2009150726810846e-11
RT_LIMIT f64 rt_exp_lowest64 = -760, rt_exp_highest64 = 710, rt_tanh_highest64 = 20;

/* exp(r) - 1, where x is n ln 2 + r. The low bits of `shifted` become n + bias. */
RT_INLINE f64 rt_reduced_expm1(f64 x, f64 bias, u64 *shifted) {
    const f64 rounded = RT_FMA64(x, 1.4426950408889634, RT_ROUNDER64 + bias), n = rounded - (RT_ROUNDER64 + bias);
    const f64 r = RT_FMA64(n, -RT_LN2_LOW, RT_FMA64(n, -RT_LN2_HIGH, x)), z = r * r;
    f64 odd = RT_FMA64(RT_FMA64(2.5100472505694996e-08, z, 2.7557268276905696e-06), z, 0.00019841269863171557);
    f64 even = RT_FMA64(RT_FMA64(2.7620201591031547e-07, z, 2.4801521057868204e-05), z, 0.0013888888917367081);
    odd = RT_FMA64(RT_FMA64(odd, z, 0.008333333333330039), z, 0.16666666666666669);
    even = RT_FMA64(RT_FMA64(even, z, 0.041666666666623824), z, 0.5000000000000001);
    *shifted = rt_bits64(rounded);
    return RT_FMA64(RT_FMA64(odd, r, even), z, r);
}

RT_INLINE f64 rt_exp(f64 x) {
    u64 shifted;
    x = rt_exp_highest64 < x ? rt_exp_highest64 : x;
    const f64 fraction = 1 + rt_reduced_expm1(x < rt_exp_lowest64 ? rt_exp_lowest64 : x, 2046, &shifted);
    const u64 half = shifted >> 1 << 52;
    return fraction * rt_from_bits64(half) * rt_from_bits64((shifted << 52) - half);
}

RT_INLINE f64 rt_tanh(f64 x) {
    u64 shifted;
    const f64 rest = rt_reduced_expm1(2 * (rt_tanh_highest64 < fabs(x) ? rt_tanh_highest64 : fabs(x)), 1023, &shifted);
    const f64 scale = rt_from_bits64(shifted << 52), grown = RT_FMA64(scale, rest, scale - 1);
    return copysign(grown / (grown + 2), x);
}

RT_INLINE f64 rt_log(f64 x) {
    /* Only AVX-512 has vectors that convert 64-bit integers, so n is put in the low bits of a float. */
    const u64 root = 0x3FE6A09E667F3BCD, bits = rt_bits64(x * (x < 0x1p-1022 ? 0x1p52 : 1)) + (rt_bits64(1) - root);
    const f64 n = rt_from_bits64(bits >> 52 | rt_bits64(RT_ROUNDER64)) - (RT_ROUNDER64 + (x < 0x1p-1022 ? 1075 : 1023));
    const f64 f = rt_from_bits64((bits << 12 >> 12) + root) - 1, s = f / (2 + f), z = s * s;
    f64 p = RT_FMA64(RT_FMA64(0.14616576421644387, z, 0.15331711346672997), z, 0.18182889433757515);
    p = RT_FMA64(RT_FMA64(p, z, 0.22222211130560726), z, 0.28571428626001427);
    p = RT_FMA64(RT_FMA64(p, z, 0.3999999999989945), z, 0.666666666666667);
    const f64 result = RT_FMA64(n, RT_LN2_HIGH, f + RT_FMA64(s, RT_FMA64(z, p, -f), n * RT_LN2_LOW));
    const f64 special = x == 0 ? -RT_INFINITY : x < 0 ? __builtin_nan("") : x;
    return (x > 0) & (x < RT_INFINITY) ? result : special;
}
