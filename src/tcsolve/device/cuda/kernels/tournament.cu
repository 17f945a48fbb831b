// LU of a tall, row-major leaf in FP32, with the tournament pivoting of Grigori, Demmel and Xiang (2011).
//
// A step factors the 128 bytes of each row that begin at column `start`:
//   1. `play_round`: each block factors a copy of its candidate rows, and passes on its pivot rows.
//      A block skips this if the top rows are diagonally dominant over all of its rows.
//   2. `play_final`: one block factors the remaining candidates, moves the winners up, and computes U12.
//   3. `eliminate`: every row below the winners gets its multipliers and its update within the leaf.
// No block waits for another. This pivoting is the fallback where the windowed pivoting of window.cu fails.

template <class T> constexpr int STEP = 128 / sizeof(T);
template <class T> using Row = Run<T, STEP<T>>;
constexpr int GROUP = 1024;  // the most candidate rows of one block, which has a thread for each
constexpr int NONE = -1;

// ---- 1. and 2. The tournament

template <class T> __device__ inline Row<T> load_row(const T* first, int width) {
    if (width == STEP<T> && (i64)first % 16 == 0) return *(const Row<T>*)first;
    Row<T> v;
#pragma unroll
    for (int j = 0; j < STEP<T>; ++j) v[j] = j < width ? first[j] : T{};
    return v;
}

// Gaussian elimination with partial pivoting on the rows `v` of the block's `live` threads.
// Returns the column for which this thread's row was the pivot, or NONE. A pivot row's `v` holds its L and U.
template <class T> __device__ inline int factor_rows(Row<T>& v, bool live, int width) {
    __shared__ Row<T> leaders[2][32];  // each warp's best row; double-buffered, so one barrier is enough
    __shared__ unsigned keys[2][32];
    const int t = threadIdx.x, lane = t % 32, warp = t / 32;
    int place = NONE;
    if (t < 32) keys[0][t] = keys[1][t] = 0;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < STEP<T>; ++k) {
        if (k >= width) break;
        // The key holds the leading bits of the magnitude and then the thread, so one maximum also breaks ties.
        const unsigned size = __float_as_uint(size_of(v[k])) & ~(GROUP - 1u);
        const unsigned key = live ? 0x80000000u | size | (GROUP - 1 - t) : 0;
        const unsigned best_of_warp = warp_maximum(key);
        if (key == best_of_warp && (live || lane == 0)) {
            keys[k % 2][warp] = key;
            leaders[k % 2][warp] = v;
        }
        __syncthreads();
        const unsigned best = warp_maximum(keys[k % 2][lane]);
        if (live && key == best) live = false, place = k;
        if (live) {
            const Row<T>& u = leaders[k % 2][(GROUP - 1 - best % GROUP) / 32];
            v[k] = product(v[k], inverse_of(u[k]));
#pragma unroll
            for (int j = k + 1; j < STEP<T>; ++j) v[j] = less_product(v[j], v[k], u[j]);
        }
    }
    return place;
}

// Whether this block's rows can be skipped in favour of the step's top rows D. They can if D with any one of
// them appended is diagonally dominant by columns: elimination preserves that, so the row is never a pivot.
template <class T> __device__ inline bool yields_to_top(View<T> a, i64 start, const Row<T>& v, int row, int width) {
    __shared__ Run<float, 32> margins;  // at most |dⱼⱼ| − Σᵢ≠ⱼ |dᵢⱼ|
    const int i = threadIdx.x % 32, j = threadIdx.x / 32;
    const T d = i < width && j < width ? a(start + i, start + j) : T{};
    float margin = i == j ? extent(d) : -size_of(d);
    for (int gap = 16; gap; gap /= 2) margin += __shfl_xor_sync(~0u, margin, gap);
    if (i == 0) margins[j] = margin;
    __syncthreads();
    bool fits = true;
#pragma unroll
    for (int k = 0; k < STEP<T>; ++k) fits &= size_of(v[k]) <= margins[k];
    return __syncthreads_and(fits || row < width);
}

// Rows are counted from `start`. The first round has no list, since every row is a candidate.
// A group with fewer rows than columns leaves some entries of the next list as NONE.
__device__ inline int candidate(const int* candidates, i64 index, i64 count) {
    return index >= count ? NONE : candidates ? candidates[index] : index;
}

template <class T>
__global__ void __launch_bounds__(GROUP)
play_round(View<T> a, i64 start, const int* candidates, i64 count, int* all_winners) {
    const i64 first = (i64)blockIdx.x * GROUP;
    const int width = min((i64)STEP<T>, a.n - start);
    const int row = candidate(candidates, first + threadIdx.x, count);
    int* winners = all_winners + blockIdx.x * STEP<T>;
    if (threadIdx.x < STEP<T>) winners[threadIdx.x] = NONE;
    Row<T> v = load_row(&a(start + max(row, 0), start), width);
    if (!candidates && yields_to_top(a, start, v, row, width)) {
        if (row != NONE && row < width) winners[row] = row;
        return;
    }
    const int place = factor_rows(v, row != NONE, width);
    if (place != NONE) winners[place] = row;
}

