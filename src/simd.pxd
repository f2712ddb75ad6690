# What lets one loop be compiled for every vector width, and chosen when the module loads.
# The choice needs gcc and glibc's indirect functions; other builds use their baseline width.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
    #define bs_cloned_void __attribute__((target_clones("avx512f", "avx2", "default"))) void
    #else
    #define bs_cloned_void void
    #endif
    """
    # The return type of a row function.
    ctypedef void vectorised "bs_cloned_void"
