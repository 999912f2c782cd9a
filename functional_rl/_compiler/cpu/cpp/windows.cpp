// Cuts images [B, H, W, C] into the windows of a convolution, [B, rows, columns, height, width, C].
// With `back`, it adds such windows up into images.
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
constexpr int64 LANES = VECTOR_BYTES / 4;

template <bool ADDS> INLINE void move(const float* from, float* to, int64 count) {
    int64 i = 0;
    for (; i + LANES <= count; i += LANES)
        store(to + i, ADDS ? load<Vector>(to + i) + load<Vector>(from + i) : load<Vector>(from + i));
    for (; i < count; i++) to[i] = ADDS ? to[i] + from[i] : from[i];
}

KERNEL {
    const float* from = (float*)a[0];
    float* to = (float*)a[1];
    const int64 back = a[2], images = a[3], image_height = a[4], image_width = a[5], channels = a[6];
    const int64 rows = a[7], columns = a[8], height = a[9], width = a[10], down = a[11], across = a[12];
    const int64 line = image_width * channels, size = image_height * line, run = width * channels;
    for (int64 image = share(images, 1, part, parts); image < share(images, 1, part + 1, parts); image++) {
        if (back) __builtin_memset(to + image * size, 0, size * sizeof(float));
        int64 cut = image * rows * columns * height * run;
        for (int64 row = 0; row < rows; row++)
            for (int64 column = 0; column < columns; column++)
                for (int64 y = row * down; y < row * down + height; y++, cut += run) {
                    const int64 place = image * size + y * line + column * across * channels;
                    back ? move<true>(from + cut, to + place, run) : move<false>(from + place, to + cut, run);
                }
    }
    return DONE;
}
