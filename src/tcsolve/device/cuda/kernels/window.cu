// Factor a diagonal leaf by LU or Cholesky in FP32. LU seeks its pivots in a window of the next 256 rows.
//
// One block of 16 warps holds the window in its registers. Each warp owns whole columns, so it finds a pivot
// without help from the others, and each column costs only one barrier.

enum Kind { PIVOTED, UNPIVOTED, CHOLESKY };
constexpr int WINDOW = 256, WARPS = 16;

__device__ inline float of_lane(float a, int lane) { return __shfl_sync(~0u, a, lane); }
__device__ inline cfloat of_lane(cfloat a, int lane) { return {of_lane(a.re, lane), of_lane(a.im, lane)}; }
__device__ inline float real_part(float a) { return a; }
__device__ inline float real_part(cfloat a) { return a.re; }

// Which entries each thread copies between the matrix and a tile of 32 rows, so that the accesses coalesce.
template <class T, int KIND> struct Mover {
    int row, column, down, across;
    __device__ Mover(View<T> a) {
        const int t = fresh_thread_index();
        const bool by_rows = KIND != CHOLESKY || a.across == 1;
        row = by_rows ? t / LEAF<T> : t % 32, down = by_rows ? 32 * WARPS / LEAF<T> : 0;
        column = by_rows ? t % LEAF<T> : t / 32, across = by_rows ? 0 : WARPS;
    }
    __device__ int i(int e) const { return row + e * down; }
    __device__ int j(int e) const { return column + e * across; }
    __device__ bool is_inside(View<T> a, int top, int e) const {
        return top + i(e) < (int)a.m && j(e) < (int)a.n && (KIND != CHOLESKY || j(e) <= top + i(e));
    }
};

