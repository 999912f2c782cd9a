// What every kernel may use. It includes no header, since reading one takes longer than building a kernel.
// A function of a type T works alike on one float and on a vector of them, and gives the same bits.
typedef __INT8_TYPE__ int8;
typedef __UINT8_TYPE__ uint8;
typedef __INT16_TYPE__ int16;
typedef __UINT16_TYPE__ uint16;
typedef __INT32_TYPE__ int32;
typedef __UINT32_TYPE__ uint32;
typedef __INT64_TYPE__ int64;
typedef __UINT64_TYPE__ uint64;
typedef float float4 __attribute__((vector_size(16)));
typedef float float8 __attribute__((vector_size(32)));
typedef float float16 __attribute__((vector_size(64)));
typedef int32 mask4 __attribute__((vector_size(16)));
typedef int32 mask8 __attribute__((vector_size(32)));
typedef int32 mask16 __attribute__((vector_size(64)));

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

// A kernel does one of `parts` shares of its work on the arguments `a`, and returns one of these.
enum { DONE, BAD_INDEX, ZERO_DIVISOR, NO_MEMORY };
#define KERNEL extern "C" int KERNEL_NAME(const int64* a, int64 part, int64 parts)
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
// No round of the loop that follows reads what another writes.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// Where a share of `size` items begins, which is at a multiple of `unit`.
INLINE int64 share(int64 size, int64 unit, int64 part, int64 parts) {
    return !part ? 0 : part == parts ? size : size / unit * part / parts * unit;
}

template <class To, class From> INLINE To bits_as(From x) { return __builtin_bit_cast(To, x); }
template <class V, class T> INLINE V spread(T x) { return x - V{}; }

template <class V> struct __attribute__((packed, may_alias)) Unaligned { V value; };
template <class V> INLINE V load(const void* p) { return ((const Unaligned<V>*)p)->value; }
template <class V> INLINE void store(void* p, V x) { ((Unaligned<V>*)p)->value = x; }

template <class V> INLINE V load(const float* p, int64 s) {
    if constexpr (sizeof(V) == 16) return V{p[0], p[s], p[2 * s], p[3 * s]};
    else if constexpr (sizeof(V) == 32) return V{p[0], p[s], p[2 * s], p[3 * s], p[4 * s], p[5 * s], p[6 * s], p[7 * s]};
    else return V{p[0], p[s], p[2 * s], p[3 * s], p[4 * s], p[5 * s], p[6 * s], p[7 * s],
                  p[8 * s], p[9 * s], p[10 * s], p[11 * s], p[12 * s], p[13 * s], p[14 * s], p[15 * s]};
}

// All lanes joined into one number.
template <class F> INLINE float folded(float4 x, F join) {
    x = join(x, float4{x[2], x[3], x[2], x[3]});
    return join(x[0], x[1]);
}
template <class F> INLINE float folded(float8 x, F join) {
    return folded(join(float4{x[0], x[1], x[2], x[3]}, float4{x[4], x[5], x[6], x[7]}), join);
}
template <class F> INLINE float folded(float16 x, F join) {
    const float8 low = {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    return folded(join(low, float8{x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15]}), join);
}

// The integers that have the size of the floats.
template <class T> struct Bits { typedef int32 Type __attribute__((vector_size(sizeof(T)))); };
template <> struct Bits<float> { typedef int32 Type; };
template <class T> INLINE auto bits_of(T x) { return bits_as<typename Bits<T>::Type>(x); }

