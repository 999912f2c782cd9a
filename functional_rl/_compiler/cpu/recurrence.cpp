// The C++ twin of functional_rl/_recurrence.py, for [length, width] of NUMBER.
#include <cstdint>

extern "C" void kernel(const NUMBER* x, const NUMBER* decay, NUMBER* y, int64_t length, int64_t width) {
    for (int64_t i = (length - 1) * width; i < length * width; i++) y[i] = x[i];
    for (int64_t row = (length - 2) * width; row >= 0; row -= width)
#pragma omp simd
        for (int64_t i = row; i < row + width; i++)
            y[i] = x[i] + (decay[i] == 0 ? 0 : decay[i] * y[i + width]);  // A cut must also stop a NaN.
}
