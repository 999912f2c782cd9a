// Batched float32 matrix product for AVX-512: c[g] = a[g] b[g], with any strides for a and b.
// Every element of c sums over k in order, so results depend on neither g nor the thread count.
#include <immintrin.h>

#include <algorithm>
#include <cstdint>

namespace {

constexpr int64_t LANES = 16;
constexpr int64_t PANEL = 4 * LANES;  // columns of b that one task covers
constexpr int64_t DEPTH = 256;        // rows of b packed at a time
constexpr int64_t HEIGHT = 516;       // rows of c that one task covers; a multiple of every ROWS
constexpr int64_t PARALLEL_FROM = 1 << 17;  // multiply-adds below which a second thread costs time

inline __mmask16 first_lanes(int64_t count) { return count >= LANES ? 0xFFFF : (1u << count) - 1; }

struct Block {
    const float* a;
    int64_t a_row, a_col;
    const float* b;
    int64_t b_row;
    float* c;
    int64_t c_row, rows, depth, columns;
    bool accumulate;
};

// Keeps a ROWS x VECTORS tile of c in registers while it walks k.
template <int ROWS, int VECTORS>
void multiply(const Block& p) {
    __mmask16 mask[VECTORS];
    for (int v = 0; v < VECTORS; v++) mask[v] = v < VECTORS - 1 ? 0xFFFF : first_lanes(p.columns - v * LANES);
    for (int64_t top = 0; top < p.rows; top += ROWS) {
        __m512 sum[ROWS][VECTORS];
        int64_t row[ROWS];
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++) {
            // Past the edge the last row is computed again, which stores the same numbers twice.
            row[r] = std::min<int64_t>(top + r, p.rows - 1);
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++)
                sum[r][v] = _mm512_maskz_loadu_ps(p.accumulate ? mask[v] : 0, p.c + row[r] * p.c_row + v * LANES);
        }
        const float *a = p.a, *b = p.b;
        for (int64_t k = 0; k < p.depth; k++, a += p.a_col, b += p.b_row) {
            __m512 right[VECTORS];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) right[v] = _mm512_loadu_ps(b + v * LANES);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++) {
                __m512 left = _mm512_set1_ps(a[row[r] * p.a_row]);
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sum[r][v] = _mm512_fmadd_ps(left, right[v], sum[r][v]);
            }
        }
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++)
                _mm512_mask_storeu_ps(p.c + row[r] * p.c_row + v * LANES, mask[v], sum[r][v]);
    }
}

void multiply_any(const Block& p) {
    switch ((p.columns + LANES - 1) / LANES) {
        case 1: return multiply<8, 1>(p);
        case 2: return multiply<6, 2>(p);
        case 3: return multiply<6, 3>(p);
        default: return p.rows <= 2 ? multiply<1, 4>(p) : multiply<6, 4>(p);
    }
}

// Four perfect shuffles transpose 16 x 16.
inline void transpose(__m512 (&x)[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int pass = 0; pass < 4; pass++) {
        __m512 y[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            y[2 * i] = _mm512_permutex2var_ps(x[i], low, x[i + 8]);
            y[2 * i + 1] = _mm512_permutex2var_ps(x[i], high, x[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
}

// Copies depth x columns of b into rows of PANEL floats, padded with zeros to whole vectors.
void pack(const float* b, int64_t b_row, int64_t b_col, int64_t depth, int64_t columns, float* packed) {
    if (b_col == 1) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < columns; n += LANES)
                _mm512_store_ps(packed + k * PANEL + n,
                                _mm512_maskz_loadu_ps(first_lanes(columns - n), b + k * b_row + n));
    } else if (b_row == 1) {
        for (int64_t n = 0; n < columns; n += LANES)
            for (int64_t k = 0; k < depth; k += LANES) {
                __m512 x[LANES];
#pragma GCC unroll 16
                for (int i = 0; i < LANES; i++)
                    x[i] = _mm512_maskz_loadu_ps(n + i < columns ? first_lanes(depth - k) : 0, b + (n + i) * b_col + k);
                transpose(x);
#pragma GCC unroll 16
                for (int i = 0; i < LANES; i++) _mm512_store_ps(packed + (k + i) * PANEL + n, x[i]);
            }
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < PANEL; n++) packed[k * PANEL + n] = n < columns ? b[k * b_row + n * b_col] : 0;
    }
}

}  // namespace

extern "C" void kernel(const float* a, const float* b, float* c, int64_t groups, int64_t m, int64_t n, int64_t k,
                       int64_t a_group, int64_t a_row, int64_t a_col, int64_t b_group, int64_t b_row, int64_t b_col) {
    const int64_t panels = (n + PANEL - 1) / PANEL, bands = (m + HEIGHT - 1) / HEIGHT;
    const int64_t tasks = groups * bands * panels;
    // A static schedule gives a thread the same members as Inductor's loops, so they stay in its cache.
#pragma omp parallel for schedule(static) if (tasks > 1 && groups * m * n * k >= PARALLEL_FROM)
    for (int64_t task = 0; task < tasks; task++) {
        alignas(64) float packed[DEPTH * PANEL];
        const int64_t g = task / (bands * panels), top = task / panels % bands * HEIGHT, left = task % panels * PANEL;
        const int64_t rows = std::min(HEIGHT, m - top), columns = std::min(PANEL, n - left);
        const bool in_place = b_col == 1 && columns % LANES == 0 && (b_row <= PANEL || rows <= 6);
        for (int64_t front = 0; front < k; front += DEPTH) {
            const int64_t depth = std::min(DEPTH, k - front);
            const float* source = b + g * b_group + front * b_row + left * b_col;
            if (!in_place) pack(source, b_row, b_col, depth, columns, packed);
            multiply_any({a + g * a_group + top * a_row + front * a_col, a_row, a_col, in_place ? source : packed,
                          in_place ? b_row : PANEL, c + (g * m + top) * n + left, n, rows, depth, columns, front > 0});
        }
    }
}
