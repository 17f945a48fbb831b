// Definitions that all kernels share. There is no #include, so that NVRTC needs no toolkit headers.

typedef long long i64;

#if __CUDA_ARCH__ >= 700
#define IN_PLACE const __grid_constant__  // a parameter that is indexed in place, without a copy per thread
#else
#define IN_PLACE const
#define __nanosleep(time)
#endif

template <class R> struct __align__(2 * sizeof(R)) Complex { R re, im; };
typedef Complex<float> cfloat;
typedef Complex<double> cdouble;

// CuPy compiles with -ftz=true, under which a plain conversion would flush subnormal input.
__device__ inline double widen(float a) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a));
    return wide;
}
__device__ inline double widen(double a) { return a; }
template <class R> __device__ inline cdouble widen(Complex<R> a) { return {widen(a.re), widen(a.im)}; }

template <class R> __device__ inline void store(R& out, double a) { out = (R)a; }
template <class R> __device__ inline void store(Complex<R>& out, cdouble a) { out = {(R)a.re, (R)a.im}; }

// Convert a real number to T. NVRTC 13.0 can leave the imaginary part of T{a} undefined.
template <class T, class R> __device__ inline T from_real(R a) {
    if constexpr (sizeof(T) == sizeof(R)) return a;
    else return {a, 0};
}

template <class R> __device__ inline R conjugated(R a, bool) { return a; }
template <class R> __device__ inline Complex<R> conjugated(Complex<R> a, bool yes) {
    return {a.re, yes ? -a.im : a.im};
}

__device__ inline cdouble operator+(cdouble a, cdouble b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline cdouble operator*(cdouble a, double s) { return {a.re * s, a.im * s}; }
__device__ inline cdouble operator*(cdouble a, cdouble b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// FP32 arithmetic on real or complex entries of the factors. `less_product` returns c − a b.
__device__ inline float product(float a, float b) { return a * b; }
__device__ inline cfloat product(cfloat a, cfloat b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
__device__ inline float less_product(float c, float a, float b) { return fmaf(-a, b, c); }
__device__ inline cfloat less_product(cfloat c, cfloat a, cfloat b) {
    return {fmaf(a.im, b.im, fmaf(-a.re, b.re, c.re)), fmaf(-a.im, b.re, fmaf(-a.re, b.im, c.im))};
}
__device__ inline float reciprocal(float a) { return __fdividef(1, a); }
__device__ inline cfloat reciprocal(cfloat a) {
    const float scale = reciprocal(fabsf(a.re) + fabsf(a.im));  // keeps the squares in range
    const float re = a.re * scale, im = a.im * scale, factor = __fdividef(scale, re * re + im * im);
    return {re * factor, -im * factor};
}

__device__ inline unsigned warp_maximum(unsigned key) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, key);
#else
    for (int gap = 16; gap; gap /= 2) key = max(key, __shfl_xor_sync(~0u, key, gap));
    return key;
#endif
}

__device__ inline float size_of(float a) { return fabsf(a); }
__device__ inline float size_of(cfloat a) { return fabsf(a.re) + fabsf(a.im); }

// The reciprocal of a pivot, or zero for a zero pivot, which gives zero multipliers. In a sparse matrix
// a column is often zero in all candidate rows, and then there is nothing to eliminate.
template <class T> __device__ inline T inverse_of(T pivot) { return size_of(pivot) < 0x1p-126f ? T{} : reciprocal(pivot); }

// N entries, aligned so that they are loaded and stored together, up to 16 bytes at a time.
template <class T, int N> struct __align__(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Run {
    T entries[N];
    __device__ T& operator[](int j) { return entries[j]; }
    __device__ const T& operator[](int j) const { return entries[j]; }
};

// The larger of two numbers. NaN propagates.
template <class R> __device__ inline R larger(R a, R b) { return a > b || a != a ? a : b; }

// max(|Re a|, |Im a|), a magnitude that cannot overflow.
template <class R> __device__ inline R extent(R a) { return a < 0 ? -a : a; }
template <class R> __device__ inline R extent(Complex<R> a) { return larger(extent(a.re), extent(a.im)); }

__device__ inline double modulus(double a) { return fabs(a); }

// |a| to 21 bits, which suffices for the denominator of a backward error. On a GPU with few FP64 units,
// hypot would take several times as long as reading a. So the exponent is removed from the bits, and the
// square root is taken in FP32. Near underflow and overflow the result is max(|Re a|, |Im a|), or NaN.
__device__ inline double modulus(cdouble a) {
    constexpr i64 NO_SIGN = 0x7FFFFFFFFFFFFFFF;
    const i64 re = __double_as_longlong(a.re) & NO_SIGN, im = __double_as_longlong(a.im) & NO_SIGN;
    const i64 large = max(re, im), small = min(re, im), exponent = large >> 52;
    if (exponent < 16 || exponent > 2045) return __longlong_as_double(large);
    const i64 shift = (exponent - 127) << 23;  // a float has 29 bits fewer after the point
    const float p = __int_as_float((int)((large >> 29) - shift));  // in [1, 2)
    const float q = __int_as_float((int)max((small >> 29) - shift, 0LL));
    return __longlong_as_double((__float_as_int(sqrtf(p * p + q * q)) + shift) << 29);
}

// ---- 16-bit formats. A `Word<T>` holds one 16-bit number for a real T, and two for a complex T.

template <class T> struct WordOf { typedef unsigned short Type; };
template <> struct WordOf<cfloat> { typedef unsigned Type; };
template <class T> using Word = typename WordOf<T>::Type;

struct Half {
    static __device__ unsigned short encode(float a) {
        unsigned short word;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(word) : "f"(a));
        return word;
    }
    static __device__ float decode(unsigned short word) {
        float a;
        asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(word));
        return a;
    }
};

