"""Files, names and data sets in, a ``datasets.DatasetDict`` with the columns text, text_pair and label out."""

from recipes.data.loading import Data, load_data, load_data_or_sample
from recipes.data.readers import FILE_OPTIONS
from recipes.data.rows import data_name, data_notes
from recipes.data.splits import held_out_split, sample_queries, sample_rows

__all__ = [
    "FILE_OPTIONS",
    "Data",
    "data_name",
    "data_notes",
    "held_out_split",
    "load_data",
    "load_data_or_sample",
    "sample_queries",
    "sample_rows",
]
