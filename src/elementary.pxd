# Elementary functions in single precision that vectorise. Errors are a few units in the last place.

from libc.math cimport M_LN2, M_LOG2E, copysignf, fabsf, sqrtf
from libc.stdint cimport int32_t, uint32_t

cdef extern from *:  # Cython's literals are doubles, of which a vector holds only half as many
    float f32 "(float)" (double literal) nogil


cdef union FloatBits:
    int32_t bits
    float value


cdef inline float exp32(float x) noexcept nogil:
    """exp x for |x| < 87, as 2ⁿ·2ʳ with |r| ≤ ½. The polynomial is a least-squares fit."""
    cdef FloatBits n, power
    n.value = x * f32(M_LOG2E) + f32(3 * 2**22)  # this sum rounds to n, held in the lowest bits
    cdef float r = x * f32(M_LOG2E) - (n.value - f32(3 * 2**22))
    power.value = f32(1.000000071) + r * (f32(0.693146949) + r * (f32(0.240221209) + r * (
        f32(0.055507429) + r * (f32(0.009675508) + r * f32(0.001326702))
    )))
    power.bits += <int32_t>(<uint32_t>n.bits << 23)
    return power.value


cdef inline float log32(float x) noexcept nogil:
    """log x for a positive, normal x, as n·log 2 + 2·artanh((m − 1)/(m + 1)) with x = 2ⁿ·m."""
    cdef FloatBits m
    m.value = x
    cdef int32_t shifted = m.bits + (0x3F800000 - 0x3F3504F3)  # the bits of 1 and of √½
    m.bits = (shifted & 0x7FFFFF) + 0x3F3504F3
    cdef float z = (m.value - f32(1)) / (m.value + f32(1)), w = z * z
    return <float>((shifted >> 23) - 127) * f32(M_LN2) + z * (
        f32(2) + w * (f32(2 / 3.) + w * (f32(2 / 5.) + w * f32(2 / 7.)))
    )


cdef inline float asinh32(float x) noexcept nogil:
    cdef float size = fabsf(x), capped = min(size, f32(1e9))  # so that the square cannot overflow
    return copysignf(log32(size + max(sqrtf(capped * capped + f32(1)), size)), x)
