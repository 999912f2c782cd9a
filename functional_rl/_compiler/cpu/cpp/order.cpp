// The order that a stable sort gives each row of Number, with NaN as the largest.
template <int> struct Integer { typedef int64 Type; };
template <> struct Integer<4> { typedef int32 Type; };
typedef Integer<sizeof(Number)>::Type Key;
typedef Key Keys __attribute__((vector_size(VECTOR_BYTES)));
constexpr int64 LANES = VECTOR_BYTES / sizeof(Key);
constexpr Key LARGEST = (uint64)-1 >> (65 - 8 * sizeof(Key));
// Up to this length, counting the smaller keys in vector registers beats a sort.
constexpr int64 COUNTED = 32 * LANES;

// An integer that compares as the number does.
INLINE Key key_of(Number x) {
    const Key bits = bits_as<Key>(x);
    return !is_real<Number> ? bits : x != x ? LARGEST : x == 0 ? 0 : bits < 0 ? bits ^ LARGEST : bits;
}

static void by_counting(const Number* x, int64* order, int64 length, Key flip) {
    Key keys[COUNTED] = {};
    Keys lanes;
    for (int l = 0; l < LANES; l++) lanes[l] = l;
    for (int64 i = 0; i < length; i++) keys[i] = key_of(x[i]) ^ flip;
    for (Key first = 0; first < length; first += LANES) {
        const Keys own = load<Keys>(keys + first), places = lanes + first;
        Keys ranks = {};
        for (Key j = 0; j < length; j++) ranks -= (keys[j] < own) | ((keys[j] == own) & (j < places));
        for (int l = 0; l < LANES && first + l < length; l++) order[ranks[l]] = first + l;
    }
}

// One byte at a time, from the lowest. An even number of passes ends in `order`.
static void by_bytes(const Number* x, int64* order, int64 length, Key flip, int64* scratch) {
    int64 *keys = scratch, *from = order, *to = scratch + length;
    int64 starts[sizeof(Key)][256] = {};
    for (int64 i = 0; i < length; i++) {
        order[i] = i, keys[i] = key_of(x[i]) ^ flip ^ ~LARGEST;
#pragma GCC unroll 8
        for (unsigned pass = 0; pass < sizeof(Key); pass++) starts[pass][keys[i] >> 8 * pass & 255]++;
    }
    for (unsigned pass = 0; pass < sizeof(Key); pass++) {
        for (int64 digit = 0, total = 0; digit < 256; digit++) {
            const int64 count = starts[pass][digit];
            starts[pass][digit] = total, total += count;
        }
        for (int64 i = 0; i < length; i++) to[starts[pass][keys[from[i]] >> 8 * pass & 255]++] = from[i];
        int64* spare = from;
        from = to, to = spare;
    }
}

KERNEL {
    const int64 rows = a[3], length = a[4];
    const Key flip = a[5] ? -1 : 0;
    for (int64 row = share(rows, 1, part, parts); row < share(rows, 1, part + 1, parts); row++) {
        const Number* x = (Number*)a[0] + row * length;
        int64 *order = (int64*)a[1] + row * length, *scratch = (int64*)a[2] + 2 * row * length;
        length <= COUNTED ? by_counting(x, order, length, flip) : by_bytes(x, order, length, flip, scratch);
    }
    return DONE;
}
