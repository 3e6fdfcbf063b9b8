"""The trusted core: the few computations from which all rules are made.

Each module here says why its results are the same on every device. They all build on what IEEE 754
promises of one element at a time: `+`, `-`, `*`, `/`, comparisons and conversions are correctly rounded.
No expression here or in the rules is fused, because each of its operations is a kernel of its own.

This code runs below the dispatch mode, so its own torch calls go straight to the device's kernels.
"""
