# What lets one loop be compiled for every vector width, and chosen when the module loads.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
    #define BS_CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
    #else
    #define BS_CLONED
    #endif
    #define bs_cloned_void BS_CLONED void
    #define bs_float_out float *__restrict
    #define bs_float_in const float *__restrict
    #define bs_double_out double *__restrict
    #define bs_double_in const double *__restrict
    """
    # The return type of a row function.
    ctypedef void vectorised "bs_cloned_void"

    # Its arguments: pointers that alias nothing that is written.
    ctypedef float* float_out "bs_float_out"
    ctypedef const float* float_in "bs_float_in"
    ctypedef double* double_out "bs_double_out"
    ctypedef const double* double_in "bs_double_in"
