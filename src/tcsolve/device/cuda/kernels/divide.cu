// x ← x T⁻¹ for a leaf's upper triangle T and many vectors x, by substitution in FP32.
//
// The vectors are the rows of A21, with T = U11, or the columns of A12, with T = L11ᵀ. Each entry can be
// rounded as soon as it is computed, so that later entries compensate for its rounding error. One launch
// solves both systems, finds their largest entries, and packs the results as operands of the next updates.

enum Encoding { PLAIN, HALF, BRAIN };

// An array that receives the results. In the leaf that begins at entry `first`, part p of entry k of vector v
// is stored at v·vector + k·entry + first·leaf + p·part. The strides count elements of the array.
struct Target {
    void* data;
    i64 vector, entry, leaf, part;
    i64 turn;  // if nonzero, the offset from a complex entry to i times that entry
    int encoding, parts, low_part, conjugate;
    double scale;
};

template <class T> struct Side {
    View<const T> x, t;
    int unit, conjugate;  // whether T has a unit diagonal, and whether it is conjugated
    float coarseness;     // 1.5 · 2^(24 − p) to round to p bits, or zero for no rounding
    float least;          // the threshold of gradual underflow, below which the spacing is constant
    float spread;         // if T's diagonal entries differ by a larger ratio, rounding is left to the end
    unsigned* peak;       // the bit pattern of the largest magnitude so far, or null
    i64 count;
    Target targets[5];
};

// Round by adding and subtracting a number whose unit in the last place is the wanted spacing.
__device__ inline float rounded(float a, float coarseness, float least) {
    const float large = __fmul_rn(fmaxf(__uint_as_float(__float_as_uint(a) & 0x7F800000), least), coarseness);
    return __fadd_rn(__fadd_rn(a, large), -large);
}
__device__ inline cfloat rounded(cfloat a, float coarseness, float least) {
    return {rounded(a.re, coarseness, least), rounded(a.im, coarseness, least)};
}

template <class T> __device__ inline void write(const Target& target, i64 at, T value) {
    value = conjugated(value, target.conjugate);
    if (target.encoding == PLAIN) {
        ((T*)target.data)[at] = value;
        return;
    }
#pragma unroll
    for (int turns = 0; turns < sizeof(T) / 4; ++turns, value = times_i(value), at += target.turn) {
        Word<T> high, low;
        if (target.encoding == HALF) split<Half>(value, (float)target.scale, high, low);
        else split<Brain>(value, (float)target.scale, high, low);
#pragma unroll 1
        for (int p = 0; p < target.parts; ++p) ((Word<T>*)target.data)[at + p * target.part] = p == target.low_part ? low : high;
        if (!target.turn) break;
    }
}

constexpr int VECTORS = 64, THREADS = 256, STEP = 16;

