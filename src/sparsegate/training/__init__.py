"""Training, fine-tuning, evaluation and comparison of language models."""

from sparsegate.data import Batch
from sparsegate.training.comparison import Comparison, compare
from sparsegate.training.evaluation import Evaluation, evaluate
from sparsegate.training.loop import Progress
from sparsegate.training.run import train
from sparsegate.training.saving import save_model
from sparsegate.training.settings import SIZES, Settings, read_settings
from sparsegate.training.step import TrainStep
from sparsegate.training.summary import RunResult

__all__ = [
    "SIZES",
    "Batch",
    "Comparison",
    "Evaluation",
    "Progress",
    "RunResult",
    "Settings",
    "TrainStep",
    "compare",
    "evaluate",
    "read_settings",
    "save_model",
    "train",
]
