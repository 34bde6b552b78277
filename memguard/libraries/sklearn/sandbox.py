"""scikit-learn in a child without seccomp: its native code opens no file."""

from memguard.sandbox.native_code import NativeCode

NATIVE_CODE = NativeCode("sklearn")
