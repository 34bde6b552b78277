"""LightGBM and XGBoost in a child without seccomp: no saving, and no network."""

from memguard.sandbox.native_code import NativeCode

NATIVE_CODE = NativeCode(
    "lightgbm|xgboost",
    symbols_refused="SaveModel$|SaveBinary|DumpText|ForFile|Network|Communicator(Init|All)|Tracker"
    "|FromURI|XGDMatrixCreateFromCallback|ExtMem",
)
