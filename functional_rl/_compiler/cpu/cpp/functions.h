// The elementary functions that vectors need. In float32 each is within four units of the last place.
#define IN_FLOAT64(name) INLINE double name##_of(double x) { return __builtin_##name(x); }
IN_FLOAT64(sqrt) IN_FLOAT64(exp) IN_FLOAT64(expm1) IN_FLOAT64(log) IN_FLOAT64(log1p)
IN_FLOAT64(sin) IN_FLOAT64(cos) IN_FLOAT64(tanh) IN_FLOAT64(erf)

// The coefficients run from the highest power down.
template <class T, class... Rest> INLINE T polynomial(T x, float highest, Rest... rest) {
    T sum = spread<T>(highest);
    ((sum = fused(sum, x, spread<T>(rest))), ...);
    return sum;
}
template <class T> INLINE T within(T x, float low, float high) {
    return at_most(spread<T>(high), at_least(spread<T>(low), x));
}
template <class T> INLINE T with_sign_of(T size, T x) { return bits_as<T>(bits_of(size) | (bits_of(x) & ~0x7FFFFFFF)); }

// Adding this rounds a float to a whole number, which then stands in its lowest bits.
constexpr float ROUNDER = 0x1.8p23f, INFINITE = __builtin_inff();
// The first has few bits, so that its multiples are exact.
constexpr float LOG_2_HIGH = 0x1.62e4p-1f, LOG_2_LOW = 1.42860682e-6f;

// Taylor's series of exp(x) - 1, for |x| up to log(2) / 2.
template <class T> INLINE T small_expm1(T x) {
    return fused(x * x, polynomial(x, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f), x);
}

template <class T> OUTLINE T exp_of(T x) {
    x = within(x, -104.f, 89.f);
    const T shifted = fused(x, spread<T>(1.44269504f), spread<T>(ROUNDER)), twos = shifted - ROUNDER;
    const T rest = fused(twos, spread<T>(-LOG_2_LOW), fused(twos, spread<T>(-LOG_2_HIGH), x));
    // In two factors, the power of two reaches both the subnormal numbers and infinity.
    const auto power = bits_of(shifted) - bits_of(ROUNDER), first = power >> 1;
    return (small_expm1(rest) + 1) * bits_as<T>((first + 127) << 23) * bits_as<T>((power - first + 127) << 23);
}

template <class T> OUTLINE T expm1_of(T x) { return with_sign_of(abs_of(x) < 0.34f ? small_expm1(x) : exp_of(x) - 1, x); }

template <class T> OUTLINE T log_of(T x) {
    const auto is_tiny = x < 0x1p-126f;
    const auto bits = bits_of(is_tiny ? x * 0x1p24f : x), power = (bits - bits_of(0.70710678f)) >> 23;
    const T twos = bits_as<T>(power + bits_of(ROUNDER)) - (is_tiny ? spread<T>(ROUNDER + 24) : spread<T>(ROUNDER));
    // log(1 + f) is 2 atanh(s).
    const T f = bits_as<T>(bits - (power << 23)) - 1, s = f / (f + 2), square = s * s;
    const T near = fused(s, square * polynomial(square, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3) - f, f);
    const T usual = fused(twos, spread<T>(LOG_2_HIGH), fused(twos, spread<T>(LOG_2_LOW), near));
    const T edge = x == 0 ? spread<T>(-INFINITE) : x < 0 ? spread<T>(__builtin_nanf("")) : x;
    return (x > 0) & (x < INFINITE) ? usual : edge;
}

// The quotient makes up for the rounding of 1 + x.
template <class T> OUTLINE T log1p_of(T x) {
    const T sum = 1 + x;
    return (sum == 1) | (x == INFINITE) ? x : log_of(sum) * (x / (sum - 1));
}

// sin(x + quarters * pi / 2). Up to the limit, the multiples of all but the last piece of pi / 2 are exact.
constexpr float LARGEST_QUICK_ANGLE = 8192;
template <class T> INLINE T quick_wave(T x, int32 quarters) {
    const T shifted = fused(x, spread<T>(0.636619772f), spread<T>(ROUNDER)), turns = ROUNDER - shifted;
    T rest = fused(turns, spread<T>(0x1.92p0f), x);
    rest = fused(turns, spread<T>(0x1.fb4p-12f), rest);
    rest = fused(turns, spread<T>(0x1.444p-24f), rest);
    rest = fused(turns, spread<T>(2.5633441e-12f), rest);
    const T square = rest * rest;
    const T sine = rest * polynomial(square, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f);
    const T cosine = polynomial(square, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.f);
    const auto quadrant = bits_of(shifted) + quarters;
    return bits_as<T>(bits_of((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
}
OUTLINE float wave(float x, int32 quarters) {
    if (abs_of(x) > LARGEST_QUICK_ANGLE) return quarters ? __builtin_cosf(x) : __builtin_sinf(x);
    return quick_wave(x, quarters);
}
template <class V> OUTLINE V wave(V x, int32 quarters) {
    const V sizes = abs_of(x) > LARGEST_QUICK_ANGLE ? spread<V>(1.f) : V{};
    if (folded(sizes, [](auto x, auto y) { return x + y; }) == 0) return quick_wave(x, quarters);
    for (unsigned l = 0; l < sizeof(V) / 4; l++) x[l] = wave(x[l], quarters);
    return x;
}
template <class T> INLINE T sin_of(T x) { return x == 0 ? x : wave(x, 0); }
template <class T> INLINE T cos_of(T x) { return wave(x, 1); }

// A ratio that is fitted for the least relative error on [0, 9.02], beyond which tanh is 1 in float32.
template <class T> INLINE T tanh_of(T x) {
    const T square = at_most(spread<T>(9.02f * 9.02f), x * x);
    const T above = polynomial(square, 1.33841453e-08f, 2.06357181e-05f, 0.00349745131f, 0.133826822f, 1.f);
    const T below = polynomial(square, 7.7901899e-07f, 0.0003288507f, 0.0258843377f, 0.467160046f, 1.f);
    return within(x * above / below, -1.f, 1.f);
}

// Least-squares fits to erf(x) / x up to 1, and to log(1 - erf(x)) from there to 4.
template <class T> OUTLINE T erf_of(T x) {
    const T size = within(abs_of(x), 0.f, 4.f);
    const T near = size * polynomial(size * size, 7.88249046e-05f, -0.000801884693f, 0.0051893102f, -0.0268543273f,
                                     0.112835974f, -0.376126269f, 1.12837917f);
    const T far = 1 - exp_of(polynomial(size, -1.81734652e-05f, 0.00039633476f, -0.00396501337f, 0.0245204748f,
                                        -0.107266584f, -0.634347267f, -1.1289806f, 5.5311143e-05f));
    return with_sign_of(size < 1 ? near : far, x);
}