// Run by one warp. Writes the interchanges that bring the `winners` to the top, as LAPACK's ipiv but from 0.
// Returns the final position of row `lane`.
__device__ inline int list_swaps(const int* winners, int width, int* pivots, int start) {
    const int lane = threadIdx.x;
    int winner_at = lane < width ? winners[lane] : NONE, own_at = lane;
    for (int k = 0; k < width; ++k) {
        const int pivot = __shfl_sync(~0u, winner_at, k);
        if (lane == k) pivots[start + k] = start + pivot;
        if (winner_at == k) winner_at = pivot;
        own_at = own_at == k ? pivot : own_at == pivot ? k : own_at;
    }
    return own_at;
}

template <class T>
__global__ void __launch_bounds__(GROUP)
play_final(View<T> a, i64 column, const int* candidates, i64 count, int* pivots) {
    const int start = column;
    __shared__ Row<T> lu[STEP<T>];
    __shared__ int winners[32], destinations[32];
    const int t = threadIdx.x, width = min((i64)STEP<T>, a.n - start);
    {
        const int row = candidate(candidates, t, count);
        Row<T> v = load_row(&a(start + max(row, 0), start), width);
        const int place = factor_rows(v, row != NONE, width);
        // `row` is read again, since holding it would spill: a thread of a full group has only 64 registers.
        if (place != NONE) lu[place] = v, winners[place] = candidates ? candidates[t] : t;
    }
    __syncthreads();
    if (t < 32) destinations[t] = list_swaps(winners, width, pivots, start);

    // Each thread handles one column of the leaf at a time.
    const int columns = a.n;
    const i64 down = a.down;
    T* const top = a.data + start * down;
    for (int first = 0; first < columns; first += blockDim.x) {
        const int j = first + t, run = min((int)blockDim.x, columns - first);
        Row<T> u;
#pragma unroll
        for (int i = 0; i < STEP<T>; ++i) u[i] = i < width && j < columns ? top[winners[i] * down + j] : T{};
        __syncthreads();
        // The rows displaced from the top move to the positions that the winners have left.
        for (int e = t; e < width * run; e += blockDim.x) {
            const int i = e / run, c = first + e % run;
            if (destinations[i] >= width) top[destinations[i] * down + c] = top[i * down + c];
        }
        __syncthreads();
        if (j >= columns) continue;
        // U12 = L11⁻¹ A12
#pragma unroll
        for (int i = 0; i < STEP<T>; ++i) {
            if (i >= width) break;
            if (j >= start + width) {
#pragma unroll
                for (int k = 0; k < i; ++k) u[i] = less_product(u[i], lu[i][k], u[k]);
            }
            top[i * down + j] = j >= start && j < start + width ? lu[i][j - start] : u[i];
        }
    }
}

// ---- 3. The rows below. Blocks have 128 threads, and take 32 rows.

constexpr int ROWS = 32, AT_ONCE = 4;

// For the rows [a1 a2] whose a1 is a step wide and starts at `column`: l = a1 U11⁻¹, and a2 ← a2 − l U12.
template <class T> __global__ void __launch_bounds__(128, 5) eliminate(View<T> u, i64 column) {
    constexpr int W = STEP<T>;
    const int start = column;
    const i64 top = min(column + W, u.n) + (i64)blockIdx.x * ROWS;
    const View<T> a = {u.data + top * u.down, min((i64)ROWS, u.m - top), u.n, u.down, 1};
    __shared__ Row<T> u11[W];
    __shared__ Run<T, W + W / 8> l[ROWS];  // the padding avoids bank conflicts
    const int t = threadIdx.x, width = min((i64)W, a.n - start), rows = a.m;
    for (int e = t; e < ROWS * W; e += blockDim.x) {
        const int i = e / W, j = e % W;
        l[i][j] = i < rows && j < width ? a(i, start + j) : T{};
        if (i < W) {
            const T entry = i <= j && j < width ? u(start + i, start + j) : T{};
            u11[i][j] = i == j && j < width ? inverse_of(entry) : entry;
        }
    }
    __syncthreads();
    if (t < rows) {
        Row<T> v = (Row<T>&)l[t];
#pragma unroll
        for (int k = 0; k < W; ++k) {
            v[k] = product(v[k], u11[k][k]);
#pragma unroll
            for (int j = k + 1; j < W; ++j) v[j] = less_product(v[j], v[k], u11[k][j]);
        }
        (Row<T>&)l[t] = v;
    }
    __syncthreads();
    for (int e = t; e < rows * W; e += blockDim.x)
        if (e % W < width) a(e / W, start + e % W) = l[e / W][e % W];
    for (int j = start + W + t; j < a.n; j += blockDim.x) {
        Row<T> u12;
#pragma unroll
        for (int k = 0; k < W; ++k) u12[k] = u(start + k, j);
#pragma unroll 1
        for (int first = 0; first < rows; first += AT_ONCE) {
            T c[AT_ONCE];
#pragma unroll
            for (int r = 0; r < AT_ONCE; ++r) c[r] = first + r < rows ? a(first + r, j) : T{};
#pragma unroll
            for (int r = 0; r < AT_ONCE; ++r) {
                const Row<T> multipliers = (Row<T>&)l[first + r];
#pragma unroll
                for (int k = 0; k < W; ++k) c[r] = less_product(c[r], multipliers[k], u12[k]);
                if (first + r < rows) a(first + r, j) = c[r];
            }
        }
    }
}