// x * y + z with one rounding, where the processor has that. Kernels otherwise round after each operation,
// as torch does.
template <class T> INLINE T fused(T x, T y, T z) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
    return x * y + z;
}
// A NaN in x stays one.
template <class T> INLINE T at_least(T low, T x) { return low > x ? low : x; }
template <class T> INLINE T at_most(T high, T x) { return high < x ? high : x; }
template <class V> INLINE V sqrt_of(V x) {
    for (unsigned l = 0; l < sizeof(V) / 4; l++) x[l] = __builtin_sqrtf(x[l]);
    return x;
}
INLINE float sqrt_of(float x) { return __builtin_sqrtf(x); }
#if defined(__FMA__) || defined(__aarch64__)
INLINE float fused(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
#endif
#if !defined(__clang__) && defined(__FMA__)
typedef double double2 __attribute__((vector_size(16)));
typedef double double4 __attribute__((vector_size(32)));
INLINE float4 fused(float4 x, float4 y, float4 z) { return __builtin_ia32_vfmaddps(x, y, z); }
INLINE float8 fused(float8 x, float8 y, float8 z) { return __builtin_ia32_vfmaddps256(x, y, z); }
INLINE double4 fused(double4 x, double4 y, double4 z) { return __builtin_ia32_vfmaddpd256(x, y, z); }
INLINE float8 at_least(float8 low, float8 x) { return __builtin_ia32_maxps256(low, x); }
INLINE float8 at_most(float8 high, float8 x) { return __builtin_ia32_minps256(high, x); }
INLINE float4 sqrt_of(float4 x) { return __builtin_ia32_sqrtps(x); }
INLINE float8 sqrt_of(float8 x) { return __builtin_ia32_sqrtps256(x); }
#ifdef __AVX512F__
typedef double double8 __attribute__((vector_size(64)));
// All lanes, with the usual rounding.
INLINE float16 fused(float16 x, float16 y, float16 z) { return __builtin_ia32_vfmaddps512_mask(x, y, z, -1, 4); }
INLINE double8 fused(double8 x, double8 y, double8 z) { return __builtin_ia32_vfmaddpd512_mask(x, y, z, -1, 4); }
INLINE float16 at_least(float16 low, float16 x) { return __builtin_ia32_maxps512_mask(low, x, x, -1, 4); }
INLINE float16 at_most(float16 high, float16 x) { return __builtin_ia32_minps512_mask(high, x, x, -1, 4); }
INLINE float16 sqrt_of(float16 x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }
#endif
#elif !defined(__clang__) && defined(__aarch64__)
INLINE float4 fused(float4 x, float4 y, float4 z) { return __builtin_aarch64_fmav4sf(x, y, z); }
#endif

// A NaN among the arguments is the result.
template <class T> INLINE T max_of(T x, T y) { return (x > y) | (x != x) ? x : y; }
template <class T> INLINE T min_of(T x, T y) { return (x < y) | (x != x) ? x : y; }
template <class T> INLINE T relu_of(T x) { return at_least(T{}, x); }
template <class T> INLINE T relu_slope_of(T gradient, T y) { return y <= T{} ? T{} : gradient; }
template <class T> INLINE T tanh_slope_of(T gradient, T y) { return gradient * (1 - y * y); }

template <class T> INLINE T abs_of(T x) { return bits_as<T>(bits_of(x) & 0x7FFFFFFF); }
INLINE int8 abs_of(int8 x) { return x < 0 ? -x : x; }
INLINE int16 abs_of(int16 x) { return x < 0 ? -x : x; }
INLINE int32 abs_of(int32 x) { return x < 0 ? -x : x; }
INLINE int64 abs_of(int64 x) { return x < 0 ? -x : x; }
INLINE double abs_of(double x) { return __builtin_fabs(x); }

// Half precision, which rounds to the nearest even number.
template <class T> INLINE T to_bfloat(T x) {
    const auto bits = bits_of(x);
    return x != x ? spread<T>(__builtin_nanf("")) : bits_as<T>((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000);
}
struct bfloat {
    uint16 bits;
    operator float() const { return bits_as<float>((uint32)bits << 16); }
    void operator=(float x) { bits = bits_of(to_bfloat(x)) >> 16; }
};
struct half {
    uint16 bits;
    operator float() const {
        const uint32 size = bits & 0x7FFF;
        const float x = size >= 0x7C00 ? bits_as<float>(size << 13 | 0x7F800000)
                        : size < 0x400 ? size * 0x1p-24f
                                       : bits_as<float>((size << 13) + (112 << 23));
        return bits >> 15 ? -x : x;
    }
    void operator=(float x) {
        const float size = abs_of(x);
        const int32 own = bits_of(size);
        // Adding a half leaves a tiny number's multiples of 2 ** -24 in the lowest bits.
        const int32 rounded = size != size ? 0x7E00 : size >= 65520 ? 0x7C00 : size < 0x1p-14f ? bits_of(size + 0.5f) - bits_of(0.5f)
                              : (own - (112 << 23) + 0xFFF + (own >> 13 & 1)) >> 13;
        bits = rounded | (bits_of(x) >> 16 & 0x8000);
    }
};
OUTLINE float to_half(float x) {
    half rounded;
    rounded = x;
    return rounded;
}

// Division, powers and shifts, with torch's answers at the edges.
template <class T> constexpr bool is_real = T(0.5) != 0;

template <class T> INLINE T fmod_of(T x, T y) {
    if constexpr (is_real<T>) return sizeof(T) == 4 ? __builtin_fmodf(x, y) : __builtin_fmod(x, y);
    else return y == -1 ? 0 : x % y;
}
template <class T> INLINE T remainder_of(T x, T y) {
    const T rest = fmod_of(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
template <class T> INLINE T trunc_divide_of(T x, T y) {
    if constexpr (is_real<T>) return __builtin_trunc(x / y);
    else return y == -1 ? -x : x / y;
}
template <class T> INLINE T floor_divide_of(T x, T y) {
    const T rest = fmod_of(x, y), back = rest != 0 && (rest < 0) != (y < 0);
    if constexpr (is_real<T>) {
        const T near = (x - rest) / y - back, whole = __builtin_floor(near);
        return y == 0 ? x / y : near == 0 ? __builtin_copysign(0, x / y) : whole + (near - whole > 0.5);
    } else return trunc_divide_of(x, y) - back;
}
template <class T> static T pow_of(T x, T y) {
    if constexpr (is_real<T>) return sizeof(T) == 4 ? __builtin_powf(x, y) : __builtin_pow(x, y);
    else {
        if (y < 0) return x == 1 || x == -1 ? (y & 1 ? x : 1) : 0;
        T power = 1;
        for (; y; y >>= 1, x *= x) power *= y & 1 ? x : 1;
        return power;
    }
}
template <class T> INLINE T shift_left_of(T x, T y) { return (uint64)y < 8 * sizeof(T) ? (uint64)x << y : 0; }
template <class T> INLINE T shift_right_of(T x, T y) { return (uint64)y < 8 * sizeof(T) ? x >> y : -(x < 0); }
