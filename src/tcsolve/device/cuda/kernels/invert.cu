// Invert the diagonal blocks of a triangular FP32 matrix by substitution.
//
// blockIdx.y selects the diagonal block, and blockIdx.x a few columns of its inverse. Each thread holds one
// row of those columns. A warp solves for its 32 rows, and the warps below it then update their own rows.

template <class T> constexpr int COLUMNS = 32 / sizeof(T);
template <class T> using Strip = Run<T, COLUMNS<T>>;

template <class T> __device__ inline View<T> transposed(View<T> a) { return {a.data, a.n, a.m, a.across, a.down}; }
template <class T> __device__ inline View<T> reversed(View<T> a) {
    return {&a(a.m - 1, a.n - 1), a.m, a.n, -a.down, -a.across};
}

template <class T> __device__ inline void subtract(Strip<T>& x, T factor, Strip<T> solved) {
#pragma unroll
    for (int c = 0; c < COLUMNS<T>; ++c) x[c] = less_product(x[c], factor, solved[c]);
}

// `inverses` receives the inverses as one block column.
template <class T>
__global__ void __launch_bounds__(1024)
invert_blocks(View<T> inverses, View<const T> triangle, i64 lower, i64 unit) {
    __shared__ Strip<T> solved[2][32];  // double-buffered, so that one barrier per step is enough
    __shared__ T corner[32][32];        // the 32 × 32 diagonal block of the warp that is solving
    const i64 corner_at = blockIdx.y * inverses.n;
    const int order = min(inverses.n, triangle.m - corner_at), left = blockIdx.x * COLUMNS<T>;
    if (left >= order) return;

    // Transpose and reverse the views as needed, so that the block is lower triangular with contiguous columns.
    View<const T> t = {&triangle(corner_at, corner_at), order, order, triangle.down, triangle.across};
    View<T> out = {&inverses(corner_at, 0), order, order, inverses.down, inverses.across};
    if (t.across == 1) t = transposed(t), out = transposed(out), lower = !lower;
    if (!lower) t = reversed(t), out = reversed(out);

    const int i = threadIdx.x, lane = i % 32;
    Strip<T> x;
#pragma unroll
    for (int c = 0; c < COLUMNS<T>; ++c) x[c] = i == left + c ? from_real<T>(1.f) : T{};
    for (int top = left / 32 * 32; top < order; top += 32) {
        Strip<T>* const finished = solved[top / 32 % 2];
        if (i - lane == top) {
#pragma unroll 8
            for (int k = 0; k < 32; ++k) corner[k][lane] = k < lane && i < order ? t(i, top + k) : T{};
            const T scale = unit || i >= order ? from_real<T>(1.f) : reciprocal(t(i, i));
            for (int k = 0; k < min(32, order - top); ++k) {
                if (lane == k) {
#pragma unroll
                    for (int c = 0; c < COLUMNS<T>; ++c) x[c] = product(x[c], scale);
                    finished[k] = x;
                }
                __syncwarp();
                if (lane > k) subtract(x, corner[k][lane], finished[k]);
            }
        }
        __syncthreads();
        if (i >= top + 32 && i < order) {
#pragma unroll 8
            for (int k = 0; k < 32; ++k) subtract(x, t(i, top + k), finished[k]);
        }
    }
#pragma unroll
    for (int c = 0; c < COLUMNS<T>; ++c)
        if (i < order && left + c < order) out(i, left + c) = x[c];
}
