"""Which files a model is in, going by their names."""

import re
from collections.abc import Iterable

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def split_names(name: str) -> list[str]:
    """The names of all the files of a model, given that of any."""
    if not (match := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, max(int(count), 1) + 1)]


def tagged_file(names: Iterable[str], tag: str, repo: str) -> str:
    """A file of the one model in a repository whose name ends in a tag such as "Q4_K_M", in either case."""
    # A multimodal model's projector is a GGUF file too.
    models = {_stem(name): name for name in sorted(names) if name.lower().endswith(".gguf") and "mmproj" not in name}
    ending = _stem(tag).lower()
    found = [stem for stem in models if stem.lower() == ending]
    found = found or [stem for stem in models if re.search(rf"[-._/]{re.escape(ending)}$", stem.lower())]
    shortest = min(found, key=len, default="")
    # Of model-Q4_K_M and model-UD-Q4_K_M, the first is meant.
    if found and all(stem.startswith(shortest[: -len(ending)]) for stem in found):
        return models[shortest]
    if not models:
        raise FileNotFoundError(f"{repo} has no GGUF files; give a repository that has, or leave out :{tag}.")
    raise FileNotFoundError(
        f"{repo} has {len(found) or 'no'} GGUF models whose names end in {tag}; "
        f"after the colon, give the end of one of these: {', '.join(found or models)}."
    )


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", _SPLIT.sub(r"\1", name), flags=re.IGNORECASE)
