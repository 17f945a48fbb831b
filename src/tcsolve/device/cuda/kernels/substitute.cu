// Two consecutive triangular solves in one launch, for up to K vectors in FP64.
//
// A block of 256 threads takes a strip of 32 rows. With the diagonal blocks of T inverted, those rows need
//     rᵢ = bᵢ − Σⱼ Tᵢⱼ xⱼ   for the diagonal blocks j before their own, and then   xᵢ = Tᵢᵢ⁻¹ rᵢ.
// A flag records the progress of each strip. Blocks take the strips in order as they start, and each strip
// waits only for earlier ones. The launch therefore cannot deadlock, however few blocks the GPU runs at once.

constexpr int STRIP = 32;
enum Progress { NOTHING, RESIDUAL, SOLUTION };

// E is T, or the word type of an FP16 copy. Leading dimensions must be multiples of 4.
template <class E, class T> struct Triangle {
    View<const E> t;
    View<const T> inverses;  // the first inverse; consecutive inverses are `apart` entries apart
    i64 apart, lower, conjugate;
    double unscale;  // the factor that undoes the scaling of the stored entries
};

__device__ inline double widen(unsigned short word) { return Half::decode(word); }
__device__ inline cdouble widen(unsigned word) { return {Half::decode(word), Half::decode(word >> 16)}; }

__device__ inline void wait_for(const int* flags, int from, int to, Progress progress) {
    if (from + (int)threadIdx.x < to) {
        while (((const volatile int*)flags)[from + threadIdx.x] < progress) __nanosleep(20);
        __threadfence();
    }
    __syncthreads();
}

__device__ inline void announce(int* flag, Progress progress) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        *(volatile int*)flag = progress;
    }
}

// Each thread holds one of 32 partial sums for each of four rows, arranged so that the loads coalesce.
__device__ inline int first_row(bool by_rows) { return 4 * (by_rows ? threadIdx.x / 32 : threadIdx.x % 8); }
__device__ inline int part(bool by_rows) { return by_rows ? threadIdx.x % 32 : threadIdx.x / 8; }

// Add a(i, j) x(c, j) to `sums`, for the strip's rows i from `top` and the columns j from `left` to `right`.
template <class E, class V, int K>
__device__ inline void add_products(V (&sums)[4][K], View<const E> a, int top, int left, int right, View<V> x, bool conjugate) {
    const bool by_rows = a.across == 1;
    const int i = top + first_row(by_rows), last = a.m - 1;
    if (i > last) return;
    const auto add = [&](int j, E first, E second, E third, E fourth) {
        const E entries[] = {first, second, third, fourth};
#pragma unroll
        for (int c = 0; c < K; ++c) {
            const V factor = x.data[min(c, (int)x.m - 1) * x.down + j];
#pragma unroll
            for (int r = 0; r < 4; ++r) sums[r][c] = sums[r][c] + conjugated(widen(entries[r]), conjugate) * factor;
        }
    };
    if (by_rows) {
        const E *p = &a(i, 0), *q = &a(min(i + 1, last), 0), *r = &a(min(i + 2, last), 0), *s = &a(min(i + 3, last), 0);
        int j = left + 4 * part(true);
#pragma unroll (sizeof(V) == 8 ? 2 : 1)
        for (; j + 4 <= right; j += 128) {
            const Run<E, 4> rows[] = {(Run<E, 4>&)p[j], (Run<E, 4>&)q[j], (Run<E, 4>&)r[j], (Run<E, 4>&)s[j]};
#pragma unroll
            for (int e = 0; e < 4; ++e) add(j + e, rows[0][e], rows[1][e], rows[2][e], rows[3][e]);
        }
#pragma unroll 1
        for (; j < right; ++j) add(j, p[j], q[j], r[j], s[j]);
    } else {
#pragma unroll (sizeof(V) == 8 ? 8 : K == 4 ? 1 : 4)
        for (int j = left + part(false); j < right; j += 32) {
            const Run<E, 4> column = (Run<E, 4>&)a(i, j);  // any entries beyond the last row are never used
            add(j, column[0], column[1], column[2], column[3]);
        }
    }
}

