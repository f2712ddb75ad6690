# What lets one loop be compiled for every vector width of x86-64, and chosen at run time.
# On Linux the loader makes the choice, which needs glibc. On Windows and macOS, clang compiles a
# function that makes it. Other builds use their baseline width, which on Arm is the only one.

cdef extern from *:
    """
    #if defined(__x86_64__) && __has_attribute(target_clones) && ( \
        defined(__GLIBC__) || defined(_WIN32) || defined(__APPLE__))
    #define bs_cloned_void __attribute__((target_clones("avx512f", "avx2", "default"))) void
    #else
    #define bs_cloned_void void
    #endif
    """
    # The return type of a row function.
    ctypedef void vectorised "bs_cloned_void"