// Factor `columns` columns of `whole`, from the diagonal entry `first`. Cholesky uses only the lower triangle.
//
// Each row of L11 and U11 overwrites the row from which its pivot came. The other rows are unchanged.
// `pivots` receives the interchanges that then bring L11 and U11 to the top, as LAPACK's ipiv but from 0.
template <class T, int KIND>
__global__ void __launch_bounds__(32 * WARPS) factor_window(View<T> whole, i64 first, i64 columns, int* pivots) {
    constexpr int W = LEAF<T>, R = (KIND == PIVOTED ? WINDOW : W) / 32, C = W / WARPS, N = 16 / sizeof(T);
    __shared__ T tile[2][32][W + 1];                  // a staging buffer, for contiguous access to global memory
    __shared__ Run<T, N> multipliers[2][R / N][32];  // double-buffered, so that one barrier is enough
    __shared__ int winners[W], swaps[W];
    __shared__ bool has_won[WINDOW];
    const int t = threadIdx.x, lane = t % 32, warp = t / 32, width = columns;
    const int height = KIND == PIVOTED ? min((i64)WINDOW, whole.m - first) : width;
    const View<T> a = {&whole(first, first), height, width, whole.down, whole.across};

    T v[R][C];  // v[i][j] is in row lane + 32 i and column warp + WARPS j
    unsigned live = 0;  // a bit for each of this lane's rows that has not yet been a pivot
    const Mover<T, KIND> in(a);
    if (t < WINDOW) has_won[t] = KIND != PIVOTED;
#pragma unroll
    for (int i = 0; i < R; ++i) {
        live |= (lane + 32 * i < height) << i;
#pragma unroll
        for (int j = 0; j < C; ++j) v[i][j] = in.is_inside(a, 32 * i, j) ? a(32 * i + in.i(j), in.j(j)) : T{};
    }
#pragma unroll
    for (int i = 0; i < R; ++i) {
        if (32 * i >= height) break;
#pragma unroll
        for (int j = 0; j < C; ++j) tile[i % 2][in.i(j)][in.j(j)] = v[i][j];
        __syncthreads();
#pragma unroll
        for (int j = 0; j < C; ++j) v[i][j] = tile[i % 2][lane][warp + WARPS * j];
    }

#pragma unroll
    for (int j = 0; j < C; ++j) {
#pragma unroll 1
        for (int owner = 0; owner < min(WARPS, width - WARPS * j); ++owner) {
            const int k = WARPS * j + owner;
            auto& l = multipliers[k % 2];
            if (warp == owner) {
                int p = k;
                T pivot = v[WARPS * j / 32][j];
                if (KIND == PIVOTED) {
                    unsigned key = 0;  // the leading bits of the magnitude, then the row, which breaks ties
#pragma unroll
                    for (int i = 0; i < R; ++i) {
                        const unsigned size = __float_as_uint(size_of(v[i][j])) & ~(WINDOW - 1u);
                        const unsigned other = 0x80000000u | size | (WINDOW - 1 - lane - 32 * i);
                        if (live >> i & 1 && other > key) key = other, pivot = v[i][j];
                    }
                    p = WINDOW - 1 - warp_maximum(key) % WINDOW;
                    if (lane == 0) winners[k] = p, has_won[p] = true;
                }
                // lᵢₖ = aᵢₖ / aₖₖ, or aᵢₖ / √aₖₖ, which is NaN unless the pivot is positive
                T inverse = KIND == CHOLESKY ? from_real<T>(rsqrtf(real_part(pivot))) : inverse_of(pivot);
                inverse = of_lane(inverse, p % 32);
#pragma unroll
                for (int i = 0; i < R; ++i) {
                    const bool is_pivot = lane + 32 * i == p, is_below = live >> i & 1 && !is_pivot;
                    if (is_below) v[i][j] = product(v[i][j], inverse);
                    if (is_pivot && KIND == CHOLESKY) v[i][j] = from_real<T>(real_part(pivot) * real_part(inverse));
                    l[i / N][lane][i % N] = is_below ? v[i][j] : T{};
                }
            }
            __syncthreads();
            const int p = KIND == PIVOTED ? winners[k] : k;
            if (lane == p % 32) live &= ~(1u << p / 32);
            if (KIND == PIVOTED && t == 0) {
                int place = p;  // an earlier interchange has moved the pivot row if it began above row k
                while (place < k) place = swaps[place];
                swaps[k] = place;
                pivots[first + k] = first + place;
            }
            T u[C];  // this warp's part of the pivot row. Registers cannot be indexed, hence the switch.
#define TAKE(i) case i: _Pragma("unroll") for (int c = j; c < C; ++c) u[c] = of_lane(v[i % R][c], p % 32); break;
            if (KIND == CHOLESKY) {
#pragma unroll
                for (int c = j; c < C; ++c) u[c] = conjugated(l[c / 2 / N][warp + c % 2 * WARPS][c / 2 % N], true);
            } else switch (KIND == PIVOTED ? p / 32 : WARPS * j / 32) {
                TAKE(0) TAKE(1) TAKE(2) TAKE(3) TAKE(4) TAKE(5) TAKE(6) default: TAKE(7)
            }
            if (warp <= owner) u[j] = T{};  // that column is finished
            // aᵢⱼ ← aᵢⱼ − lᵢₖ uₖⱼ
#pragma unroll
            for (int g = 0; g < R / N; ++g) {
                const Run<T, N> some = l[g][lane];
#pragma unroll
                for (int c = j; c < C; ++c)
#pragma unroll
                    for (int i = 0; i < N; ++i) v[N * g + i][c] = less_product(v[N * g + i][c], some[i], u[c]);
            }
        }
    }

    const Mover<T, KIND> out(a);
#pragma unroll
    for (int i = 0; i < R; ++i) {
        if (32 * i >= height) break;
#pragma unroll
        for (int j = 0; j < C; ++j) tile[i % 2][lane][warp + WARPS * j] = v[i][j];
        __syncthreads();
#pragma unroll
        for (int j = 0; j < C; ++j)
            if (out.is_inside(a, 32 * i, j) && has_won[32 * i + out.i(j)])
                a(32 * i + out.i(j), out.j(j)) = tile[i % 2][out.i(j)][out.j(j)];
    }
}
