import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from tiny import make_model

from recipes import InputError
from recipes.models import load_checkpoint
from recipes.models.tokenization import token_limit


@pytest.mark.parametrize(
    ("head", "changes", "message"),
    [
        ("MaskedLM", {}, r"no trained weights for .*classifier.*fine_tune"),
        ("MultipleChoice", {}, "is a BertForMultipleChoice"),
        ("CausalLM", {"is_decoder": True}, "has a decoder"),
        ("SequenceClassification", {"vocab_size": 100}, "has embeddings for 100"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_scores_is_refused(tmp_path, tokenizer, head, changes, message):
    make_model("bert", head, **changes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("config.json", "no config.json"), ("tokenizer*", "tokenizer"), ("*.safetensors", "Can't load the weights")],
)
def test_an_incomplete_folder_is_refused(trained, tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns(pattern)))


def test_a_decoder_is_refused_from_its_config_alone(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has a decoder"):
        load_checkpoint(tmp_path)


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="its own Python code"):
        load_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_loaded_model_needs_a_tokenizer(model):
    with pytest.raises(InputError, match="tokenizer="):
        load_checkpoint(model)


def test_half_precision_weights_load_as_float32(model, tokenizer, tmp_path):
    model.half().save_pretrained(tmp_path)
    assert load_checkpoint(tmp_path, tokenizer).model.dtype == torch.float32


def test_the_length_limit_allows_for_robertas_offset(tokenizer):
    config = transformers.RobertaConfig(max_position_embeddings=514, pad_token_id=1)
    assert token_limit(config, tokenizer) == 512
    with pytest.raises(InputError, match=r"max_length=513 .* from 5 to 512"):
        token_limit(config, tokenizer, 513)


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


def run_against(port, tmp_path, *arguments):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "recipes", *arguments, "--data", "sample"]
    return subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True, text=True)


def compress_from(port, tmp_path):
    done = run_against(port, tmp_path, "compress", "no/such-model", "--out", "out")
    assert done.returncode == 2 and not (tmp_path / "out").exists()
    (message,) = done.stderr.splitlines()
    return message


@pytest.mark.slow
def test_an_unknown_model_gets_one_message(tmp_path):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            assert "Check the spelling" in compress_from(hub.server_port, tmp_path)
        finally:
            hub.shutdown()


@pytest.mark.slow
def test_a_first_download_works_from_a_mirror_whose_404s_are_plain(trained, tmp_path):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = trained / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            if content:
                self.send_header("ETag", f'"{path.name.encode().hex()}"')
                self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Mirror) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            done = run_against(hub.server_port, tmp_path, "evaluate", "some/model")
        finally:
            hub.shutdown()
    assert done.returncode == 0 and "some/model on sample" in done.stdout, done.stderr


@pytest.mark.slow
def test_no_network_gets_one_message(tmp_path):
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        assert "can't be reached" in compress_from(deaf.getsockname()[1], tmp_path)


@pytest.mark.parametrize("new_head", [None, ["a", "b"]])
@pytest.mark.parametrize("layers", [1, 3])
def test_missing_or_surplus_encoder_weights_are_refused(model, tokenizer, tmp_path, layers, new_head):
    model.config.num_hidden_layers = layers
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="don't fit its config"):
        load_checkpoint(tmp_path, tokenizer, new_head=new_head)


def test_a_head_that_has_the_classes_keeps_its_order_for_further_training(trained):
    assert load_checkpoint(trained, new_head=["positive", "negative"]).model.config.id2label[0] == "NEGATIVE"
