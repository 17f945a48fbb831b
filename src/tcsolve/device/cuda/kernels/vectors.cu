// Fused operations on a few contiguous vectors, where separate launches would cost more than the arithmetic.

__device__ inline double from_lane(double a, int gap) { return __shfl_down_sync(~0u, a, gap); }
__device__ inline cdouble from_lane(cdouble a, int gap) { return {from_lane(a.re, gap), from_lane(a.im, gap)}; }
__device__ inline double square(double a) { return a * a; }
__device__ inline double square(cdouble a) { return a.re * a.re + a.im * a.im; }
__device__ inline double over(double a, double size) { return a / size; }
__device__ inline cdouble over(cdouble a, double size) { return {a.re / size, a.im / size}; }

// Reduce `value` over the block in a fixed order, and return the result to every thread. Zero must be neutral.
template <class V, class Combine> __device__ inline V over_block(V value, Combine combine) {
    __shared__ V warps[32];
    for (int gap = 16; gap; gap /= 2) value = combine(value, from_lane(value, gap));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    V total = {};
    for (int w = 0; w < blockDim.x / 32; ++w) total = combine(total, warps[w]);
    __syncthreads();
    return total;
}
template <class V> __device__ inline V block_sum(V value) { return over_block(value, [](V a, V b) { return a + b; }); }
__device__ inline double block_maximum(double size) { return over_block(size, larger<double>); }

__device__ inline double exact_modulus(double a) { return fabs(a); }
__device__ inline double exact_modulus(cdouble a) { return hypot(a.re, a.im); }

// The GPU's `backward_error.weigh_residual`, for column c = blockIdx.x. On entry r = Â x and terms = |Â||x|.
template <class V>
__global__ void __launch_bounds__(1024, 1)
weigh_residual(View<V> r, View<double> terms, View<double> d, double* errors, View<const V> b, View<const V> x,
               const double* row_maxima, i64 probe, double negligible, double tiny) {
    const int c = blockIdx.x;
    double size = 0, error = 0;
    for (int i = threadIdx.x; i < r.n; i += blockDim.x) size = larger(size, exact_modulus(x(c, i)));
    size = block_maximum(size);
    for (int i = threadIdx.x; i < r.n; i += blockDim.x) {
        const double b_size = exact_modulus(b(c, i)), sum = terms(c, i) + b_size, s = row_maxima[i] * size + tiny;
        const double denominator = c == probe ? 1 : sum <= (s + b_size) * negligible ? sum + s : sum;
        const V ratio = over(b(c, i) + r(c, i) * -1.0, denominator);
        r(c, i) = ratio, terms(c, i) = sum, d(c, i) = denominator;
        error = c == probe ? error + square(ratio) : larger(error, exact_modulus(ratio));
    }
    error = c == probe ? sqrt(block_sum(error)) : block_maximum(error);
    if (threadIdx.x == 0) errors[c] = error;
}

constexpr int MOST_VECTORS = 128;

// A step of Arnoldi's process for column c = blockIdx.x, whose basis vector i is row i k + c of `basis`.
// Vector j is set to `w`, orthogonalized twice against the earlier vectors and normalized. Row c of `h`
// receives the j coefficients, followed by the norm.
template <class V>
__global__ void __launch_bounds__(1024, 1)
orthonormalize(View<V> basis, View<const V> w, View<V> h, double tiny) {
    __shared__ V coefficients[MOST_VECTORS];
    const int c = blockIdx.x, t = threadIdx.x, j = h.n - 1;
    const i64 apart = w.m * basis.down;
    V* const first = &basis(c, 0);
    V* const last = first + j * apart;
    for (int e = t; e < w.n; e += blockDim.x) last[e] = w(c, e);
    for (int pass = 0; pass < 2; ++pass) {
        // h = Vᴴ w
        for (int i = 0; i < j; ++i) {
            V sum = {};
#pragma unroll 4
            for (int e = t; e < w.n; e += blockDim.x) sum = sum + conjugated(first[i * apart + e], true) * last[e];
            sum = block_sum(sum);
            if (t == 0) coefficients[i] = sum * -1.0, h(c, i) = pass ? h(c, i) + sum : sum;
        }
        __syncthreads();
        // w ← w − V h
        for (int e = t; e < w.n; e += blockDim.x) {
            V entry = last[e];
#pragma unroll 4
            for (int i = 0; i < j; ++i) entry = entry + coefficients[i] * first[i * apart + e];
            last[e] = entry;
        }
    }
    double squares = 0;
    for (int e = t; e < w.n; e += blockDim.x) squares += square(last[e]);
    const double norm = sqrt(block_sum(squares));
    if (t == 0) h(c, j) = from_real<V>(norm);
    for (int e = t; e < w.n; e += blockDim.x) last[e] = over(last[e], norm + tiny);
}
