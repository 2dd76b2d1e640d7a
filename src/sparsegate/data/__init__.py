"""Users' data on its way to a model: files, rows, documents, tokens, windows and batches."""

from sparsegate.data.batching import Batch, Tokens, batches, total_loss
from sparsegate.data.corpus import Corpus
from sparsegate.data.documents import read_documents
from sparsegate.data.files import Paths, as_paths, check_paths, find_files, standard_library, without_copies
from sparsegate.data.tokens import Encoder, train_tokenizer
from sparsegate.data.windows import MAX_CONTEXT, Windows, check_windows, choose_context, read_windows

__all__ = [
    "MAX_CONTEXT",
    "Batch",
    "Corpus",
    "Encoder",
    "Paths",
    "Tokens",
    "Windows",
    "as_paths",
    "batches",
    "check_paths",
    "check_windows",
    "choose_context",
    "find_files",
    "read_documents",
    "read_windows",
    "standard_library",
    "total_loss",
    "train_tokenizer",
    "without_copies",
]
