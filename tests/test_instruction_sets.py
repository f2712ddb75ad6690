from numpy._core._multiarray_umath import __cpu_features__ as features

from pybernstop._kernels import network


def test_the_kernels_find_the_instruction_sets_that_numpy_finds():
    assert ("avx2" in network.LAYERS) == (features["AVX2"] and features["FMA3"])
    assert ("avx512" in network.LAYERS) == features["AVX512F"]
