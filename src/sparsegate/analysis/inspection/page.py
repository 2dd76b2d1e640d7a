"""An inspection as one HTML file. The figures are made here, and the page's script only draws them."""

import base64
import hashlib
import os
import shutil
from dataclasses import asdict, astuple
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from sparsegate.analysis.inspection.results import MIN_COUNT, Inspection, Layer, Repeats, TokenCount
from sparsegate.analysis.inspection.vocabulary import visible

_SIGNATURE = "<!DOCTYPE html>\n<!-- A page of sparsegate inspect, which may replace it. -->\n"
_PAIRED_EXPERTS = 32
_FIGURES = (*Repeats.__dataclass_fields__, "halves_distance")
_LAYER_FIGURES = (*_FIGURES, "domain_distance", "max_vio", "entropy", "dead_experts", "experts_per_token", "unrouted")


def is_page(file: Path) -> bool:
    with file.open(encoding="latin-1") as handle:
        return handle.read(len(_SIGNATURE)) == _SIGNATURE


def check_page(out: str | os.PathLike[str]) -> None:
    """Refuse a path at which `write_page` would fail, or would replace anything but an earlier page."""
    file = Path(out)
    if file.exists() and not file.is_file():
        raise FileExistsError(f"{file} is a folder or a device; name a file, such as report.html.")
    if file.exists() and file.stat().st_size and not is_page(file):
        raise FileExistsError(f"{file} exists and is not a page that inspect wrote; choose another name.")
    folder = next(parent for parent in Path(os.path.realpath(file)).parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PermissionError(f"{folder} is not a folder that you can write in; choose another place for {file.name}.")


def write_page(inspection: Inspection, out: str | os.PathLike[str]) -> None:
    """Write the page. A failure leaves any earlier page as it was."""
    text, file = render(inspection), Path(os.path.realpath(out))
    check_page(out)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".sparsegate-", dir=file.parent) as scratch:
            with (new := Path(scratch, file.name)).open("wb") as handle:
                handle.write(text.encode(errors="backslashreplace"))
                handle.flush()
                os.fsync(handle.fileno())
            if file.exists():
                shutil.copymode(file, new)
            new.replace(file)
    except OSError as error:
        raise OSError(f"Could not write {out}: {error}") from error


def render(inspection: Inspection) -> str:
    script = _asset("parts.js") + _asset("sections.js")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"share": lambda share: "-" if share is None else f"{share:.1%}", "visible": visible}
    return _SIGNATURE + environment.from_string(_asset("page.html")).render(
        result=inspection,
        data=_data(inspection),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")


def _data(inspection: Inspection) -> dict[str, Any]:
    words: dict[str, int] = {}
    layers = [_layer_data(layer, words) for layer in inspection.layers]
    return {
        "tokens": inspection.tokens,
        "domains": [
            {"name": visible(name), "tokens": tokens, **vars(inspection.excerpts[name])}
            for name, tokens in inspection.domains.items()
        ],
        "positions": list(inspection.positions.items()),
        "kinds": list(inspection.kinds.items()),
        "words": [visible(word) for word in words],
        "layers": layers,
    }


def _layer_data(layer: Layer, words: dict[str, int]) -> dict[str, Any]:
    """`words` numbers the tokens' texts, so that each is stored once."""

    def taken(experts: list[list[TokenCount]]) -> list[list[tuple[int, int, int]]]:
        return [
            [(words.setdefault(each.text, len(words)), each.count, round(100 * each.share)) for each in tokens]
            for tokens in experts
        ]

    shares = layer.co_activation
    strongest = shares.max(1) * (np.array(layer.counts) >= MIN_COUNT)
    paired = np.sort(np.argsort(-strongest, kind="stable")[:_PAIRED_EXPERTS])
    return {
        "name": layer.name,
        **_figures(layer, _LAYER_FIGURES),
        "counts": layer.counts,
        "domains": [
            {
                **_figures(domain, _FIGURES),
                "halves": _packed(domain.halves),
                "distances": [_rounded(domain.distances.get(name, domain.halves_distance)) for name in layer.domains],
            }
            for domain in layer.domains.values()
        ],
        "positions": _packed(list(layer.use_by_position.values())),
        "kinds": _packed(list(layer.use_by_kind.values())),
        "top_tokens": taken(layer.top_tokens),
        "loyal_tokens": taken(layer.loyal_tokens),
        "paired": paired.tolist(),
        "co_activation": _packed(shares[np.ix_(paired, paired)]),
        "top_pairs": [astuple(pair) for pair in layer.top_pairs],
        "saturation": layer.saturation and asdict(layer.saturation),
    }


def _figures(record: Repeats, names: tuple[str, ...]) -> dict[str, float | None]:
    return {name: _rounded(getattr(record, name)) for name in names}


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 4)


def _packed(shares: Any) -> list[list[int]]:
    """Rows of shares in ten-thousandths."""
    return np.rint(np.asarray(shares) * 10_000).astype(int).tolist()
