"""Names and data sets in, a ``datasets.DatasetDict`` with the columns text, text_pair and label out."""

from recipes.data.loading import Data, data_name, load_data, load_data_or_sample
from recipes.data.splits import held_out_split, sample_rows

__all__ = ["Data", "data_name", "held_out_split", "load_data", "load_data_or_sample", "sample_rows"]
