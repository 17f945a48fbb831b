// Row interchanges in up to four row-major matrices of 32-bit words. Blocks are 32 x 8; blockIdx.y selects the matrix.
//
// Sequential interchanges would each wait for memory. So the kernel first composes 256 interchanges into one
// permutation, and then moves those rows concurrently.

constexpr int CHUNK = 256;

// Return the original index of the row that is in position `row` after the first `count` interchanges.
__device__ inline int origin(const int* pivots, int count, int row) {
    for (int s = count - 1; s >= 0; --s) row = row == s ? pivots[s] : row == pivots[s] ? s : row;
    return row;
}

// For i from `begin` to `end`, swap rows i and all_pivots[i] ≥ i.
template <class Unit>
__global__ void swap_rows(IN_PLACE Run<View<Unit>, 4> matrices, const int* all_pivots, i64 begin, i64 end) {
    const View<Unit> a = matrices[blockIdx.y];
    if ((i64)blockIdx.x * 32 >= a.n) return;
    __shared__ int pivots[CHUNK], source[CHUNK], refill[CHUNK];
    __shared__ Unit staged[CHUNK][32];
    const int t = threadIdx.y * 32 + threadIdx.x;
    for (i64 top = begin; top < end; top += CHUNK) {
        const int count = min((i64)CHUNK, end - top);
        if (t < count) pivots[t] = all_pivots[top + t] - top;
        __syncthreads();
        if (t < count) {
            // A row below the chunk moves to one row of the chunk, and is replaced by another row of the chunk.
            source[t] = origin(pivots, count, t);
            refill[t] = source[t] < count ? -1 : origin(pivots, count, source[t]);
        }
        __syncthreads();
        for (i64 first = (i64)blockIdx.x * 32; first < a.n; first += (i64)gridDim.x * 32) {
            const i64 j = first + threadIdx.x;
            const int rows = j < a.n ? count : 0;
#pragma unroll 8
            for (int i = threadIdx.y; i < rows; i += 8)
                if (source[i] != i) staged[i][threadIdx.x] = a(top + source[i], j);
#pragma unroll 8
            for (int i = threadIdx.y; i < rows; i += 8)
                if (refill[i] >= 0) a(top + source[i], j) = a(top + refill[i], j);
            __syncthreads();
            for (int i = threadIdx.y; i < rows; i += 8)
                if (source[i] != i) a(top + i, j) = staged[i][threadIdx.x];
        }
        __syncthreads();
    }
}
