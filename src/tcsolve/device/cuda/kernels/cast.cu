// Scale, convert and pack matrices. Every kernel needs blocks of 256 threads.

// out = diag(rows) a diag(columns). Null scales mean no scaling.
template <class Out, class In>
__global__ void convert(View<Out> out, View<const In> a, const double* rows, const double* columns,
                        i64 conjugate) {
    FOR_EACH_ENTRY(i, j, a.m, a.n) {
        auto value = conjugated(widen(a(i, j)), conjugate);
        store(out(i, j), rows ? value * rows[i] * columns[j] : value);
    }
}

// Return the maximum of `value` over the block, to every thread.
__device__ inline float block_maximum(float value) {
    __shared__ float values[256], groups[16];
    const int t = threadIdx.y * blockDim.x + threadIdx.x;
    values[t] = value;
    __syncthreads();
    if (t < 16) {
        for (int s = 16; s < 256; s += 16) value = larger(value, values[s + t]);
        groups[t] = value;
    }
    __syncthreads();
    for (int s = 0; s < 16; ++s) value = larger(value, groups[s]);
    return value;
}

// Find the largest entry that each block visits. `pack_right` finishes the reduction, which saves a launch.
template <class T> __global__ void peaks(View<const T> a, float* out) {
    float most = 0;
    FOR_EACH_ENTRY(i, j, a.m, a.n) most = larger(most, extent(a(i, j)));
    most = block_maximum(most);
    if (threadIdx.x + threadIdx.y == 0) out[blockIdx.y * gridDim.x + blockIdx.x] = most;
}

// Pack the operand A: out = [low high high], or [high] in a format of one part.
template <class Format, int PARTS, class T>
__global__ void pack_left(View<Word<T>> out, View<const T> a, double scale, i64 conjugate) {
    FOR_EACH_ENTRY(i, j, a.m, a.n) {
        Word<T> high, low;
        split<Format>(conjugated(a(i, j), conjugate), (float)scale, high, low);
        out(i, j) = PARTS == 3 ? low : high;
        if (PARTS == 3) out(i, a.n + j) = out(i, 2 * a.n + j) = high;
    }
}

// Pack the operand B: out = [high; low; high], or [high], scaled so that max|B| is just below 2^peak.
// `scalars` receives the alpha that undoes both operands' scales, and beta = 1.
template <class Format, int PARTS, class T>
__global__ void pack_right(View<Word<T>> out, View<const T> a, float* scalars, const float* peaks, i64 count,
                           i64 peak, double left_scale, i64 conjugate) {
    const int t = threadIdx.y * blockDim.x + threadIdx.x, words = sizeof(T) / 4;
    float scale = 1;
    if (peak) {
        float most = 0;
        for (int s = t; s < count; s += 256) most = larger(most, peaks[s]);
        most = block_maximum(most);
        const int exponent = most > 0 ? (int)(__float_as_uint(most) >> 23) - 126 : 0;
        scale = __uint_as_float((unsigned)(127 + peak - min(max(exponent, -80), 80)) << 23);
    }
    if (t + blockIdx.x + blockIdx.y == 0) scalars[0] = -1 / (scale * (float)left_scale), scalars[1] = 1;
    const i64 depth = words * a.m;
    FOR_EACH_ENTRY(i, j, a.m, a.n) {
        T value = conjugated(a(i, j), conjugate);
        for (int w = 0; w < words; ++w, value = times_i(value)) {
            Word<T> high, low;
            split<Format>(value, scale, high, low);
            out(words * i + w, j) = high;
            if (PARTS == 3) out(depth + words * i + w, j) = low, out(2 * depth + words * i + w, j) = high;
        }
    }
}
