// The first pass over a matrix, which gathers statistics of each row while it scales and rounds the entries.
//
// A block takes one row of a row-major matrix, or 32 rows of a column-major one. Each row is divided among
// blockDim.y threads, which must be a power of two.

template <class V> struct RowStatistics {
    double largest, total;  // maxⱼ |aᵢⱼ|, where NaN propagates, and Σⱼ |aᵢⱼ|
    V first, second;        // the products with two vectors
};

template <class V> __device__ inline RowStatistics<V> merged(RowStatistics<V> p, RowStatistics<V> q) {
    return {larger(p.largest, q.largest), p.total + q.total, p.first + q.first, p.second + q.second};
}

// out = diag(rows) a, or its conjugate. If `rows` is null, each row is scaled by the power of two that brings
// its largest entry into [½, 1). The row is then read a second time, while it is still in cache.
// If `x` is given, its first two rows are vectors to multiply by a, and its third row scales the columns.
// The statistics are merged into the two rows of `sizes` and the two rows of `products`.
template <class Out, class In, class V>
__global__ void __launch_bounds__(512, 1)
scan(View<Out> out, View<const In> a, const double* rows, View<const V> x, View<double> sizes, View<V> products,
       i64 conjugate) {
    __shared__ RowStatistics<V> partial[512];
    const int height = blockDim.x, parts = blockDim.y, t = threadIdx.y * height + threadIdx.x;
    const i64 i = (i64)blockIdx.x * height + threadIdx.x, end = i < a.m ? a.n : 0;
    const double scale = rows && end ? rows[i] : 0;
    RowStatistics<V> found = {};
    for (i64 left = threadIdx.y; left < end; left += 8 * parts) {
        In entries[8];  // all eight loads are issued before the first store
#pragma unroll
        for (int s = 0; s < 8; ++s) entries[s] = a(i, min(left + s * parts, end - 1));
#pragma unroll
        for (int s = 0; s < 8; ++s) {
            const i64 j = left + s * parts;
            if (j >= end) break;
            const V entry = widen(entries[s]);
            V scaled = entry * scale;
            found.largest = larger(found.largest, extent(entry)), found.total += modulus(entry);
            if (x.data) {
                found.first = found.first + entry * x(0, j), found.second = found.second + entry * x(1, j);
                scaled = scaled * (const double&)x(2, j);
            }
            if (rows) store(out(i, j), conjugated(scaled, conjugate));
        }
    }
    partial[t] = found;
    for (int gap = parts / 2; __syncthreads(), gap; gap /= 2)
        if (threadIdx.y < gap) partial[t] = merged(partial[t], partial[t + gap * height]);
    found = partial[threadIdx.x];
    if (threadIdx.y == 0 && end) {
        sizes(0, i) = larger(sizes(0, i), found.largest), sizes(1, i) += found.total;
        if (x.data) products(0, i) = products(0, i) + found.first, products(1, i) = products(1, i) + found.second;
    }
    if (rows) return;
    int exponent;
    frexp(found.largest, &exponent);
    const double own = ldexp(1.0, min(-exponent, 1023));
#pragma unroll 4
    for (i64 j = threadIdx.y; j < end; j += parts) store(out(i, j), conjugated(widen(a(i, j)) * own, conjugate));
}
