// A batched matrix product of Number: c[g] = finish(a[g] b[g] + bias[g]), with any strides for a and b.
// Every element of c sums over k in order, so results depend on neither g nor the number of threads.
// With PAIRED, each "float" of a and b holds two bfloat16 numbers that are neighbours along k.
typedef Number Vector __attribute__((vector_size(VECTOR_BYTES)));
enum Finish { NOTHING, RELU, TANH, RELU_SLOPE, TANH_SLOPE };

// WIDEST vectors by 6 rows fill the registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int WIDEST = 4;
#else
constexpr int WIDEST = 2;
#endif
constexpr int64 LANES = VECTOR_BYTES / sizeof(Number);
constexpr int64 PANEL = WIDEST * LANES;  // columns of b that one task covers
constexpr int64 STRIP = 256 / sizeof(Number);  // the same, for a task that goes row by row
constexpr int64 SHALLOW = 8;             // the longest sums that do so
constexpr int64 DEPTH = 256;             // rows of b packed at a time
constexpr int64 HEIGHT = 516;            // rows of c that one task covers
constexpr int64 CLOSE_ROWS = 64;         // rows of b this near each other stay cached without packing
constexpr int64 CROWDED = 512;           // a multiple of this between a's columns calls for a copy of a

static const Number ZEROS[STRIP] = {};

INLINE int64 least(int64 a, int64 b) { return a < b ? a : b; }

template <class V> INLINE V multiply_add(V a, V b, V sum) {
    if constexpr (PAIRED) {
#ifdef __AVX512BF16__
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
#else
        sum = fused(bits_as<V>(bits_of(a) & -0x10000), bits_as<V>(bits_of(b) & -0x10000), sum);
        return fused(bits_as<V>(bits_of(a) << 16), bits_as<V>(bits_of(b) << 16), sum);
#endif
    } else return fused(a, b, sum);
}

// Whole vectors of b, c and `activated` may be touched. The sums begin as `start`, whose rows are `start_row` apart.
struct Block {
    const Number *a, *b, *start, *activated;
    Number* c;
    int64 a_row, a_col, b_row, c_row, start_row, rows, depth, finish;
};

#define EACH(r, v) \
    _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; r++) _Pragma("GCC unroll 16") for (int v = 0; v < VECTORS; v++)

// Keeps the ROWS x VECTORS tile of c that starts at row `top` in registers while it walks k.
template <int ROWS, int VECTORS> INLINE void multiply_tile(const Block& p, int64 top) {
    const Number *a = p.a + top * p.a_row, *b = p.b;
    Vector sum[ROWS][VECTORS];
    EACH(r, v) sum[r][v] = load<Vector>(p.start + (top + r) * p.start_row + v * LANES);
#pragma GCC unroll 2
    for (int64 k = p.depth; k; k--, a += p.a_col, b += p.b_row)
        EACH(r, v) sum[r][v] = multiply_add(spread<Vector>(a[r * p.a_row]), load<Vector>(b + v * LANES), sum[r][v]);
    if (p.finish == RELU) {
        EACH(r, v) sum[r][v] = relu_of(sum[r][v]);
    } else if (p.finish == RELU_SLOPE) {
        EACH(r, v) sum[r][v] = relu_slope_of(sum[r][v], load<Vector>(p.activated + (top + r) * p.c_row + v * LANES));
    } else if (p.finish == TANH_SLOPE) {
        EACH(r, v) sum[r][v] = tanh_slope_of(sum[r][v], load<Vector>(p.activated + (top + r) * p.c_row + v * LANES));
    }
    EACH(r, v) store(p.c + (top + r) * p.c_row + v * LANES, sum[r][v]);
}

template <int VECTORS> OUTLINE void multiply(const Block p) {
    constexpr int ROWS = VECTORS == 1 ? 8 : 6;
    int64 top = 0;
    // Two tiles of 4 rows beat one of 6 and one of 2, whose sums wait for each other.
    const int64 tall = p.rows - (p.rows % ROWS == 2 && ROWS == 6 ? 8 : 0);
    for (; top + ROWS <= tall; top += ROWS) multiply_tile<ROWS, VECTORS>(p, top);
    for (; top + 4 <= p.rows; top += 4) multiply_tile<4, VECTORS>(p, top);
    for (; top + 2 <= p.rows; top += 2) multiply_tile<2, VECTORS>(p, top);
    if (top < p.rows) multiply_tile<1, VECTORS>(p, top);
}

