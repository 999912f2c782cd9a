// Copies bytes from one memory to another.
KERNEL {
    const int64 first = share(a[2], 64, part, parts), last = share(a[2], 64, part + 1, parts);
    if (last > first) __builtin_memcpy((char*)a[1] + first, (const char*)a[0] + first, last - first);
    return DONE;
}
