"""The ``recipes`` command. Exit status: 0 done, 1 failed, 2 bad input, 3 promise not kept, 130 interrupted."""

from __future__ import annotations

import argparse
import io
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import recipes
from recipes.errors import AccuracyWarning, InputError, printable


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows redirects in a code page, which may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    known, stray = _parser().parse_known_args(argv)
    if stray:
        return _fail(f"unrecognized arguments: {' '.join(stray)}. See `recipes {known.command} --help`.", 2)
    options = vars(known)
    command, as_json, strict = options.pop("command"), options.pop("json", False), options.pop("strict", False)
    require_shown = options.pop("require_shown", False)
    if require_shown and command == "evaluate" and "baseline" not in options:
        return _fail("--require-shown is about the drop from another model. Pass --baseline too.", 2)
    if len(options.get("label") or ()) == 1:
        (options["label"],) = options["label"]
    if options.get("trim_vocabulary") == []:
        options["trim_vocabulary"] = True
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cleans up too
    try:
        if command == "quantize-checkpoint":
            print(_quantize_checkpoint(**options))
            return 0
        if command == "export":
            print(_export(**options))
            return 0
        if command == "demo":
            return _demo(**options)
        if command == "notebooks":
            print(_notebooks(Path(options["folder"]).expanduser()))
            return 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AccuracyWarning)  # the report says it
            report = getattr(recipes, command)(**options)
    except InputError as error:
        return _fail(str(error), 2)
    except OSError as error:
        return _fail(f"{error}. Check the free space and permissions, then run the same command again.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted. Nothing was left half-written; run the same command to go on.", 130)
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    print(report.to_json() if as_json else report)
    if report.files:
        print(f"Wrote {printable(options['out'])}; its README.md shows how to run the model.", file=sys.stderr)
    if report.verdict in ("unclear", "missed"):
        print(f"recipes: warning: the verdict on max_drop is {report.verdict}.", file=sys.stderr)
    if require_shown and not report.shown:
        return _fail("the drop is not shown to be within max_drop, which --require-shown asks for.", 3)
    withheld = command == "compress" and not report.files  # out still holds an earlier model, so this is no success
    return 3 if report.verdict == "missed" or withheld or (strict and report.verdict == "unclear") else 0


def _demo(out: str, port: int = 8000, export: str | None = None) -> int:
    from recipes import demo

    if export is not None:
        print(f"Wrote {printable(str(demo.export_page(out, export)))}. Copy that folder to any static host.")
        return 0
    with demo.serve(out, port) as address, suppress(KeyboardInterrupt):
        print(f"Open {address} in a browser. Press Ctrl-C to stop.", flush=True)
        while True:
            time.sleep(60)
    return 0


def _export(model: str, out: str, tokenizer: Any = None, target: str = "compatible") -> str:
    from recipes.measure.loading import model_file
    from recipes.measure.sizes import gzipped_size

    source, path = model_file(model), Path(out).expanduser()
    if source is None or source.suffix.lower() == ".onnx":
        raise InputError(f"{model} is not an HDF5 file. Pass the path of one, such as out/model.h5 or out/pruned.h5.")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out is {out}. Pass the name of a file that ends in .onnx.")
    tokenizer = tokenizer or (source.parent if any(source.parent.glob("tokenizer*.json")) else None)
    recipes.export_onnx(recipes.load(source), path, int8=True, tokenizer=tokenizer, target=target, packed=True)
    return f"Wrote {printable(str(path))}: {path.stat().st_size:,} bytes, and {gzipped_size(path):,} gzipped"


def _notebooks(folder: Path) -> str:
    from recipes.lessons import copy_notebooks

    written, kept = copy_notebooks(folder)
    lines = [f"Kept your {name}, which differs from this release's. Move it away to get that one." for name in kept]
    lines.append(f"Files written to {folder}: {len(written)}. Start with notebook 00.")
    lines.append("Run `jupyter lab` there. It comes with the extra `notebooks`.")
    return "\n".join([*lines, "Notebook 03 needs a second environment: see docs/qat.md in that folder."])


