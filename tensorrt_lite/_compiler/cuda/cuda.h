/* Math and memory access for CUDA. NVRTC has no C library, and knows the math functions by itself. */

#define RT_INLINE static __device__ __forceinline__
#define RT_INFINITY __int_as_float(0x7F800000)
#define RT_UNROLL _Pragma("unroll")

#define rt_bits __float_as_uint
#define rt_from_bits __uint_as_float
#define rt_exp exp
#define rt_expf expf
#define rt_log log
#define rt_logf logf
#define rt_tanh tanh
#define rt_tanhf tanhf
#define rt_erf erf
#define rt_erff erff
#define rt_from_f16(x) __half2float(__ushort_as_half(x))
#define rt_to_f16(x) __half_as_ushort(__float2half_rn(x))

/* Adjacent elements, which move in one access of up to 128 bits. */
template <typename T, int N> struct __align__(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

/* An address from a table could be of any memory space, which would make each access look it up. */
template <typename T> RT_INLINE T *rt_global(char *address) {
    __builtin_assume(__isGlobal(address));
    return (T *)address;
}