struct Brain {
    static __device__ unsigned short encode(float a) {
        const unsigned bits = __float_as_uint(a);
        return a != a ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    static __device__ float decode(unsigned short word) { return __uint_as_float((unsigned)word << 16); }
};

// Split scale * a into high + low, each rounded to the 16-bit format.
template <class Format>
__device__ inline void split(float a, float scale, unsigned short& high, unsigned short& low) {
    high = Format::encode(a * scale);
    low = Format::encode(a * scale - Format::decode(high));
}

template <class Format> __device__ inline void split(cfloat a, float scale, unsigned& high, unsigned& low) {
    unsigned short h[2], l[2];
    split<Format>(a.re, scale, h[0], l[0]);
    split<Format>(a.im, scale, h[1], l[1]);
    high = h[0] | (unsigned)h[1] << 16;
    low = l[0] | (unsigned)l[1] << 16;
}

__device__ inline float times_i(float a) { return a; }
__device__ inline cfloat times_i(cfloat a) { return {-a.im, a.re}; }

// ---- Matrices

template <class T> constexpr int LEAF = 512 / sizeof(T);  // the widest leaf that window.cu and divide.cu take

// Read threadIdx.x again. The compiler would otherwise keep every value derived from it in a register, and spill.
__device__ inline int fresh_thread_index() {
    int t;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(t));
    return t;
}

// A matrix view. The strides `down` and `across` count entries.
template <class T> struct View {
    T* data;
    i64 m, n, down, across;
    __device__ T& operator()(i64 i, i64 j) const { return data[i * down + j * across]; }
};

// Visit every (i, j) of an m x n index space, with threadIdx.x along j.
#define FOR_EACH_ENTRY(i, j, m, n)                                                                   \
    for (i64 i = (i64)blockIdx.y * blockDim.y + threadIdx.y; i < (m); i += (i64)gridDim.y * blockDim.y) \
        for (i64 j = (i64)blockIdx.x * blockDim.x + threadIdx.x; j < (n); j += (i64)gridDim.x * blockDim.x)
