"""A stored model, read into our decoder."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial, reduce
from pathlib import Path

import torch
from torch import Tensor

from sparsegate import functional
from sparsegate.checkpoints.families import UnsupportedError, family_of
from sparsegate.checkpoints.precision import Precision, is_matrix, note_unquantized, stated_dtype
from sparsegate.checkpoints.source import Source
from sparsegate.models import Decoder, DecoderConfig, Tokenizer
from sparsegate.models.storage import CONFIG_FILE, read_description
from sparsegate.models.tensors import LazyTensor, TensorSpec
from sparsegate.models.tokenizer_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TokenizerFiles, foreign_class
from sparsegate.models.weights import check_weights, without_weights


class Checkpoint:
    """A folder of ours, a GGUF file or a checkpoint of a family that our decoder holds, under the decoder's names.

    Making one reads the config alone. Any step raises `UnsupportedError` if the decoder cannot hold the model.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        if source.is_adapter:
            raise UnsupportedError("it is an adapter of PEFT")
        if source.gguf:
            self.config = source.gguf.config
        elif source.is_ours:
            self.config = read_description(source.config_file, DecoderConfig)
        else:
            self.family = family_of(source.config)
            self.config = self.family.read_config(source.config).model_copy(
                update={"transformers_config": source.config}
            )
            self._check_tokenizer(source.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.source.gguf.tokenizer if self.source.gguf else self._read_tokenizer(self.source.folder)

    def weights(self, precision: Precision | None = None) -> dict[str, LazyTensor]:
        """The decoder's weights. Call this before reading `config`, which the stored tensors may correct."""
        precision, stored = precision or Precision(), self._stored
        specs = precision.specs(self.config, {name: weight.spec for name, weight in stored.items()})
        if precision.quantize:
            note_unquantized({name: spec.format for name, spec in specs.items() if is_matrix(name)})
        changed = {name: spec for name, spec in specs.items() if spec != stored[name].spec}
        return stored | {
            name: stored[name].convert(spec, partial(self._convert, name, spec)) for name, spec in changed.items()
        }

    def load(self, precision: Precision, *, map_experts: bool = False) -> Decoder:
        """Build the decoder. Nothing that later happens to its files can change it.

        Args:
            map_experts: leave routed experts in their file, for a caller that is about to copy its shard of them.
        """
        if self.source.gguf:  # refuse before a long download
            precision.check_fits(self.name, self.config, self.source.gguf.specs)
        elif not self.source.is_ours and not self.source.has_weights:
            dtype = stated_dtype(self.source.config)
            expected = {name: TensorSpec(shape, dtype) for name, shape in self._shapes().items()}
            precision.check_fits(self.name, self.config, expected)
        weights = self.weights(precision)
        precision.check_fits(self.name, self.config, {name: weight.spec for name, weight in self._stored.items()})
        tokenizer = self.tokenizer

        def read(name: str) -> Tensor:
            if precision.device.type != "cpu":
                return weights[name].read().to(precision.device)
            return weights[name].map(guarded=not (map_experts and ".experts." in name))

        # A conversion uses all of torch's threads by itself, and the way to a GPU holds one tensor at a time.
        plain = [name for name, weight in weights.items() if weight.extents and precision.device.type == "cpu"]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            tensors = dict(zip(plain, pool.map(read, plain), strict=True))
        tensors |= {name: read(name) for name in weights if name not in tensors}
        return Decoder.of_weights(self.config, tensors, tokenizer, self.name)

    def _check_tokenizer(self, folder: Path) -> None:
        if (folder / TOKENIZER_CONFIG_FILE).exists() and not (folder / TOKENIZER_FILE).exists():
            raise UnsupportedError(f"its tokenizer has no {TOKENIZER_FILE}")
        if name := foreign_class(TokenizerFiles.read(folder), self.source.config):
            raise UnsupportedError(f"its tokenizer is a {name:.60}, which may split text in its own way")

    def _read_tokenizer(self, folder: Path) -> Tokenizer | None:
        if not (folder / TOKENIZER_FILE).exists():
            return None
        tokenizer = Tokenizer.load(folder, model_config=self.source.config)
        if not self.source.is_ours and tokenizer.vocab_size > self.config.vocab_size:
            raise UnsupportedError("its tokenizer has more tokens than its embedding")
        return tokenizer

    def _convert(self, name: str, spec: TensorSpec, piece: Tensor) -> Tensor:
        try:
            return functional.quantize(piece, spec.format.name) if spec.format else piece.to(spec.dtype)
        except ValueError as error:
            raise ValueError(f"In {name} of {self.name}, {error}") from error

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self._meta_model().state_dict().items()}

    def _meta_model(self) -> Decoder:
        with without_weights():
            return Decoder(self.config)

    @cached_property
    def _stored(self) -> dict[str, LazyTensor]:
        tensors = self.source.tensors()
        if not self.source.is_ours:
            used = [name for name in tensors if not name.startswith(self.family.unused)]
            return self._renamed({self.family.renamed(name): tensors[name] for name in used})
        meta = {name: tensor.spec.meta() for name, tensor in tensors.items()}
        check_weights(self._meta_model(), meta, f"The model.safetensors of {self.name}")
        return tensors

    def _renamed(self, theirs: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        (head,), (embedding,) = self.family.layouts("head")[0], self.family.layouts("embedding")[0]
        if self.config.tie_embeddings and head in theirs:
            if torch.equal(theirs[head].read(), theirs.setdefault(embedding, theirs[head]).read()):
                del theirs[head]
            else:  # as transformers does
                self.config = self.config.model_copy(update={"tie_embeddings": False})
        weights = {name: self._take(name, shape, theirs) for name, shape in self._shapes().items()}
        # Old files hold the rotary frequencies, and a shared expert of width 0 leaves its gate.
        spare = ("rotary_emb.inv_freq", "shared_expert_gate.weight")
        if unused := [name for name, each in theirs.items() if each.spec.nbytes and not name.endswith(spare)]:
            raise UnsupportedError(f"it has a weight, {unused[0]}, that the decoder has no place for")
        return self.family.import_weights(weights, self.config)

    def _take(self, name: str, shape: tuple[int, ...], theirs: dict[str, LazyTensor]) -> LazyTensor:
        """Remove from `theirs` the tensors of one weight, in whichever layout it has them."""
        firsts = [names[0].format(e=0) for names in self.family.layouts(name)]
        layout = next((layout for layout, first in enumerate(firsts) if first in theirs), 0)
        parts = []
        for part_name, wanted in self.family.parts(name, shape, self.config, layout):
            if (part := theirs.pop(part_name, None)) is None:
                raise ValueError(f"{self.name} lacks {part_name}; give a whole checkpoint of a causal language model.")
            if not part.spec.dtype.is_floating_point or part.spec.dtype.itemsize == 1:
                raise UnsupportedError(f"its {part_name} is not in 16, 32 or 64-bit floats")
            if part.spec.shape != wanted:
                raise ValueError(
                    f"{part_name} of {self.name} has shape {list(part.spec.shape)}, but its {CONFIG_FILE} implies "
                    f"{list(wanted)}; give the weights and the config of one model."
                )
            parts.append(part)
        return LazyTensor.cat(
            parts, TensorSpec(shape, reduce(torch.promote_types, {part.spec.dtype for part in parts}))
        )
