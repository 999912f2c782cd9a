// Cuts images [B, H, W, C] into the windows of a convolution, [B, rows, columns, height, width, C].
// With `back`, it adds such windows up into images.
#include <algorithm>
#include <cstdint>

extern "C" void kernel(const float* from, float* to, int64_t back, int64_t images, int64_t image_height,
                       int64_t image_width, int64_t channels, int64_t rows, int64_t columns, int64_t height,
                       int64_t width, int64_t down, int64_t across) {
    const int64_t line = image_width * channels, size = image_height * line, run = width * channels;
#pragma omp parallel for schedule(static) if (images * rows * columns * height * run >= 1 << 17)
    for (int64_t image = 0; image < images; image++) {
        if (back) std::fill_n(to + image * size, size, 0.0f);
        int64_t cut = image * rows * columns * height * run;
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++)
                for (int64_t y = row * down; y < row * down + height; y++, cut += run) {
                    const int64_t place = image * size + y * line + column * across * channels;
                    if (back) {
#pragma omp simd
                        for (int64_t i = 0; i < run; i++) to[place + i] += from[cut + i];
                    } else {
#pragma omp simd
                        for (int64_t i = 0; i < run; i++) to[cut + i] = from[place + i];
                    }
                }
    }
}
