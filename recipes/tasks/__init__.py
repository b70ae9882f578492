"""One file a task: how to encode rows, decode outputs and score them. A task knows nothing of back ends."""

from recipes.tasks.base import Metric, Task
from recipes.tasks.classification import Classification, ClassTask
from recipes.tasks.detection import TASKS, check_task_name, find_task, trainable_task
from recipes.tasks.embedding import Embedding
from recipes.tasks.multi_label import MultiLabel
from recipes.tasks.question_answering import QuestionAnswering
from recipes.tasks.regression import Regression
from recipes.tasks.reranking import Reranking
from recipes.tasks.token_classification import TokenClassification
from recipes.tasks.windows import WindowedTask

__all__ = [
    "TASKS",
    "ClassTask",
    "Classification",
    "Embedding",
    "Metric",
    "MultiLabel",
    "QuestionAnswering",
    "Regression",
    "Reranking",
    "Task",
    "TokenClassification",
    "WindowedTask",
    "check_task_name",
    "find_task",
    "trainable_task",
]
