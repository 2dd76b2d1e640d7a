"""A stored model, read into our decoder."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.checkpoints import hub, names
from sparsegate.checkpoints.families import UnsupportedError, read_config
from sparsegate.checkpoints.limits import read_stated
from sparsegate.checkpoints.precision import Precision, is_matrix, stated_dtype
from sparsegate.checkpoints.tensors import Form, Stored, stored_tensors
from sparsegate.kernels.quantization import BITS, DTYPES, STEP
from sparsegate.models import Decoder, DecoderConfig, Tokenizer
from sparsegate.models.storage import ADAPTER_FILE, CONFIG_FILE, read_description
from sparsegate.models.tokenizer import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from sparsegate.models.weights import check_weights, without_weights

log = logging.getLogger(__name__)

_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}


class _Weight(NamedTuple):
    form: Form
    parts: list[Stored]


class Checkpoint:
    """A model folder of ours, or a checkpoint of a family that our decoder holds, here or on the hub.

    Making one reads the description alone. Any step raises `UnsupportedError` if the decoder cannot hold the model.

    Attributes:
        is_ours: whether it is in our own format.
    """

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, hub.fetch_description(name)
        if (self._folder / ADAPTER_FILE).is_file():
            raise UnsupportedError("it is an adapter of PEFT")
        stated = read_stated(self._folder / CONFIG_FILE)
        self.is_ours = "format_version" in stated
        self._stated_dtype = stated_dtype(stated)
        if self.is_ours:
            self.config = read_description(self._folder / CONFIG_FILE, DecoderConfig)
        else:
            self.config = read_config(stated).model_copy(update={"transformers_config": stated})
            if (self._folder / TOKENIZER_CONFIG_FILE).exists() and not (self._folder / TOKENIZER_FILE).exists():
                raise UnsupportedError(f"its tokenizer has no {TOKENIZER_FILE}")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        tokenizer = Tokenizer.load(self._folder) if (self._folder / TOKENIZER_FILE).exists() else None
        if not self.is_ours and tokenizer and tokenizer.vocab_size > self.config.vocab_size:
            raise UnsupportedError("its tokenizer has more tokens than its embedding")
        return tokenizer

    def load(self, precision: Precision) -> Decoder:
        """Build the decoder a tensor at a time. A weight that is stored as it is wanted stays memory-mapped."""
        if not self.is_ours and not hub.has_weights(self._folder):  # refuse before a long download
            expected = {name: Form(shape, self._stated_dtype) for name, shape in self._shapes.items()}
            precision.check_fits(self.name, self.config, expected)
        forms = self.forms(precision)
        precision.check_fits(self.name, self.config, self._stored_forms)
        tokenizer = self.tokenizer
        weights = {name: self._tensor(name, form, precision.device) for name, form in forms.items()}
        return Decoder.of_weights(self.config, weights, tokenizer, self.name)

    def forms(self, precision: Precision) -> dict[str, Form]:
        """The shape and dtype of each of the decoder's weights."""
        stored = self._stored_forms
        forms = precision.forms(self.config, stored)
        left = [name for name, form in forms.items() if is_matrix(name) and form.dtype not in BITS]
        if precision.quantize and left:
            log.warning(
                "%d matrices, such as %s, are not a multiple of %d wide and stay unquantised.", len(left), left[0], STEP
            )
        return forms

    def pieces(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """Consecutive pieces of a weight, in the dtype that `forms` gave it."""
        for part in self._weights[name].parts:
            piece = part.read()
            if dtype in BITS and piece.is_floating_point():
                try:
                    piece = functional.quantize(piece, _KINDS[dtype])
                except ValueError as error:
                    raise ValueError(f"In {name} of {self.name}, {error}") from error
            yield piece.to(dtype)

    def _tensor(self, name: str, form: Form, device: torch.device) -> Tensor:
        stored, parts = self._weights[name]
        if len(parts) == 1:
            whole = parts[0].map() if stored == form else next(self.pieces(name, form.dtype))
            return whole.view(form.shape).to(device)
        whole = torch.empty(form.shape, dtype=form.dtype, device=device)
        rest = whole.view(-1)
        for piece in self.pieces(name, form.dtype):
            rest[: piece.numel()] = piece.flatten()
            rest = rest[piece.numel() :]
        return whole

    @property
    def _stored_forms(self) -> dict[str, Form]:
        return {name: weight.form for name, weight in self._weights.items()}

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self._outline().state_dict().items()}

    def _outline(self) -> Decoder:
        with without_weights():
            return Decoder(self.config)

    @cached_property
    def _weights(self) -> dict[str, _Weight]:
        hub.fetch_weights(self.name, self._folder)
        stored = stored_tensors(self._folder)
        return self._our_weights(stored) if self.is_ours else self._their_weights(stored)

    def _our_weights(self, stored: dict[str, Stored]) -> dict[str, _Weight]:
        forms = {name: Form(each.shape, each.dtype) for name, each in stored.items() if each.dtype}
        outlines = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in forms.items()}
        check_weights(self._outline(), outlines, f"The model.safetensors of {self.name}")
        return {name: _Weight(form, [stored[name]]) for name, form in forms.items()}

    def _their_weights(self, stored: dict[str, Stored]) -> dict[str, _Weight]:
        if self.config.tie_embeddings and names.HEAD in stored and names.EMBEDDING in stored:
            if torch.equal(stored[names.HEAD].read(), stored[names.EMBEDDING].read()):
                del stored[names.HEAD]
            else:  # as transformers does
                self.config = self.config.model_copy(update={"tie_embeddings": False})
        weights = {name: self._take(name, shape, stored) for name, shape in self._shapes.items()}
        # Old files hold the rotary frequencies, and a shared expert of width 0 leaves its gate.
        spare = ("rotary_emb.inv_freq", "shared_expert_gate.weight")
        if unused := [name for name, each in stored.items() if all(each.shape) and not name.endswith(spare)]:
            raise UnsupportedError(f"it has a weight, {unused[0]}, that the decoder has no place for")
        return weights

    def _take(self, name: str, shape: tuple[int, ...], stored: dict[str, Stored]) -> _Weight:
        """Remove from `stored` the tensors of one weight, in whichever layout it has them."""
        first = {layout: next(names.parts(name, shape, self.config, layout))[0] for layout in names.layouts(name)}
        layout = next((layout for layout in first if first[layout] in stored), names.USUAL)
        parts, dtype = list[Stored](), torch.bfloat16
        for theirs, wanted in names.parts(name, shape, self.config, layout):
            if (part := stored.pop(theirs, None)) is None:
                raise ValueError(f"{self.name} lacks {theirs}; give a whole checkpoint of a causal language model.")
            if not (part.dtype and part.dtype.is_floating_point):
                raise UnsupportedError(f"its {theirs} is not in 16, 32 or 64-bit floats")
            if part.shape != wanted:
                raise ValueError(
                    f"{theirs} of {self.name} has shape {list(part.shape)}, but its {CONFIG_FILE} implies "
                    f"{list(wanted)}; give the weights and the config of one model."
                )
            dtype = torch.promote_types(dtype, part.dtype) if parts else part.dtype
            parts.append(part)
        return _Weight(Form(shape, dtype), parts)
