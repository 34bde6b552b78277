"""SciPy in a child without seccomp: only its Matrix Market writer opens files natively."""

from memguard.sandbox.native_code import NativeCode

NATIVE_CODE = NativeCode("scipy", modules_refused=r"scipy\.io\._fast_matrix_market\._fmm_core")
