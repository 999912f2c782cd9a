// The order that a stable sort gives each row of NUMBER, with NaN as the largest.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

namespace {

using Key = std::conditional_t<sizeof(NUMBER) == 4, int32_t, int64_t>;
constexpr Key LARGEST = std::numeric_limits<Key>::max();
// Up to this length, counting the smaller keys in vector registers beats a sort.
constexpr int64_t COUNTED = 2048 / sizeof(Key);

// An integer that compares as the number does.
inline Key key_of(NUMBER x) {
    if constexpr (std::is_integral_v<NUMBER>) return x;
    if (x != x) return LARGEST;
    if (x == 0) return 0;
    Key bits;
    std::memcpy(&bits, &x, sizeof bits);
    return bits < 0 ? bits ^ LARGEST : bits;
}

void order_row(const NUMBER* x, int64_t* order, int64_t length, Key flip) {
    if (length <= COUNTED) {
        Key keys[COUNTED];
        for (int64_t i = 0; i < length; i++) keys[i] = key_of(x[i]) ^ flip;
        for (Key i = 0; i < length; i++) {
            const Key own = keys[i];
            Key rank = 0;
#pragma omp simd reduction(+ : rank)
            for (Key j = 0; j < Key(length); j++) rank += (keys[j] < own) | ((keys[j] == own) & (j < i));
            order[rank] = i;
        }
        return;
    }
    std::vector<std::pair<Key, int64_t>> pairs(length);
    for (int64_t i = 0; i < length; i++) pairs[i] = {key_of(x[i]) ^ flip, i};
    std::sort(pairs.begin(), pairs.end());
    for (int64_t i = 0; i < length; i++) order[i] = pairs[i].second;
}

}  // namespace

extern "C" void kernel(const NUMBER* x, int64_t* order, int64_t rows, int64_t length, int64_t descending) {
#pragma omp parallel for schedule(static) if (rows > 1 && rows * length >= 4096)
    for (int64_t row = 0; row < rows; row++)
        order_row(x + row * length, order + row * length, length, descending ? ~Key{0} : 0);
}
