# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["h5py>=3.12", "numpy>=1.26", "scipy>=1.13", "torch>=2.12", "transformers>=5.17"]
# ///

# %% [markdown]
# # Save sparse int8 weights as CSR in HDF5
#
#     python sparse_hdf5.py MODEL OUT
#
# A pruned model's zeros take four bytes each in an ordinary checkpoint. This rounds every matrix to int8, and stores
# only the nonzeros of the sparse ones, as compressed sparse rows (CSR). It follows the idea of Hugging Face's "Saving
# PruneBERT". Loading gives a dense float model again, so only the file is smaller. `prune_movement.py` makes a model
# to try. With no arguments, the smallest 90% of the weights in DistilBERT's encoder are set to zero. That shows the
# size, but without retraining it ruins the accuracy.

# %%
import argparse
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

TEXTS = ["It is a wonderful film.", "The plot is dull, and the cast can't save it.", "Not bad at all."]


# %%
def save(state: dict[str, Tensor], path: Path) -> None:
    """Each matrix becomes a group, with a scale for each row. Other tensors are stored as they are."""
    with h5py.File(path, "w") as file:
        for name, tensor in state.items():
            array = tensor.numpy(force=True)
            if array.ndim != 2 or array.dtype.kind != "f":
                file[name] = array
                continue
            scale = np.maximum(np.abs(array).max(1, keepdims=True), 1e-12) / 127
            codes = np.round(array / scale).astype(np.int8)
            parts = {"codes": codes}
            if np.count_nonzero(codes) < codes.size / 3:  # a nonzero takes one byte, and its column takes two
                csr = csr_array(codes)
                columns = csr.indices.astype(np.min_scalar_type(codes.shape[1]))
                parts = {"data": csr.data, "indices": columns, "indptr": csr.indptr}
            group = file.create_group(name)
            group.attrs["shape"], group["scale"] = codes.shape, scale
            for part, values in parts.items():  # shuffle puts the columns' high bytes together, where gzip finds runs
                group.create_dataset(part, data=values, compression="gzip", shuffle=True, fletcher32=True)


def load(path: Path) -> dict[str, Tensor]:
    """A state dict for `model.load_state_dict`."""
    state = {}
    with h5py.File(path) as file:
        for name, item in file.items():
            if isinstance(item, h5py.Dataset):
                array = item[()]
            elif "codes" in item:
                array = item["codes"][:] * item["scale"][:]
            else:
                csr = csr_array((item["data"][:], item["indices"][:], item["indptr"][:]), tuple(item.attrs["shape"]))
                csr.check_format()  # SciPy would otherwise trust the indices
                array = csr.toarray() * item["scale"][:]
            state[name] = torch.as_tensor(array)
    return state


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Save sparse int8 weights as CSR in HDF5.")
    parser.add_argument("model", nargs="?", help="a pruned classifier")
    parser.add_argument("out", nargs="?", default="out/sparse_hdf5", type=Path)
    args = parser.parse_args(argv)
    if (args.out / "model.safetensors").exists():
        parser.error(f"{args.out} holds a model, whose config would be replaced. Choose another OUT.")
    name = args.model or "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, info = AutoModelForSequenceClassification.from_pretrained(name, **options)
    if info["missing_keys"]:
        parser.error(f"{name} is not a trained classifier. Fine-tune it first.")
    model.requires_grad_(False)
    weights = [layer.weight for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]
    for weight in [] if args.model else weights:
        weight[weight.abs() <= weight.abs().flatten().kthvalue(round(0.9 * weight.numel())).values] = 0
    tokenizer.save_pretrained(args.out)
    model.config.save_pretrained(args.out)

    save(model.state_dict(), path := args.out / "sparse.h5")
    loaded = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(args.out), dtype=torch.float32)
    loaded.eval().requires_grad_(False).load_state_dict(load(path))

    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    before, after = model(**batch).logits, loaded(**batch).logits
    zeros, error = (
        torch.cat([x.flatten() == 0 for x in weights]).float().mean(),
        (after - before).norm() / before.norm(),
    )
    print(
        f"Before: {4 * model.num_parameters() / 1e6:.1f} MB, with zeros in {zeros:.1%} of the linear layers' weights."
    )
    print(f"After: {path.stat().st_size / 1e6:.1f} MB, and a logit error of {error:.1%}.")
    for (name, old), new in zip(model.named_parameters(), loaded.parameters(), strict=True):
        if new[old == 0].any() or not (new - old).abs().max() <= old.abs().max() / 253:
            sys.exit(f"{name} came back more than half a step away. Check that its weights are finite.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
