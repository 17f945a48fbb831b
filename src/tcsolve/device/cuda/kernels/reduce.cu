// Reductions along the rows of a matrix, for up to K vectors in one pass over the matrix.
//
// An operation accumulates a pair (y, z) per row and vector. Its `join` adds one entry to a pair, and its
// `merge` combines two pairs. The order of every sum is fixed, so results are bitwise reproducible.

template <class Y> struct Pair { Y y; double z; };

// y = a x and, with MAGNITUDE, z = |a||x|.
template <class V, bool MAGNITUDE> struct Product {
    typedef V Value;
    static constexpr bool HAS_Z = MAGNITUDE;
    static __device__ void join(Pair<V>& p, V a, V x, i64) {
        p.y = p.y + a * x;
        if (MAGNITUDE) p.z += modulus(a) * modulus(x);
    }
    static __device__ Pair<V> merge(Pair<V> p, Pair<V> q) { return {p.y + q.y, p.z + q.z}; }
};

// y + z = a x in double-double arithmetic. The intrinsics keep the compiler from fusing operations.
struct ExactProduct {
    typedef double Value;
    static constexpr bool HAS_Z = true;
    static __device__ void join(Pair<double>& p, double a, double x, i64) {
        const double product = __dmul_rn(a, x);
        p = merge(p, {product, __fma_rn(a, x, -product)});
    }
    static __device__ Pair<double> merge(Pair<double> p, Pair<double> q) {
        const double sum = __dadd_rn(p.y, q.y), moved = sum - p.y;
        const double error = ((p.y - (sum - moved)) + (q.y - moved)) + (p.z + q.z);
        const double high = sum + error;
        return {high, error - (high - sum)};
    }
};

// y = max |a| x.
struct Maximum {
    typedef double Value;
    static constexpr bool HAS_Z = false;
    template <class V> static __device__ void join(Pair<double>& p, V a, double x, i64) {
        p.y = larger(p.y, extent(a) * x);
    }
    static __device__ Pair<double> merge(Pair<double> p, Pair<double> q) {
        return {larger(p.y, q.y), larger(p.z, q.z)};
    }
};

// y and z = the largest distances of a nonzero to the left and to the right of the diagonal.
struct Reach : Maximum {
    static constexpr bool HAS_Z = true;
    template <class V> static __device__ void join(Pair<double>& p, V a, double, i64 offset) {
        if (extent(a) != 0) p = merge(p, {(double)-offset, (double)offset});
    }
};

// If sign = 0, the result overwrites (y, z). Otherwise it is merged with them, and its y takes that sign.
template <class Op, class Y = typename Op::Value>
__device__ inline void finish(Pair<Y> p, View<Y> y, View<double> z, i64 c, i64 i, i64 sign) {
    if (sign) p = Op::merge({y(c, i), Op::HAS_Z ? z(c, i) : 0}, {p.y * (double)sign, p.z});
    y(c, i) = p.y;
    if (Op::HAS_Z) z(c, i) = p.z;
}

// A grid with several blocks along y splits each row into that many parts. Part p of vector c is stored as
// vector p * x.m + c, and `merge_parts` combines the parts.
__device__ inline i64 part_start(i64 n, i64 part) { return min(n, (n / gridDim.y / 128 + 1) * 128 * part); }

template <class Op, class Y = typename Op::Value>
__global__ void merge_parts(View<Y> part_y, View<double> part_z, View<Y> y, View<double> z, i64 sign) {
    FOR_EACH_ENTRY(c, i, y.m, y.n) {
        Pair<Y> total = {};
        for (i64 p = c; p < part_y.m; p += y.m)
            total = Op::merge(total, {part_y(p, i), Op::HAS_Z ? part_z(p, i) : 0});
        finish<Op>(total, y, z, c, i, sign);
    }
}

#define REDUCTION(name)                                                                          \
    template <class Op, class T, int K>                                                          \
    __global__ void name(View<const T> a, View<const typename Op::Value> x, View<typename Op::Value> y, \
                         View<double> z, i64 sign, i64 conjugate)

// For a row-major matrix. A block of 128 threads takes ROWS rows, which share each load of x.
REDUCTION(reduce_along) {
    typedef typename Op::Value Y;
    constexpr int ROWS = K > 2 ? 2 : 4, SUMS = ROWS * K;
    __shared__ Pair<Y> partial[SUMS][128];
    const i64 top = (i64)blockIdx.x * ROWS;
    const int t = threadIdx.x;
    Pair<Y> sums[ROWS][K] = {};
    const i64 end = part_start(a.n, blockIdx.y + 1);
#pragma unroll 4
    for (i64 j = part_start(a.n, blockIdx.y) + t; j < end; j += 128) {
        Y v[K];
#pragma unroll
        for (int c = 0; c < K; ++c) v[c] = x(min((i64)c, x.m - 1), j);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const i64 i = min(top + r, a.m - 1);
            const auto entry = conjugated(widen(a(i, j)), conjugate);
#pragma unroll
            for (int c = 0; c < K; ++c) Op::join(sums[r][c], entry, v[c], j - i);
        }
    }
#pragma unroll
    for (int s = 0; s < SUMS; ++s) partial[s][t] = sums[s / K][s % K];
    __syncthreads();
    const int s = t / 16, lane = t % 16;
    if (s < SUMS)
        for (int u = 16; u < 128; u += 16) partial[s][lane] = Op::merge(partial[s][lane], partial[s][lane + u]);
    __syncthreads();
    if (t < SUMS && top + t / K < a.m && t % K < x.m) {
        Pair<Y> total = partial[t][0];
        for (int u = 1; u < 16; ++u) total = Op::merge(total, partial[t][u]);
        finish<Op>(total, y, z, blockIdx.y * x.m + t % K, top + t / K, sign);
    }
}

// For a column-major matrix. A block of 32 x 8 threads takes 32 rows.
REDUCTION(reduce_across) {
    typedef typename Op::Value Y;
    __shared__ Pair<Y> partial[K][8][32];
    const i64 i = (i64)blockIdx.x * 32 + threadIdx.x;
    const i64 end = i < a.m ? part_start(a.n, blockIdx.y + 1) : 0;
    Pair<Y> sums[K] = {};
#pragma unroll 8
    for (i64 j = part_start(a.n, blockIdx.y) + threadIdx.y; j < end; j += 8) {
        const auto entry = conjugated(widen(a(i, j)), conjugate);
#pragma unroll
        for (int c = 0; c < K; ++c) Op::join(sums[c], entry, x(min((i64)c, x.m - 1), j), j - i);
    }
#pragma unroll
    for (int c = 0; c < K; ++c) partial[c][threadIdx.y][threadIdx.x] = sums[c];
    __syncthreads();
    const int c = threadIdx.y;
    if (c < x.m && i < a.m) {
        Pair<Y> total = partial[c][0][threadIdx.x];
        for (int u = 1; u < 8; ++u) total = Op::merge(total, partial[c][u][threadIdx.x]);
        finish<Op>(total, y, z, blockIdx.y * x.m + c, i, sign);
    }
}
