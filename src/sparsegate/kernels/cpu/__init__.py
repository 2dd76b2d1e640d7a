"""The `cpu` backend: Numba loops around register tiles that are emitted as LLVM IR.

From the bottom up:

    isa         a table row per instruction set
    emit        a small language for emitting vector code, and `lanes`, its vector type
    runtime     compiles a kernel, and runs it on torch's threads
    matrix      strided, gathered operands; `workspace`, each thread's scratch space
    packing     operands into the order that the tile reads
    tiles       the innermost loops; `integers` has their forms for the weights that `unpacking` reads
    matmul      one matmul, blocked for the caches
    tasks       a matmul per expert, shared among threads; `epilogues` apply the activation
    pairs       sorting pairs by expert, and summing them by token
    quantized   rounding activations, and reading quantised rows as floats
    groups      the backend's five steps, on tensors; `memory` recycles their large results
    attention   over pages of keys and values; `rowwise`, the rest of a decoder's layer; `sampling`, its last step
    recurrent   the short convolution and the gated delta rule, over a state that has one size
    graph       captures launches, and replays them without Python
"""
