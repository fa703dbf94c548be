// What device code commonly uses of torch's headers: the narrow floats, which compute as `float`, and some macros.
#pragma once
#include <kernellib_std.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_HOST __host__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_RESTRICT __restrict__
#define C10_WARP_SIZE 32
#define C10_LIKELY(condition) (condition)
#define C10_UNLIKELY(condition) (condition)
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)

namespace c10 {
struct from_bits_t {};

#define KERNELLIB_OPERATOR(Name, op)                                                                      \
    friend __device__ Name operator op(Name a, Name b) { return float(a) op float(b); }                   \
    friend __device__ float operator op(Name a, float b) { return float(a) op b; }                        \
    friend __device__ float operator op(float a, Name b) { return a op float(b); }                        \
    friend __device__ double operator op(Name a, double b) { return float(a) op b; }                      \
    friend __device__ double operator op(double a, Name b) { return a op float(b); }                      \
    friend __device__ Name operator op(Name a, int b) { return float(a) op b; }                           \
    friend __device__ Name operator op(int a, Name b) { return a op float(b); }                           \
    friend __device__ Name& operator op##=(Name& a, Name b) { return a = a op b; }

#define KERNELLIB_COMPARISON(Name, op)                                                                    \
    friend __device__ bool operator op(Name a, Name b) { return float(a) op float(b); }                   \
    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>                                \
    friend __device__ bool operator op(Name a, T b) { return float(a) op b; }                             \
    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>                                \
    friend __device__ bool operator op(T a, Name b) { return a op float(b); }

#define KERNELLIB_FLOAT(Name, Native, Bits)                                                               \
    struct Name {                                                                                         \
        Bits x;                                                                                           \
        Name() = default;                                                                                 \
        static __device__ constexpr from_bits_t from_bits() { return {}; }                                \
        __device__ constexpr Name(Bits bits, from_bits_t) : x(bits) {}                                    \
        __device__ Name(const Native& value) : x(reinterpret_cast<const Bits&>(value)) {}                 \
        __device__ Name(float value) : Name(Native(value)) {}                                             \
        __device__ operator Native() const { return reinterpret_cast<const Native&>(x); }                 \
        __device__ operator float() const { return float(reinterpret_cast<const Native&>(x)); }           \
        friend __device__ Name operator-(Name a) { return -float(a); }                                    \
        friend __device__ Name __ldg(const Name* at) { return Name(__ldg(&at->x), from_bits()); }         \
        KERNELLIB_OPERATOR(Name, +) KERNELLIB_OPERATOR(Name, -)                                           \
        KERNELLIB_OPERATOR(Name, *) KERNELLIB_OPERATOR(Name, /)                                           \
        KERNELLIB_COMPARISON(Name, <) KERNELLIB_COMPARISON(Name, >)                                       \
        KERNELLIB_COMPARISON(Name, <=) KERNELLIB_COMPARISON(Name, >=)                                     \
        KERNELLIB_COMPARISON(Name, ==) KERNELLIB_COMPARISON(Name, !=)                                     \
    };

using ::__ldg;
KERNELLIB_FLOAT(Half, __half, unsigned short)
KERNELLIB_FLOAT(BFloat16, __nv_bfloat16, unsigned short)
KERNELLIB_FLOAT(Float8_e4m3fn, __nv_fp8_e4m3, unsigned char)
KERNELLIB_FLOAT(Float8_e5m2, __nv_fp8_e5m2, unsigned char)
}

namespace at {
using namespace c10;
template <class T> using opmath_type = std::conditional_t<std::is_class_v<T>, float, T>;
template <class T, bool on_cuda> using acc_type = std::conditional_t<std::is_integral_v<T>, int64_t, opmath_type<T>>;

template <class T> struct DefaultPtrTraits { typedef T* PtrType; };
template <class T> struct RestrictPtrTraits { typedef T* __restrict__ PtrType; };

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct TensorAccessor {
    typename Traits<T>::PtrType data_;
    const Index *sizes_, *strides_;
    __device__ Index size(Index axis) const { return sizes_[axis]; }
    __device__ Index stride(Index axis) const { return strides_[axis]; }
    __device__ T* data() const { return data_; }
    __device__ decltype(auto) operator[](Index i) const {
        if constexpr (N == 1) return (data_[strides_[0] * i]);
        else return TensorAccessor<T, N - 1, Traits, Index>{data_ + strides_[0] * i, sizes_ + 1, strides_ + 1};
    }
};

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct GenericPackedTensorAccessor {
    typename Traits<T>::PtrType data_;
    Index sizes_[N], strides_[N];
    __device__ Index size(Index axis) const { return sizes_[axis]; }
    __device__ Index stride(Index axis) const { return strides_[axis]; }
    __device__ T* data() const { return data_; }
    __device__ decltype(auto) operator[](Index i) const {
        return TensorAccessor<T, N, Traits, Index>{data_, sizes_, strides_}[i];
    }
};
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;
}

namespace torch {
using namespace at;
namespace headeronly { using namespace c10; }
}