// For short sums or a single row, where setting up a tall tile would take longer than the sums.
OUTLINE void multiply_by_row(const Block p) {
    for (int64 top = 0; top < p.rows; top++) multiply_tile<1, STRIP / LANES>(p, top);
}

template <int VECTORS = WIDEST> INLINE void multiply(const Block& p, int64 columns) {
    if constexpr (VECTORS > 1)
        if (columns <= (VECTORS - 1) * LANES) return multiply<VECTORS - 1>(p, columns);
    multiply<VECTORS>(p);
}

// Writes 4 rows of LANES floats, from LANES columns of 4 that lie `b_col` apart.
#if __has_builtin(__builtin_shufflevector)
#define CAN_TRANSPOSE (sizeof(Number) == 4)
#define IN_FOURS(i, j, k, l, at) i + at, j + at, k + at, l + at
#if VECTOR_BYTES == 64
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, IN_FOURS(__VA_ARGS__, 0), IN_FOURS(__VA_ARGS__, 4), IN_FOURS(__VA_ARGS__, 8), IN_FOURS(__VA_ARGS__, 12))
#elif VECTOR_BYTES == 32
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, IN_FOURS(__VA_ARGS__, 0), IN_FOURS(__VA_ARGS__, 4))
#else
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#endif
template <int BYTES> INLINE auto every_fourth(const Number* b, int64 b_col) {
    if constexpr (BYTES == 16) return load<float4>(b);
    else {
        const auto low = every_fourth<BYTES / 2>(b, b_col), high = every_fourth<BYTES / 2>(b + BYTES / 8 * b_col, b_col);
        if constexpr (BYTES == 32) return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
        else return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    }
}
INLINE void transpose(const Number* b, int64 b_col, Number* packed) {
    constexpr int Y = VECTOR_BYTES / 4;
    const auto w = every_fourth<VECTOR_BYTES>(b, b_col), x = every_fourth<VECTOR_BYTES>(b + b_col, b_col);
    const auto y = every_fourth<VECTOR_BYTES>(b + 2 * b_col, b_col), z = every_fourth<VECTOR_BYTES>(b + 3 * b_col, b_col);
    const auto wx_low = SHUFFLE(w, x, 0, Y, 1, Y + 1), wx_high = SHUFFLE(w, x, 2, Y + 2, 3, Y + 3);
    const auto yz_low = SHUFFLE(y, z, 0, Y, 1, Y + 1), yz_high = SHUFFLE(y, z, 2, Y + 2, 3, Y + 3);
    store(packed, SHUFFLE(wx_low, yz_low, 0, 1, Y, Y + 1));
    store(packed + PANEL, SHUFFLE(wx_low, yz_low, 2, 3, Y + 2, Y + 3));
    store(packed + 2 * PANEL, SHUFFLE(wx_high, yz_high, 0, 1, Y, Y + 1));
    store(packed + 3 * PANEL, SHUFFLE(wx_high, yz_high, 2, 3, Y + 2, Y + 3));
}
#else
#define CAN_TRANSPOSE false
INLINE void transpose(const Number*, int64, Number*) {}
#endif

// Copies depth x columns of b into rows of PANEL numbers, padded with zeros to whole vectors.
OUTLINE void pack(const Number* b, int64 b_row, int64 b_col, int64 depth, int64 columns, Number* packed) {
    for (int64 n = 0; n < columns; n += LANES, b += LANES * b_col, packed += LANES) {
        const int64 count = least(LANES, columns - n);
        int64 k = 0;
        if (count == LANES && b_col == 1)
            for (; k < depth; k++) store(packed + k * PANEL, load<Vector>(b + k * b_row));
        if (count == LANES && b_row == 1 && CAN_TRANSPOSE)
            for (; k + 4 <= depth; k += 4) transpose(b + k, b_col, packed + k * PANEL);
        for (int64 i = k; i < depth; i++) store(packed + i * PANEL, Vector{});
        for (int64 l = 0; l < count; l++)
            for (int64 i = k; i < depth; i++) packed[i * PANEL + l] = b[i * b_row + l * b_col];
    }
}

template <class V> OUTLINE void apply_tanh(Number* c, int64 c_row, int64 rows, int64 columns) {
    if constexpr (sizeof(V{}[0]) == 4)
        for (int64 r = 0; r < rows; r++, c += c_row)
            for (Number* x = c; x < c + columns; x += LANES) store(x, tanh_of(load<V>(x)));
}

