"""Triton's interpreter, mended where it is wrong, and made to fail where a GPU would only misbehave."""

import dataclasses
import functools
import warnings

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def behave_like_a_gpu(patch):
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    _mend_bfloat16(patch)
    _watch_launches(patch, builder)
    _patch_the_language_once(patch)
    patch.setattr(interpreter, "_get_np_dtype", _by_name(interpreter._get_np_dtype))


def _mend_bfloat16(patch):
    """The interpreter holds bf16 as integers, which its matmuls take at face value, and its casts truncate."""

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(builder, value, to, *rounding):
        value = widened(value)
        if to.scalar != tl.bfloat16:
            return real_cast(builder, value, to)
        return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder, left, right, *others):
        return real_dot(builder, widened(left), widened(right), *others)

    real_cast, real_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    patch.setattr(InterpreterBuilder, "cast_impl", cast)
    patch.setattr(InterpreterBuilder, "create_fp_to_fp", cast)
    patch.setattr(InterpreterBuilder, "create_dot", dot)


def _watch_launches(patch, builder):
    """Every access lies in an argument's storage, no address is written twice, and `debug` turns assertions on."""
    edges, written = [], []

    def launch(executor, *arguments, **options):
        storages = [each.untyped_storage() for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        spans = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}
        edges[:] = [np.array(sorted(edge for span in spans for edge in span), dtype=np.uint64)]
        written[:] = [np.empty(0, np.uint64)]
        builder.options = dataclasses.replace(builder.options, debug=options.get("debug", False))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, on NaN and overflow
            real_launch(executor, *arguments, **options)
        addresses = np.sort(np.concatenate(written))
        assert (addresses[1:] != addresses[:-1]).all(), "two stores race for one address"

    def checked(pointers, mask):
        addresses = pointers.data[np.asarray(mask.data, dtype=bool)]
        assert (edges[0].searchsorted(addresses, "right") & 1).all(), "an access is out of bounds"
        return addresses

    def load(builder, pointers, mask, other, *arguments, **options):
        whole = len(checked(pointers, mask)) == pointers.data.size
        scalar = pointers.data.size == 1  # whose `other`, if zero, the interpreter drops
        assert whole or scalar or other is not None, "a masked load is undefined"
        return real_load(builder, pointers, mask, other, *arguments, **options)

    def store(builder, pointers, value, mask, *arguments, **options):
        written.append(checked(pointers, mask))
        return real_store(builder, pointers, value, mask, *arguments, **options)

    real_launch = GridExecutor.__call__
    real_load, real_store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    patch.setattr(GridExecutor, "__call__", launch)
    patch.setattr(InterpreterBuilder, "create_masked_load", load)
    patch.setattr(InterpreterBuilder, "create_masked_store", store)


def _by_name(function):
    """Remember a function of Triton's types, which the interpreter works out anew for every operation."""
    known = {}
    return lambda type: known[name] if (name := type.scalar.name) in known else known.setdefault(name, function(type))


def _patch_the_language_once(patch):
    """The interpreter rewrites all of `triton.language` at every call of a function, which is most of its time."""

    @functools.cache
    def once(module):
        real(functions[module])
        return interpreter._LangPatchScope()

    def patch_lang(function):
        functions[function.__module__] = function
        return once(function.__module__)

    real, functions = interpreter._patch_lang, {}
    patch.setattr(interpreter, "_patch_lang", patch_lang)
