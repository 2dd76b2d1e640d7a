"""The `triton` backend: fused kernels for NVIDIA GPUs, with no atomics, no autotuning and no wait for the device.

From the bottom up:

    tiles       the table of tile sizes
    operands    tensors as kernels take them, and the launch
    tracing     plain Python formulas as Triton functions
    formulas    an `Activation`, traced
    quantized   a format's unpacking, traced, and the decoding of a whole stack
    pairs       sorting pairs by expert, finding a program's rows, and summing rows by token
    matmul      rows times their expert's matrix, and the weights' gradients; `epilogues` finish a tile
    groups      the backend's five steps, on tensors
    trial       the check that `auto` makes before it takes this backend

Indices of pairs and rows are 32-bit, and become 64-bit before they meet a stride. On a GPU, though not in Triton's
interpreter, an integer argument that equals 1 is a constant with no methods, and a masked load without `other` is
undefined.
"""