KERNEL {
    const Number *left = (Number*)a[0], *right = (Number*)a[1], *bias = (Number*)a[2], *activated = (Number*)a[3];
    Number* out = (Number*)a[4];
    const int64 groups = a[5], m = a[6], n = a[7], k = a[8], a_group = a[9], a_row = a[10], a_col = a[11];
    const int64 b_group = a[12], b_row = a[13], b_col = a[14], bias_group = a[15], finish = a[16];
    const bool is_by_row = b_col == 1 && n % STRIP == 0 && (k <= SHALLOW || m == 1);
    const int64 width = is_by_row ? STRIP : PANEL;
    const int64 panels = is_by_row ? n / STRIP : (n + PANEL - 1) / PANEL, bands = (m + HEIGHT - 1) / HEIGHT, tasks = groups * bands * panels;

    // Columns of a that lie a large power of two apart evict each other from the cache. In the copy of a band
    // they are an odd number of lines apart.
    constexpr int64 SPACED = 33 * 16;
    static_assert(SPACED >= HEIGHT);
    Number* spaced = nullptr;
    if (a_row == 1 && a_col >= m && a_col % CROWDED == 0 && n >= CROWDED / 2)
        if (!(spaced = (Number*)__builtin_malloc(k * SPACED * sizeof(Number)))) return NO_MEMORY;

    // A panel that ends within a vector is worked out in `edge`.
    constexpr int64 EDGE_ROWS = 96;
    alignas(64) Number packed[DEPTH * PANEL], first[PANEL], edge[2][EDGE_ROWS * PANEL];
    const int64 begin = share(tasks, 1, part, parts), end = share(tasks, 1, part + 1, parts);
    int64 g = 0, top = 0, side = 0;
    if (begin) g = begin / (bands * panels), top = begin / panels % bands * HEIGHT, side = begin % panels * width;
    for (int64 task = begin; task < end; task++) {
        const int64 height = least(HEIGHT, m - top), columns = least(width, n - side);
        const bool is_ragged = columns % LANES, is_near = b_row <= CLOSE_ROWS || height <= 6;
        const bool is_in_place = is_by_row || (b_col == 1 && !is_ragged && is_near);
        const Number* band = left + g * a_group + top * a_row;
        if (spaced && (task == begin || !side))
            for (int64 i = 0; i < k; i++) __builtin_memcpy(spaced + i * SPACED, band + i * a_col, height * sizeof(Number));
        const Number* start = bias ? bias + g * bias_group + side : ZEROS;
        if (bias && is_ragged) pack(start, 0, 1, 1, columns, first), start = first;

        for (int64 row = 0, rows; row < height; row += rows) {
            rows = is_ragged ? least(EDGE_ROWS, height - row) : height;
            const int64 at = (g * m + top + row) * n + side;
            Block p;
            p.a_row = a_row, p.a_col = spaced ? SPACED : a_col, p.rows = rows;
            p.c = is_ragged ? edge[0] : out + at, p.c_row = is_ragged ? PANEL : n;
            p.activated = is_ragged ? edge[1] : activated + at;
            if (is_ragged && activated) pack(activated + at, n, 1, rows, columns, edge[1]);
            for (int64 front = 0; front < k; front += DEPTH) {
                const Number* source = right + g * b_group + front * b_row + side * b_col;
                p.depth = least(DEPTH, k - front);
                if (!is_in_place && (!row || k > DEPTH)) pack(source, b_row, b_col, p.depth, columns, packed);
                p.a = (spaced ? spaced : band) + row * a_row + front * p.a_col;
                p.b = is_in_place ? source : packed, p.b_row = is_in_place ? b_row : PANEL;
                p.start = front ? p.c : start, p.start_row = front ? p.c_row : 0;
                p.finish = front + DEPTH >= k ? finish : NOTHING;
                is_by_row ? multiply_by_row(p) : multiply(p, columns);
            }
            if (finish == TANH) apply_tanh<Vector>(p.c, p.c_row, rows, columns);
            for (int64 l = 0; is_ragged && l < columns; l++)
                for (int64 r = 0; r < rows; r++) out[at + r * n + l] = edge[0][r * PANEL + l];
        }
        if ((side += width) >= n && (side = 0, top += HEIGHT) >= m) top = 0, g++;
    }
    __builtin_free(spaced);
    return DONE;
}
