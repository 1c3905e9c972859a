/* The names that generated code uses on every target. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
/* Halves are bits in memory, and floats in registers. */
typedef u16 f16;
typedef u16 bf16;

/* As in NumPy, a NaN wins. */
#define rt_maximum(x, y) (((x) > (y)) | ((x) != (x)) ? (x) : (y))
#define rt_minimum(x, y) (((x) < (y)) | ((x) != (x)) ? (x) : (y))
