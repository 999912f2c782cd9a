// Batched float32 matrix product for AVX2 and AVX-512: c[g] = a[g] b[g], with any strides for a and b.
// Every element of c sums over k in order, so results depend on neither g nor the thread count.
// With BFLOAT16 defined, a and b are bfloat16, and each "float" of theirs holds two neighbours along k.
#include <immintrin.h>
#include <omp.h>

#include <cstdint>

namespace {

// The standard library's headers would double the time that this file takes to build.
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// `load` and `store` touch only the first `count` floats. WIDEST vectors by 6 rows fill the registers.
#ifdef __AVX512F__
using Vector = __m512;
constexpr int64_t LANES = 16, WIDEST = 4;

inline __mmask16 first_lanes(int64_t count) { return count >= LANES ? 0xFFFF : (1u << count) - 1; }
inline Vector load(const float* x, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), x); }
inline void store(float* x, int64_t count, Vector v) { _mm512_mask_storeu_ps(x, first_lanes(count), v); }
inline Vector multiply_add(float a, Vector b, Vector c) {
#ifdef BFLOAT16
    return _mm512_dpbf16_ps(c, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#else
    return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#endif
}

// Four perfect shuffles transpose a square.
inline void transpose(Vector (&x)[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int pass = 0; pass < 4; pass++) {
        Vector y[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) y[i] = _mm512_permutex2var_ps(x[i / 2], i % 2 ? high : low, x[i / 2 + 8]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
}
#else
using Vector = __m256;
constexpr int64_t LANES = 8, WIDEST = 2;

inline __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vector load(const float* x, int64_t count) {
    return count >= LANES ? _mm256_loadu_ps(x) : _mm256_maskload_ps(x, first_lanes(count));
}
inline void store(float* x, int64_t count, Vector v) {
    count >= LANES ? _mm256_storeu_ps(x, v) : _mm256_maskstore_ps(x, first_lanes(count), v);
}
inline Vector multiply_add(float a, Vector b, Vector c) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c); }

// Each quarter is transposed where it lies, and two then swap, since moves between a vector's halves are slow.
inline void transpose(Vector (&x)[LANES]) {
#pragma GCC unroll 2
    for (int pass = 0; pass < 2; pass++) {
        Vector y[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++) {
            const Vector* pair = x + i / 4 * 4 + i % 4 / 2;
            y[i] = i % 2 ? _mm256_unpackhi_ps(pair[0], pair[2]) : _mm256_unpacklo_ps(pair[0], pair[2]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        const Vector upper = x[i], lower = x[i + 4];
        x[i] = _mm256_insertf128_ps(upper, _mm256_castps256_ps128(lower), 1);
        x[i + 4] = _mm256_permute2f128_ps(upper, lower, 0x31);
    }
}
#endif

constexpr int64_t PANEL = WIDEST * LANES;   // columns of b that one task covers
constexpr int64_t DEPTH = 256;              // rows of b packed at a time
constexpr int64_t HEIGHT = 516;             // rows of c that one task covers
constexpr int64_t CLOSE_ROWS = 64;          // rows of b this near each other stay cached without packing
constexpr int64_t CROWDED = 512;            // a multiple of this between a's columns calls for a `Band`
constexpr int64_t PARALLEL_FROM = 1 << 17;  // multiply-adds below which a second thread costs time

struct Block {
    const float* a;
    int64_t a_row, a_col;
    const float* b;
    int64_t b_row;
    float* c;
    int64_t c_row, rows, depth, columns;
    bool accumulate;
};

// Keeps the ROWS x VECTORS tile of c that starts at row `top` in registers while it walks k.
template <int ROWS, int VECTORS>
inline void multiply_tile(const Block& p, int64_t top) {
    const auto count = [&](int v) { return v < VECTORS - 1 ? LANES : p.columns - v * LANES; };
    const float *a = p.a + top * p.a_row, *b = p.b;
    float* c = p.c + top * p.c_row;
    Vector sum[ROWS][VECTORS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++)
            sum[r][v] = p.accumulate ? load(c + r * p.c_row + v * LANES, count(v)) : Vector{};
#pragma GCC unroll 4
    for (int64_t k = 0; k < p.depth; k++, a += p.a_col, b += p.b_row) {
        Vector right[VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) right[v] = load(b + v * LANES, LANES);
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sum[r][v] = multiply_add(a[r * p.a_row], right[v], sum[r][v]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) store(c + r * p.c_row + v * LANES, count(v), sum[r][v]);
}

template <int VECTORS = WIDEST>
void multiply(const Block p) {
    if constexpr (VECTORS > 1)
        if (p.columns <= (VECTORS - 1) * LANES) return multiply<VECTORS - 1>(p);
    constexpr int ROWS = VECTORS == 1 ? 8 : 6;
    int64_t top = 0;
    // Two tiles of 4 rows beat one of 6 and two single rows, whose sums wait for each other.
    const int64_t tall = p.rows - (p.rows % ROWS == 2 && ROWS == 6 ? 8 : 0);
    for (; top + ROWS <= tall; top += ROWS) multiply_tile<ROWS, VECTORS>(p, top);
    for (; top + 4 <= p.rows; top += 4) multiply_tile<4, VECTORS>(p, top);
    for (; top < p.rows; top++) multiply_tile<1, VECTORS>(p, top);
}

// Copies depth x columns of b into rows of PANEL floats, padded with zeros to whole vectors.
void pack(const float* b, int64_t b_row, int64_t b_col, int64_t depth, int64_t columns, float* packed) {
    if (b_col == 1) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < columns; n += LANES)
                store(packed + k * PANEL + n, LANES, load(b + k * b_row + n, columns - n));
    } else if (b_row == 1) {
        for (int64_t n = 0; n < columns; n += LANES)
            for (int64_t k = 0; k < depth; k += LANES) {
                Vector x[LANES];
                if (n + LANES <= columns && k + LANES <= depth)
#pragma GCC unroll 16
                    for (int i = 0; i < LANES; i++) x[i] = load(b + (n + i) * b_col + k, LANES);
                else
#pragma GCC unroll 16
                    for (int i = 0; i < LANES; i++)
                        x[i] = n + i < columns ? load(b + (n + i) * b_col + k, depth - k) : Vector{};
                transpose(x);
#pragma GCC unroll 16
                for (int i = 0; i < LANES; i++) store(packed + (k + i) * PANEL + n, LANES, x[i]);
            }
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < PANEL; n++) packed[k * PANEL + n] = n < columns ? b[k * b_row + n * b_col] : 0;
    }
}

// A thread's copy of the band of a that it is working on, for an a whose columns are contiguous. Columns that
// lie a large power of two apart evict each other from the cache; here they are an odd number of lines apart.
struct Band {
    static constexpr int64_t COLUMN = 33 * 16;
    static_assert(COLUMN >= HEIGHT);
    int64_t held = -1;
    float* copy = nullptr;

    ~Band() { delete[] copy; }

    const float* of(const float* a, int64_t number, int64_t a_col, int64_t rows, int64_t k) {
        if (!copy) copy = new float[k * COLUMN];
        if (number != held)
            for (int64_t i = 0; i < k; i++) __builtin_memcpy(copy + i * COLUMN, a + i * a_col, rows * sizeof(float));
        held = number;
        return copy;
    }
};

void multiply_groups(const float* a, const float* b, float* c, int64_t groups, int64_t m, int64_t n, int64_t k,
                     int64_t a_group, int64_t a_row, int64_t a_col, int64_t b_group, int64_t b_row, int64_t b_col) {
    const int64_t panels = (n + PANEL - 1) / PANEL, bands = (m + HEIGHT - 1) / HEIGHT;
    const int64_t tasks = groups * bands * panels;
    const bool is_crowded = a_row == 1 && a_col >= m && a_col % CROWDED == 0 && n >= CROWDED / 2;
    const auto run = [&](int64_t task, Band& band) {
        alignas(64) float packed[DEPTH * PANEL];
        const int64_t g = task / (bands * panels), top = task / panels % bands * HEIGHT, left = task % panels * PANEL;
        const int64_t rows = least(HEIGHT, m - top), columns = least(PANEL, n - left);
        const bool in_place = b_col == 1 && columns % LANES == 0 && (b_row <= CLOSE_ROWS || rows <= 6);
        const float* own = a + g * a_group + top * a_row;
        if (is_crowded) own = band.of(own, task / panels, a_col, rows, k);
        const int64_t own_col = is_crowded ? Band::COLUMN : a_col;
        for (int64_t front = 0; front < k; front += DEPTH) {
            const int64_t depth = least(DEPTH, k - front);
            const float* source = b + g * b_group + front * b_row + left * b_col;
            if (!in_place) pack(source, b_row, b_col, depth, columns, packed);
            multiply({own + front * own_col, a_row, own_col, in_place ? source : packed,
                      in_place ? b_row : PANEL, c + (g * m + top) * n + left, n, rows, depth, columns, front > 0});
        }
    };
    if (tasks == 1 || groups * m * n * k < PARALLEL_FROM || omp_in_parallel() || omp_get_max_threads() == 1) {
        Band band;
        for (int64_t task = 0; task < tasks; task++) run(task, band);
        return;
    }
    // A static schedule gives a thread the same members as Inductor's loops, so they stay in its cache.
#pragma omp parallel
    {
        Band band;
#pragma omp for schedule(static) nowait
        for (int64_t task = 0; task < tasks; task++) run(task, band);
    }
}

#ifdef BFLOAT16
// Lines of k bfloat16 numbers as lines of pairs: where they are if they already lie so, or else in a copy.
struct Pairs {
    const float* data;
    int64_t group, along, across;
    uint32_t* copy = nullptr;

    ~Pairs() { delete[] copy; }

    Pairs(const uint16_t* x, int64_t groups, int64_t k, int64_t lines, int64_t x_group, int64_t x_along,
          int64_t x_across)
        : data(reinterpret_cast<const float*>(x)), group(x_group / 2), along(1), across(x_across / 2) {
        if (x_along == 1 && (k | x_group | x_across | reinterpret_cast<intptr_t>(x) / 2) % 2 == 0) return;
        const int64_t pairs = (k + 1) / 2;
        copy = new uint32_t[groups * pairs * lines];
        data = reinterpret_cast<const float*>(copy), group = pairs * lines, along = lines, across = 1;
#pragma omp parallel for schedule(static) if (groups * k * lines >= PARALLEL_FROM && !omp_in_parallel())
        for (int64_t i = 0; i < groups * pairs; i++) {
            const bool is_whole = i % pairs * 2 + 1 < k;
            const uint16_t* low = x + i / pairs * x_group + i % pairs * 2 * x_along;
            uint32_t* out = copy + i * lines;
            if (is_whole && x_across == 1) {
#pragma omp simd
                for (int64_t j = 0; j < lines; j++) out[j] = low[j] | uint32_t{low[j + x_along]} << 16;
            } else {
                for (int64_t j = 0; j < lines; j++, low += x_across)
                    out[j] = *low | (is_whole ? uint32_t{low[x_along]} << 16 : 0);
            }
        }
    }
};
using Number = uint16_t;
#else
using Number = float;
#endif

}  // namespace

extern "C" void kernel(const Number* a, const Number* b, float* c, int64_t groups, int64_t m, int64_t n, int64_t k,
                       int64_t a_group, int64_t a_row, int64_t a_col, int64_t b_group, int64_t b_row, int64_t b_col) {
#ifdef BFLOAT16
    const Pairs x(a, groups, k, m, a_group, a_col, a_row), y(b, groups, k, n, b_group, b_row, b_col);
    multiply_groups(x.data, y.data, c, groups, m, n, (k + 1) / 2, x.group, x.across, x.along, y.group, y.along,
                    y.across);
#else
    multiply_groups(a, b, c, groups, m, n, k, a_group, a_row, a_col, b_group, b_row, b_col);
#endif
}