// Return to thread 32 c + i the total of row i and vector c, and reset `sums` to zero.
template <class V, int K> __device__ inline V collect(V (&sums)[4][K], bool by_rows) {
    __shared__ V partial[STRIP][33];
    V total = {};
#pragma unroll
    for (int c = 0; c < K; ++c) {
#pragma unroll
        for (int r = 0; r < 4; ++r) partial[first_row(by_rows) + r][part(by_rows)] = sums[r][c], sums[r][c] = V{};
        __syncthreads();
        if (threadIdx.x / 32 == c)
            for (int p = 0; p < 32; ++p) total = total + partial[threadIdx.x % 32][p];
        __syncthreads();
    }
    return total;
}

// out(c, scatter[i]) = (T₂⁻¹ T₁⁻¹ y)(c, i), where y(c, i) = b(c, gather[i]). Either permutation may be null.
// `scratch` must hold four arrays of the size of b. `flags` must hold gridDim.x + 1 zeros.
template <class E, class T, class V, int K>
__global__ void __launch_bounds__(256, K <= 2 && sizeof(V) == 8 ? 2 : 1)
substitute(IN_PLACE Run<Triangle<E, T>, 2> triangles, View<const V> b, const int* gather, View<V> out,
           const int* scatter, V* scratch, int* flags) {
    __shared__ int ticket;
    if (threadIdx.x == 0) ticket = atomicAdd(flags + gridDim.x, 1);
    __syncthreads();
    const int strips = gridDim.x / 2, is_second = ticket >= strips;
    const Triangle<E, T>& triangle = triangles[is_second];
    const bool lower = triangle.lower;
    const int strip = lower ? ticket % strips : strips - 1 - ticket % strips, order = triangle.inverses.n;
    const int n = b.n, top = STRIP * strip, own = top / order, blocks = (n + order - 1) / order;
    const i64 size = b.m * n;
    const View<V> r = {scratch + 2 * is_second * size, b.m, n, n, 1}, x = {r.data + size, b.m, n, n, 1};
    int* const progress = flags + is_second * strips;
    const auto wait_for_rows = [=](int from, int to, Progress wanted) {
        wait_for(progress, from / STRIP, (to + STRIP - 1) / STRIP, wanted);
    };
    const int c = threadIdx.x / 32, i = top + threadIdx.x % 32;
    const bool has_entry = c < b.m && i < n;

    V sums[4][K] = {};
    for (int block = lower ? 0 : blocks - 1; block != own; block += lower ? 1 : -1) {
        const int left = block * order, right = min(left + order, n);
        wait_for_rows(left, right, SOLUTION);
        add_products(sums, triangle.t, top, left, right, x, triangle.conjugate);
    }
    if (is_second) wait_for(flags, strip, strip + 1, SOLUTION);
    V sum = collect(sums, triangle.t.across == 1);
    if (has_entry) {
        const V given = is_second ? scratch[size + (i64)c * n + i] : b(c, gather ? gather[i] : i);
        r(c, i) = given + sum * -triangle.unscale;
    }
    announce(progress + strip, RESIDUAL);

    // The inverse is triangular too, so only the strips up to this one contribute.
    const int corner = own * order, end = min(corner + order, n);
    const int left = lower ? corner : top, right = lower ? min(top + STRIP, n) : end;
    View<const T> inverse = triangle.inverses;
    inverse.data += own * triangle.apart, inverse.m = end - corner;
    wait_for_rows(left, right, RESIDUAL);
    add_products(sums, inverse, top - corner, left - corner, right - corner, {r.data + corner, b.m, n, n, 1}, triangle.conjugate);
    sum = collect(sums, inverse.across == 1);
    if (has_entry) x(c, i) = sum;
    if (has_entry && is_second) out(c, scatter ? scatter[i] : i) = sum;
    announce(progress + strip, SOLUTION);
}