// Solve sides[blockIdx.y] for entries `first` to `first + columns` of every vector from `skipped` on.
template <class T>
__global__ void __launch_bounds__(THREADS, 2)
divide(IN_PLACE Run<Side<T>, 2> sides, i64 first, i64 columns, i64 skipped) {
    constexpr int W = LEAF<T>, EACH = STEP * W / THREADS;
    __shared__ T x[W][VECTORS + 1], inverses[W];
    __shared__ Run<T, W> t[STEP];  // the rows of T for one step, right of the diagonal
    const Side<T>& side = sides[blockIdx.y];
    const i64 top = skipped + (i64)blockIdx.x * VECTORS;
    if (top >= side.x.m) return;
    const int width = columns, count = min((i64)VECTORS, side.x.m - top);
    const int v = threadIdx.x % VECTORS, share = threadIdx.x / VECTORS;

    // Prefetch the rows of T one step before they are needed.
    T ahead[EACH];
    const bool by_rows = side.t.across == 1;
    const auto place = [=](int e) {  // the row and column in `t` of the e-th entry that this thread loads
        const int at = fresh_thread_index() + e * THREADS;
        return by_rows ? int2{at / W, at % W} : int2{at % STEP, at / STEP};
    };
    const auto fetch = [&](int start) {
#pragma unroll
        for (int e = 0; e < EACH; ++e) {
            const auto [i, j] = place(e);
            ahead[e] = start + i < j && j < width ? side.t(first + start + i, first + j) : T{};
        }
    };
    fetch(0);
    const bool by_vectors = side.x.across != 1;
#pragma unroll 1
    for (int batch = 0; batch < W * VECTORS / THREADS; batch += 8) {
        T loaded[8];
        const auto entry = [=](int e) { return by_vectors ? share + 4 * e : v + e / 16 * 64; };
        const auto vector = [=](int e) { return by_vectors ? v : share + e % 16 * 4; };
        if (entry(batch) >= width + STEP) break;
#pragma unroll
        for (int e = batch; e < batch + 8; ++e)
            loaded[e - batch] = vector(e) < count && entry(e) < width ? side.x(top + vector(e), first + entry(e)) : T{};
#pragma unroll
        for (int e = batch; e < batch + 8; ++e) x[entry(e)][vector(e)] = loaded[e - batch];
    }

    unsigned peak = 0;  // compared as bit patterns, so that NaN is the largest
    if (const int k = threadIdx.x; k < W) {
        inverses[k] = k < width && !side.unit ? inverse_of(conjugated(side.t(first + k, first + k), side.conjugate)) : from_real<T>(1.f);
        if (!(size_of(inverses[k]) > 0)) peak = ~0u >> 1;  // flag a zero pivot, since its zero multipliers would hide it
    }
    __syncthreads();
    float coarseness = side.coarseness;
    if (share == 0 && coarseness && !side.unit) {
        unsigned most = 0, least = ~0u;
        for (int k = threadIdx.x % 32; k < width; k += 32) {
            const unsigned size = __float_as_uint(size_of(inverses[k]));
            most = max(most, size), least = min(least, size);
        }
        most = warp_maximum(most), least = ~warp_maximum(~least);
        if (!(__uint_as_float(most) <= side.spread * __uint_as_float(least))) coarseness = 0;
    }
#pragma unroll 1
    for (int start = 0; start < width; start += STEP) {
#pragma unroll
        for (int e = 0; e < EACH; ++e) {
            const auto [i, j] = place(e);
            t[i][j] = conjugated(ahead[e], side.conjugate);
        }
        __syncthreads();
        fetch(start + STEP);
        T solved[STEP];
        if (share == 0 && v < count) {
#pragma unroll
            for (int k = 0; k < STEP; ++k) solved[k] = x[start + k][v];
#pragma unroll
            for (int k = 0; k < STEP; ++k) {
                // xₖ = fl((aₖ − Σⱼ xⱼ tⱼₖ) / tₖₖ)
                const Run<T, STEP> coefficients = (Run<T, STEP>&)t[k][start];
                x[start + k][v] = solved[k] = rounded(product(solved[k], inverses[start + k]), coarseness, side.least);
                peak = max(peak, __float_as_uint(extent(solved[k])) & ~0u >> 1);
#pragma unroll
                for (int j = k + 1; j < STEP; ++j) solved[j] = less_product(solved[j], solved[k], coefficients[j]);
            }
        }
        __syncthreads();
        // Four threads divide the update of each vector's remaining entries.
        if (v < count && start + STEP < width) {
#pragma unroll
            for (int k = 0; k < STEP; ++k) solved[k] = x[start + k][v];
#pragma unroll 1
            for (int later = start + STEP + 4 * share; later < width; later += 16) {
                T rest[4];
#pragma unroll
                for (int j = 0; j < 4; ++j) rest[j] = x[later + j][v];
#pragma unroll
                for (int k = 0; k < STEP; ++k) {
                    const Run<T, 4> coefficients = (Run<T, 4>&)t[k][later];
#pragma unroll
                    for (int j = 0; j < 4; ++j) rest[j] = less_product(rest[j], solved[k], coefficients[j]);
                }
#pragma unroll
                for (int j = 0; j < 4; ++j) x[later + j][v] = rest[j];
            }
        }
        __syncthreads();
    }

    peak = warp_maximum(peak);
    if (side.peak && peak && threadIdx.x % 32 == 0) atomicMax(side.peak, peak);
#pragma unroll 1
    for (int number = 0; number < side.count; ++number) {
        const Target target = side.targets[number];
        const i64 corner = top * target.vector + first * (target.entry + target.leaf);
        const auto result = [&](int k, int i) { return rounded(x[k][i], side.coarseness, side.least); };
        // Adjacent threads write adjacent words, so that the stores coalesce.
        if (target.entry == 1) {
            for (int i = share; i < count; i += 4)
                for (int k = v; k < width; k += 64) write(target, corner + i * target.vector + k, result(k, i));
        } else if (v < count) {
            for (int k = share; k < width; k += 4) write(target, corner + v * target.vector + k * target.entry, result(k, v));
        }
    }
}
