# A function with the return type `vectorised` returns nothing. It is compiled for every vector
# width of x86-64, and the widest that the processor has is chosen at run time. On Linux glibc's
# loader makes the choice; on Windows and macOS, a function that clang generates. Other builds use
# their baseline width, which on Arm is the only one.

cdef extern from *:
    """
    #if defined(__x86_64__) && __has_attribute(target_clones) && ( \
        defined(__GLIBC__) || defined(_WIN32) || defined(__APPLE__))
    #define bs_cloned_void __attribute__((target_clones("avx512f", "avx2", "default"))) void
    #else
    #define bs_cloned_void void
    #endif
    """
    ctypedef void vectorised "bs_cloned_void"
