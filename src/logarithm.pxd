# A logarithm that loops can vectorise, and that gives the same bits on every platform.

from libc.math cimport M_LN2
from libc.stdint cimport uint64_t

cdef extern from *:  # as literals, which cannot alias what a loop writes
    const uint64_t ONE "0x3FF0000000000000ULL"  # the bits of 1.0
    const uint64_t ROOT_HALF "0x3FE6A09E667F3BCDULL"


cdef union Word:
    uint64_t bits
    double value


cdef inline double as_double(uint64_t bits) noexcept nogil:
    cdef Word word
    word.bits = bits
    return word.value


cdef inline double minus_log(double x) noexcept nogil:
    """-log x for a positive, normal x."""
    cdef Word word
    word.value = x
    cdef uint64_t shifted = word.bits + (ONE - ROOT_HALF)
    cdef double exponent = as_double(shifted >> 52 | 0x4330000000000000ULL) - (2.0**52 + 1023)
    cdef double mantissa = as_double((shifted << 12 >> 12) + ROOT_HALF)  # within √2 of 1
    cdef double z = (mantissa - 1) / (mantissa + 1), w = z * z
    cdef double tail = 1 / 11. + w * (1 / 13. + w * (1 / 15. + w * (1 / 17. + w * (1 / 19.))))
    return 0 - M_LN2 * exponent - 2 * z * (
        1 + w * (1 / 3. + w * (1 / 5. + w * (1 / 7. + w * (1 / 9. + w * tail))))
    )
