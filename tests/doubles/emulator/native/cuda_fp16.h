// Storage and conversions only. Each source of a batch gets its own copy, so none can do without the include.
#ifndef EMU_FP16_H
#define EMU_FP16_H

struct __half { unsigned short emu_value; };

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half h) { return h.emu_value; }

inline float __half2float(__half h) {
    unsigned sign = (h.emu_value & 0x8000u) << 16, rest = (h.emu_value & 0x7fffu) << 13;
    if (rest >= 0x7c00u << 13) return __uint_as_float(sign | 0x7f800000u | rest);
    // Scaling moves the exponent's bias, and normalises subnormals on the way.
    return __uint_as_float(sign | rest) * 0x1p112f;
}

inline __half __float2half_rn(float x) {
    unsigned sign = __float_as_uint(x) >> 16 & 0x8000u, rest = __float_as_uint(x) & 0x7fffffffu;
    if (x != x) return {0x7fff};
    if (fabsf(x) >= 65520.0f) return __ushort_as_half(sign | 0x7c00u);
    // Floats just above 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    if (fabsf(x) < 0x1p-14f) return __ushort_as_half(sign | (__float_as_uint(fabsf(x) + 0.5f) & 0x7ffu));
    return __ushort_as_half(sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13);
}

#endif
