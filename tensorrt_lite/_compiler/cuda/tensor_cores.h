/* The instructions of Ampere and later that multiply halves, and those that feed them. */

#if __CUDA_ARCH__ >= 800
#define RT_TENSOR_CORES

RT_INLINE u32 rt_shared(const void *address) { return (u32)__cvta_generic_to_shared(address); }

/* total (16 x 8) += a (16 x 16) times b (16 x 8), each spread over the warp. */
template <bool is_bfloat> RT_INLINE void rt_mma(f32 (&total)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define RT_MMA(type)                                                                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                     \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                            \
        : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (is_bfloat) RT_MMA("bf16"); else RT_MMA("f16");
}

/* Four matrices of 8 x 8 halves in shared memory. Each lane names one of their 32 rows. */
template <bool transposes> RT_INLINE void rt_load_matrices(u32 (&to)[4], const u16 *row) {
#define RT_LDMATRIX(how)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];"    \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(rt_shared(row)) : "memory")
    if (transposes) RT_LDMATRIX(".trans"); else RT_LDMATRIX("");
}

template <bool is_bfloat> RT_INLINE u32 rt_pair(f32 low, f32 high) {
    u32 both;
    if (is_bfloat) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

/* Good to 22 bits, with no subnormal results. */
RT_INLINE f32 rt_rough_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Starts to copy 16 bytes to shared memory, or to clear them. */
RT_INLINE void rt_start_copy(void *to, const void *from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(rt_shared(to)), "l"(from), "r"(is_there ? 16 : 0)
                 : "memory");
}

RT_INLINE void rt_finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

RT_INLINE void rt_start_copy(void *to, const void *from, bool is_there) {
    *(Pack<u32, 4> *)to = is_there ? *(const Pack<u32, 4> *)from : Pack<u32, 4>{};
}

RT_INLINE void rt_finish_copies() {}

#endif
