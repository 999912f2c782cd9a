// The C++ twin of functional_rl/_recurrence.py, for [length, width] of Number.
KERNEL {
    const Number *x = (Number*)a[0], *decay = (Number*)a[1];
    Number* y = (Number*)a[2];
    const int64 length = a[3], width = a[4];
    const int64 first = share(width, 16, part, parts), last = share(width, 16, part + 1, parts);
    for (int64 i = (length - 1) * width + first; i < (length - 1) * width + last; i++) y[i] = x[i];
    for (int64 row = (length - 2) * width; row >= 0; row -= width)
        for (int64 i = row + first; i < row + last; i++) {
            const Number later = decay[i] * y[i + width];
            y[i] = x[i] + (decay[i] == 0 ? 0 : later);  // A cut must also stop a NaN.
        }
    return DONE;
}
