# A logarithm in double precision that vectorises, and that gives the same bits on every platform.

from libc.math cimport M_LN2
from libc.stdint cimport uint64_t

cdef enum:
    MOST_LOGS = 512  # values in one call of `take_minus_logs`

cdef extern from *:  # C literals, so that a loop need not load them again after every store
    const uint64_t ONE_BITS "0x3FF0000000000000ULL"  # the bits of 1.0
    const uint64_t ROOT_HALF_BITS "0x3FE6A09E667F3BCDULL"  # of √½
    const uint64_t TWO_TO_52_BITS "0x4330000000000000ULL"  # of 2⁵², whose last bit is worth 1


cdef union DoubleBits:
    uint64_t bits
    double value


cdef inline double as_double(uint64_t bits) noexcept nogil:
    cdef DoubleBits number
    number.bits = bits
    return number.value


cdef inline void take_minus_logs(
    double* restrict out, const double* restrict values, Py_ssize_t size
) noexcept nogil:
    """Set `out` to -log x for each of the `values`, which must be positive and not subnormal.

    With x = 2ⁿ·m and m between √½ and √2, log x = n·log 2 + 2·artanh z, where z = (m − 1)/(m + 1).
    Three short loops are faster than one long one, because more of their iterations overlap.
    """
    cdef double z[MOST_LOGS]
    cdef double tail[MOST_LOGS]  # the last five terms of the series for artanh
    cdef DoubleBits x
    cdef uint64_t shifted
    cdef double n, m, w
    cdef Py_ssize_t i
    for i in range(size):
        x.value = values[i]
        shifted = x.bits + (ONE_BITS - ROOT_HALF_BITS)
        n = as_double(shifted >> 52 | TWO_TO_52_BITS) - (2.0**52 + 1023)
        m = as_double((shifted << 12 >> 12) + ROOT_HALF_BITS)
        out[i], z[i] = 0 - M_LN2 * n, (m - 1) / (m + 1)
    for i in range(size):
        w = z[i] * z[i]
        tail[i] = 1 / 11. + w * (1 / 13. + w * (1 / 15. + w * (1 / 17. + w * (1 / 19.))))
    for i in range(size):
        w = z[i] * z[i]
        out[i] -= 2 * z[i] * (
            1 + w * (1 / 3. + w * (1 / 5. + w * (1 / 7. + w * (1 / 9. + w * tail[i]))))
        )
