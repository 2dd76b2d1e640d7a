"""The arguments that commands in several files take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DATA_HELP = "Text, JSON, CSV or Parquet files, or folders of them."

Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, a model folder, a hub id or a GGUF file.")]
OptionalData = Annotated[
    list[Path] | None, Argument(metavar="DATA", help=f"{DATA_HELP} Without any, Python's standard library.")
]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the results.")]
Seed = Annotated[int | None, Option(metavar="S", help="The same seed gives the same result.")]
Dtype = Annotated[str | None, Option(metavar="T", help="float32, bfloat16 or float16. By default, as stored.")]
Quantize = Annotated[str | None, Option(metavar="Q", help="int8 or int4: quantise the weights while loading them.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1, ...")]
Column = Annotated[str | None, Option(metavar="NAME", help="The column of DATA that holds its text or messages.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
