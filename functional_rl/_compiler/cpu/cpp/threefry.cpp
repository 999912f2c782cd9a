// The C++ twin of functional_rl/_threefry.py: [keys, 2] and [keys] give the words [keys, 2, count].
typedef uint32 Words __attribute__((vector_size(VECTOR_BYTES)));
constexpr int64 LANES = VECTOR_BYTES / 4;

// Several counters at once, since each round waits for the last.
template <int N, class T> INLINE void encrypt(T first, T second, T (&x)[N], T (&y)[N]) {
    constexpr int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const T schedule[3] = {first, second, first ^ second ^ 0x1BD11BDA};
#pragma GCC unroll 6
    for (int group = 0; group <= 5; group++)
#pragma GCC unroll 2
        for (int i = 0; i < N; i++) {
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++) {
                if (!group) break;
                const int bits = rotations[(group + 1) % 2][round];
                x[i] += y[i];
                y[i] = (y[i] << bits | y[i] >> (32 - bits)) ^ x[i];
            }
            x[i] += schedule[group % 3];
            y[i] += schedule[(group + 1) % 3] + group;
        }
}

KERNEL {
    const int64 *key = (int64*)a[0], *start = (int64*)a[1], count = a[4], total = a[3] * count;
    uint32* out = (uint32*)a[2];
    Words lanes;
    for (int l = 0; l < LANES; l++) lanes[l] = l;
    int64 item = share(total, 1, part, parts), g = item ? item / count : 0, i = item - g * count;
    const auto advance = [&](int64 steps) {
        item += steps;
        if ((i += steps) == count) g++, i = 0;
    };
    for (const int64 last = share(total, 1, part + 1, parts); item < last;) {
        const uint64 counter = start[g] + i;
        uint32* own = out + 2 * g * count + i;
        if (i + 2 * LANES <= count && item + 2 * LANES <= last && (uint32)counter + 2 * LANES <= 1LL << 32) {
            const Words low = lanes + (uint32)counter, high = spread<Words>((uint32)(counter >> 32));
            Words x[2] = {low, low + (uint32)LANES}, y[2] = {high, high};
            encrypt(spread<Words>((uint32)key[2 * g]), spread<Words>((uint32)key[2 * g + 1]), x, y);
            store(own, x[0]), store(own + LANES, x[1]), store(own + count, y[0]), store(own + count + LANES, y[1]);
            advance(2 * LANES);
        } else if (item + LANES <= last) {
            // Each lane has a key of its own.
            uint32 given[4][LANES], *places[LANES];
            for (int l = 0; l < LANES; l++, advance(1)) {
                given[0][l] = key[2 * g], given[1][l] = key[2 * g + 1];
                given[2][l] = start[g] + i, given[3][l] = (uint64)(start[g] + i) >> 32;
                places[l] = out + 2 * g * count + i;
            }
            Words x[1] = {load<Words>(given[2])}, y[1] = {load<Words>(given[3])};
            encrypt(load<Words>(given[0]), load<Words>(given[1]), x, y);
            for (int l = 0; l < LANES; l++) places[l][0] = x[0][l], places[l][count] = y[0][l];
        } else {
            uint32 x[1] = {(uint32)counter}, y[1] = {(uint32)(counter >> 32)};
            encrypt<1, uint32>(key[2 * g], key[2 * g + 1], x, y);
            own[0] = x[0], own[count] = y[0];
            advance(1);
        }
    }
    return DONE;
}
