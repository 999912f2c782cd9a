// The C++ twin of functional_rl/_threefry.py: [keys, 2] and [keys] give [keys, 2, count].
#include <cstdint>

extern "C" void kernel(const int64_t* key, const int64_t* start, int64_t* out, int64_t keys, int64_t count) {
    constexpr int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const auto encrypt = [&](int64_t g) {
        const uint32_t first = key[2 * g], second = key[2 * g + 1];
        const uint32_t schedule[3] = {first, second, first ^ second ^ 0x1BD11BDA};
        const uint64_t base = start[g];
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            uint32_t x = uint32_t(base + i) + first, y = uint32_t((base + i) >> 32) + second;
#pragma GCC unroll 5
            for (int group = 1; group <= 5; group++) {
#pragma GCC unroll 4
                for (int round = 0; round < 4; round++) {
                    const int bits = rotations[(group - 1) % 2][round];
                    x += y;
                    y = ((y << bits) | (y >> (32 - bits))) ^ x;
                }
                x += schedule[group % 3];
                y += schedule[(group + 1) % 3] + group;
            }
            out[2 * g * count + i] = x;
            out[(2 * g + 1) * count + i] = y;
        }
    };
    // Even a region that runs on one thread would cost several times as much as a small draw.
    if (keys == 1 || keys * count < 4096) {
        for (int64_t g = 0; g < keys; g++) encrypt(g);
        return;
    }
#pragma omp parallel for schedule(static)
    for (int64_t g = 0; g < keys; g++) encrypt(g);
}
