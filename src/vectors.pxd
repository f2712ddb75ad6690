# Explicit vectors of floats, for loops that must keep many sums in registers. A function of the
# fused type `vector` has the return type `inlined`. It is inlined into one function for each vector
# width, with the return type `for_avx512`, `for_avx2` or void, and the caller picks one of those.
# These types and attributes need gcc or clang.

cdef extern from *:
    """
    #define bs_vector(bytes) __attribute__((vector_size(bytes), aligned(4), may_alias))
    #define bs_inlined_void __attribute__((always_inline)) void
    #define bs_positive(x) ((__typeof__(x))((__typeof__((x) > 0))(x) & ((x) > 0)))
    #define bs_prefetch(address) __builtin_prefetch(address, 0, 2)

    #if defined(__x86_64__)
    #define bs_avx512_void __attribute__((target("avx512f,fma"), noinline)) void
    #define bs_avx2_void __attribute__((target("avx2,fma"), noinline)) void
    #define bs_has(feature) __builtin_cpu_supports(feature)
    #else
    #define bs_avx512_void void
    #define bs_avx2_void void
    #define bs_has(feature) 0
    #endif

    #if defined(__aarch64__)
    #define bs_registers(x) 32
    #else
    #define bs_registers(x) (sizeof(x) == 64 ? 32 : 16)
    #endif

    typedef float bs_float4 bs_vector(16);
    typedef float bs_float8 bs_vector(32);
    typedef float bs_float16 bs_vector(64);
    """
    # The base types only make the three distinct to Cython. The C compiler does their arithmetic.
    ctypedef float float4 "bs_float4"
    ctypedef double float8 "bs_float8"
    ctypedef long double float16 "bs_float16"

    ctypedef void inlined "bs_inlined_void"
    ctypedef void for_avx512 "bs_avx512_void"
    ctypedef void for_avx2 "bs_avx2_void"
    const bint HAS_AVX512 'bs_has("avx512f")'
    const bint HAS_AVX2 '(bs_has("avx2") && bs_has("fma"))'

    float positive "bs_positive" (...) nogil  # max(x, 0) in each lane; evaluates x twice
    int registers "bs_registers" (...) nogil  # how many registers hold such a vector
    void prefetch "bs_prefetch" (const void* address) nogil  # into the second-level cache

ctypedef fused vector:
    float4
    float8
    float16
