// The part of CUDA C++ that the generated kernels use. It includes no standard header, to build fast.
#pragma once
#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// A plain static lands in .bss even in a template, where g++ ignores a section attribute.
#define __shared__ static __attribute__((used))
#define __builtin_assume(condition) ((void)sizeof(condition))
unsigned __isGlobal(const void *);

#define threadIdx ((const EmuDim &)emu_place.thread)
#define blockIdx ((const EmuDim &)emu_place.block)
#define blockDim ((const EmuDim &)emu_place.block_size)
#define gridDim ((const EmuDim &)emu_place.grid_size)

template <class To, class From> inline To emu_bits(From from) { return __builtin_bit_cast(To, from); }
inline float __int_as_float(int x) { return emu_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emu_bits<float>(x); }
inline int __float_as_int(float x) { return emu_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emu_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emu_bits<double>(x); }
inline long long __double_as_longlong(double x) { return emu_bits<long long>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

#define __syncthreads() emu_barrier(__COUNTER__, __LINE__)
#define __syncwarp() (void)__shfl_xor_sync(~0u, 0, 0)
#define __shfl_xor_sync(...) emu_shuffle(__COUNTER__, __LINE__, __VA_ARGS__)
// Overloads, not a template, so that narrow types are promoted as in CUDA.
#define EMU_SHUFFLE(T, Bits) \
    inline T emu_shuffle(int site, int line, unsigned mask, T value, int lanes) { \
        return emu_bits<T>((Bits)emu_shuffle_xor(site, line, mask, emu_bits<Bits>(value), lanes)); \
    }
EMU_SHUFFLE(int, unsigned) EMU_SHUFFLE(unsigned, unsigned) EMU_SHUFFLE(float, unsigned)
EMU_SHUFFLE(long long, unsigned long long) EMU_SHUFFLE(unsigned long long, unsigned long long)
EMU_SHUFFLE(double, unsigned long long)

#define EMU_UNARY(name) \
    extern "C" double name(double); \
    extern "C" float name##f(float); \
    inline float name(float x) { return name##f(x); }
#define EMU_BINARY(name) \
    extern "C" double name(double, double); \
    extern "C" float name##f(float, float); \
    inline float name(float x, float y) { return name##f(x, y); }
#pragma GCC visibility push(default)
EMU_UNARY(fabs) EMU_UNARY(sqrt) EMU_UNARY(cbrt) EMU_UNARY(floor) EMU_UNARY(ceil) EMU_UNARY(trunc) EMU_UNARY(rint)
EMU_UNARY(exp) EMU_UNARY(exp2) EMU_UNARY(expm1) EMU_UNARY(log) EMU_UNARY(log1p) EMU_UNARY(log2) EMU_UNARY(log10)
EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos) EMU_UNARY(atan)
EMU_UNARY(sinh) EMU_UNARY(cosh) EMU_UNARY(tanh) EMU_UNARY(asinh) EMU_UNARY(acosh) EMU_UNARY(atanh)
EMU_UNARY(erf) EMU_UNARY(erfc)
EMU_BINARY(fmod) EMU_BINARY(copysign) EMU_BINARY(pow) EMU_BINARY(atan2) EMU_BINARY(hypot)
EMU_BINARY(fmax) EMU_BINARY(fmin)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
#pragma GCC visibility pop

#include "tensor_cores.h"

template <class T> inline T emu_argument(const char *bytes) {
    T value;
    __builtin_memcpy((void *)&value, bytes, sizeof(T));
    return value;
}

template <auto kernel> struct EmuSignature;
template <class... P, void (*kernel)(P...)> struct EmuSignature<kernel> {
    static constexpr int count = sizeof...(P), widths[] = {sizeof(P)..., 0};
    template <int... i> static void call(const char *const *args) { kernel(emu_argument<P>(args[i])...); }
    static void run(const char *const *args) { call<__integer_pack(sizeof...(P))...>(args); }
};

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
#define EMU_EXPORT(symbol, kernel) \
    extern "C" __attribute__((visibility("default"))) const EmuKernel symbol = { \
        EmuSignature<kernel>::run, __bss_start, _end, EmuSignature<kernel>::count, EmuSignature<kernel>::widths};