def _quantize_checkpoint(
    logdir: str, checkpoint: str = "best", out_dir: str | None = None, out_model: str | None = None, **options: Any
) -> str:
    from torch import nn

    from recipes import checkpoints

    if "qconfig_spec" in options:  # a word is a class of torch.nn if there is one, and otherwise a layer's name
        classes = {name: value for name, value in vars(nn).items() if isinstance(value, type)}
        options["qconfig_spec"] = {classes.get(word, word) for word in options["qconfig_spec"]}
    source = checkpoints.find_checkpoint(logdir, checkpoint, trust_code=options.get("trust_code", False))
    name = source.name if Path(logdir).expanduser().is_file() else checkpoint
    path = checkpoints.destination(logdir, name, out_dir, out_model)
    model = checkpoints.quantize_model_from_checkpoint(logdir, checkpoint, **options)
    checkpoints.save_quantized_model(model, out_model=path)
    before, after = sum(file.stat().st_size for file in checkpoints.weight_files(source)), path.stat().st_size
    return f"Read  {source}: {before:,} bytes\nWrote {path}: {after:,} bytes ({after / before:.0%} of that)"


def _fail(message: str, status: int) -> int:
    print(f"recipes: error: {printable(message)}", file=sys.stderr)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"recipes: error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    """A flag that isn't given isn't passed on, so the defaults are those of the Python functions."""
    parser = _Parser(prog="recipes", description=(recipes.__doc__ or "").partition("\n")[0], epilog=__doc__)
    parser.add_argument("--version", action="version", version=recipes.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def bare_command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )

    def command(name: str, purpose: str, model: str) -> argparse.ArgumentParser:
        sub = bare_command(name, purpose)
        sub.add_argument("model", metavar="MODEL", help=model)
        sub.add_argument("--data", required=True, help="a file, a folder, a hub name, a GLUE task, squad or sample")
        return sub

    compress = command("compress", "Write a faster or smaller model, and report on it.", "a hub name or a folder")
    compress.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    compress.add_argument("--goal", help="int8 (the default); speed, the fastest model; or size, the smallest file")
    compress.add_argument("--max-mb", type=float, metavar="MB", help="with --goal size: the best model under this size")
    add = compress.add_argument_group("with --goal speed").add_argument
    add("--max-ms", type=float, metavar="MS", help="the best model within this mean time for a call")
    add("--cascade", action=argparse.BooleanOptionalAction, help="let cheaper stages answer easy rows (default: yes)")
    add("--student", metavar="MODEL", help="a small pretrained encoder to start from")
    add("--point", type=int, metavar="N", help="repeat a finished command with this, to write that point of its curve")
    compress.add_argument(
        "--target", help="compatible (the default), for every tool; onnxruntime; or standard, for other runtimes"
    )
    compress.add_argument(
        "--trim-vocabulary",
        nargs="*",
        metavar="SCRIPT",
        help="keep only the tokens that the training text needs, and all those of any scripts named, such as Latin",
    )
    compress.add_argument("--minutes", type=float, help="an upper limit on the run (default: 30)")
    compress.add_argument("--eval-data", metavar="DATA", help="the held-out rows (default: the validation split)")
    compress.add_argument(
        "--batch-invariant",
        action=argparse.BooleanOptionalAction,
        help="make each result independent of its batch; slower (default: for an embedder)",
    )
    evaluate = command("evaluate", "Score and time a model.", "a hub name, a folder, or an .onnx or .h5 file")
    evaluate.add_argument("--baseline", metavar="MODEL", help="a model to compare with, for a verdict")
    for sub in (compress, evaluate):
        add = sub.add_argument
        add("--max-drop", type=float, help="the loss allowed in the main metric (default: 0.01, one point)")
        add("--metric", metavar="NAME", help="what --max-drop guards, such as f1_macro (default: the task's own)")
        add("--threshold", type=float, metavar="P", help="report coverage and precision at this probability")
        add("--show-changed", type=int, nargs="?", const=10, metavar="N", help="list rows whose prediction changed")
        add("--task", help="such as multi-label, embedding or reranking (default: what the checkpoint was saved for)")
        add("--revision", help="the branch, tag or commit of a hub model (default: main)")
        add("--base-model", metavar="MODEL", help="for an adapter, the model that it was trained on")
        add("--trust-code", action="store_true", help="run the checkpoint's Python code, and unpickle a SetFit head")
        add("--tokenizer", help="a hub name or a folder (default: the model's own)")
        add("--label-names", nargs="+", metavar="NAME", help="the data's names for the model's classes, in its order")
        add("--eval-rows", type=int, metavar="N", help="measure on a seeded sample of at most N rows")
        add(
            "--max-length",
            type=int,
            metavar="N",
            help="cut texts at N tokens (default: the model's limit; 384 for squad)",
        )
        add("--batch-size", type=int, metavar="N", help="rows in each call, as you will serve them (default: 1)")
        add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
        add("--seed", type=int, metavar="N", help="for choosing rows (default: 0)")
        add("--json", action="store_true", help="print the report as JSON")
        add("--strict", action="store_true", help="exit with 3 on the verdict 'unclear' too, not only on 'missed'")
        add(
            "--require-shown", action="store_true", help="exit with 3 unless the whole 95%% interval is within max-drop"
        )
        _add_reading(sub.add_argument_group("reading your own data").add_argument)

    add = bare_command(
        "quantize-checkpoint", "Write a training checkpoint's model, dynamically quantized."
    ).add_argument
    add("logdir", metavar="LOGDIR", help="a Trainer output folder or a Catalyst log folder")
    add("--checkpoint", "-c", metavar="NAME", help="such as last or checkpoint-500 (default: best)")
    add("--stage", help="the Catalyst stage whose model_params apply (default: the first)")
    add(
        "--qconfig-spec",
        nargs="+",
        metavar="LAYER",
        help="classes of torch.nn and names of layers, such as Embedding bert.encoder (default: Linear and recurrent)",
    )
    add("--dtype", help="qint8 or float16 (default: qint8)")
    add("--backend", help="the quantized engine, such as x86 or qnnpack (default: one that suits this CPU)")
    add("--trust-code", action="store_true", help="run the folder's Python code and open its pickled objects")
    add("--out-dir", metavar="DIR", help="where NAME_quantized.pth goes (default: LOGDIR/quantized)")
    add("--out-model", metavar="FILE", help="the file to write, in place of that")

    add = bare_command("export", "Write an HDF5 model file as a packed int8 ONNX graph.").add_argument
    add("model", metavar="MODEL", help="a model.h5 or pruned.h5")
    add("--out", required=True, metavar="FILE", help="the .onnx file to write")
    add("--tokenizer", help="a hub name or a folder, which decides the graph's inputs (default: the one beside MODEL)")
    add("--target", help="compatible (the default), onnxruntime or standard, as for compress")

    add = bare_command("demo", "Serve a page, on this machine only, that runs a model in the browser.").add_argument
    add("out", metavar="OUT", help="a folder that compress wrote")
    add("--port", type=int, metavar="N", help="default: 8000; 0 takes any free port")
    add("--export", metavar="DIR", help="write the page and the model to a folder for a static host, and don't serve")

    notebooks = bare_command("notebooks", "Copy the lessons, cookbook and manual to a folder, overwriting nothing.")
    notebooks.add_argument("folder", metavar="DIR", help="the folder to copy them to")
    return parser


def _add_reading(add: Callable[..., Any]) -> None:
    add("--text", metavar="COLUMN", help="the texts or queries, by name or by number from 1 (default: a usual name)")
    add("--text-pair", metavar="COLUMN", help="the second texts, contexts or passages")
    add("--label", nargs="+", metavar="COLUMN", help="the labels, or several 0/1 columns with one for each class")
    add("--no-labels", dest="label", action="store_const", const=False, help="leave out any labels that the rows have")
    add("--encoding", help="such as cp1250 (default: detected, like the rest)")
    add("--delimiter", help="one character, or tab")
    add("--decimal", help="the decimal mark: . or ,")
    add("--header", type=int, metavar="LINE", help="the line with the column names, or 0 for none")
    add("--quoting", help="standard, or none if quote marks are plain text")
    add("--sheet", help="a workbook's sheet, by name or by number from 1")
