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
#else
#define RT_FMA(a, b, c) ((a) * (b) + (c))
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
RT_UNARY(RT_COMMON, exp) RT_UNARY(RT_COMMON, log) RT_UNARY(RT_COMMON, sin) RT_UNARY(RT_COMMON, cos)
RT_BINARY(RT_COMMON, pow)
RT_UNARY(RT_OTHER, expm1) RT_UNARY(RT_OTHER, log1p) RT_UNARY(RT_OTHER, log2) RT_UNARY(RT_OTHER, log10)
RT_UNARY(RT_OTHER, tan) RT_UNARY(RT_OTHER, asin) RT_UNARY(RT_OTHER, acos) RT_UNARY(RT_OTHER, atan)
RT_UNARY(RT_OTHER, sinh) RT_UNARY(RT_OTHER, cosh) RT_UNARY(RT_OTHER, tanh) RT_UNARY(RT_OTHER, erf)
RT_UNARY(RT_OTHER, asinh) RT_UNARY(RT_OTHER, acosh) RT_UNARY(RT_OTHER, atanh)
RT_BINARY(RT_OTHER, atan2) RT_BINARY(RT_OTHER, hypot)

#define rt_exp exp
#define rt_log log
#define rt_tanh tanh
#define rt_erf erf

/* The float32 functions of neural networks are inline and have no branch: a call would spill every register. */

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

/* exp(r), where x is n ln 2 + r. The low bits of `shifted` become n + bias. */
RT_INLINE f32 rt_reduced_exp(f32 x, f32 bias, u32 *shifted) {
    const f32 rounded = RT_FMA(x, 1.44269504f, RT_ROUNDER + bias), n = rounded - (RT_ROUNDER + bias);
    const f32 r = RT_FMA(n, 2.12194440e-4f, RT_FMA(n, -0.693359375f, x));
    const f32 p = RT_FMA(RT_FMA(RT_FMA(0.00139465067f, r, 0.00836658385f), r, 0.0416662805f), r, 0.166665435f);
    *shifted = rt_bits(rounded);
    return RT_FMA(RT_FMA(RT_FMA(p, r, 0.5f), r, 1), r, 1);
}

/* Being weak hides these from the compiler, which would else copy the code after a clamp for each outcome. */
__attribute__((weak, visibility("hidden"))) const f32 rt_exp_lowest = -120, rt_exp_highest = 89, rt_tanh_highest = 10;
RT_INLINE f32 rt_at_most(f32 x, f32 bound) { return bound < x ? bound : x; }
RT_INLINE f32 rt_at_least(f32 x, f32 bound) { return x < bound ? bound : x; }

RT_INLINE f32 rt_expf(f32 x) {
    u32 shifted;
    const f32 fraction = rt_reduced_exp(rt_at_least(rt_at_most(x, rt_exp_highest), rt_exp_lowest), 254, &shifted);
    /* Scaling by half of 2^n twice reaches both the subnormals and the overflow. */
    const u32 half = shifted >> 1 << 23;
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
    const f32 size = fabsf(x), z = x * x;
    f32 near = RT_FMA(RT_FMA(RT_FMA(7.88912002e-05f, z, -0.000802084163f), z, 0.00518953521f), z, -0.0268544443f);
    near = RT_FMA(RT_FMA(RT_FMA(RT_FMA(near, z, 0.112836003f), z, -0.37612626f), z, 0.128379166f), size, size);
    /* From 1 to 4 this is the logarithm of 1 - erf. */
    f32 far = RT_FMA(RT_FMA(RT_FMA(-2.16868502e-05f, size, 0.000441336364f), size, -0.00420456193f), size, 0.0252082571f);
    far = RT_FMA(RT_FMA(RT_FMA(RT_FMA(far, size, -0.108418576f), size, -0.633219898f), size, -1.12957847f), size, 0.000188040227f);
    u32 shifted;
    const f32 fraction = rt_reduced_exp(far, 127, &shifted);
    return copysignf(size > 4 ? 1 : size < 1 ? near : RT_FMA(-fraction, rt_from_bits(shifted << 23), 1), x);
}
