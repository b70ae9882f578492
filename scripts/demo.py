"""``make demo``: compress DistilBERT SST-2 into out/demo, and print the report."""

from datasets import DatasetDict, concatenate_datasets

import recipes
from recipes.data import load_data_or_sample

if __name__ == "__main__":
    try:
        data = load_data_or_sample("sst2")
        # To rule out a drop of one point takes 300 rows. The model has seen none of the sample, so any may be held out.
        if len(data["validation"]) < 300:
            rows = concatenate_datasets([data["train"], data["validation"]])
            data = DatasetDict(train=rows.take(100), validation=rows.skip(100))
        report = recipes.compress("distilbert/distilbert-base-uncased-finetuned-sst-2-english", data, out="out/demo")
    except recipes.InputError as error:
        raise SystemExit(f"error: {error}") from None
    print(report)
    if report.files:
        print("\nout/demo/README.md shows how to run the model.")
