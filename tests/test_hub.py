"""A hub that fails or is gone never makes a model lose a file, and a cached model doesn't wait for it."""

import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from tiny import make_model

from recipes import InputError
from recipes.models import load_checkpoint, sources
from recipes.models.sources import find_file

NAME, COMMIT = "some/model", "0" * 40


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def point(port):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        sources._answers.cache_clear()

    return point


@pytest.fixture
def cached(tmp_path, tokenizer):
    """The snapshot of a classifier, as transformers caches it from a mirror: with no marks of absence."""
    root = tmp_path / "hub" / "models--some--model"
    make_model("bert").save_pretrained(folder := root / "snapshots" / COMMIT)
    tokenizer.save_pretrained(folder)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    return folder


@pytest.fixture
def answer(point_at):
    """Start a hub that gives this status to every request."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(self.server.status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def give(status):
            server.status = status
            point_at(server.server_port)

        yield give
        server.shutdown()


@pytest.fixture(params=["refusing", "silent"])
def no_network(request, point_at, monkeypatch):
    monkeypatch.setattr(sources, "HUB_TIMEOUT", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if request.param == "silent":
            deaf.listen()
        point_at(deaf.getsockname()[1])
        yield


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_failing_hub_is_not_taken_to_lack_a_file(cached, answer, status):
    answer(status)
    with pytest.raises(InputError, match=rf"sentence_bert_config\.json.*answered {status}"):
        find_file(NAME, "sentence_bert_config.json")


def test_a_404_means_absent_and_is_cached(cached, answer):
    for status in (404, 503):
        answer(status)
        assert find_file(NAME, "1_Pooling/config.json") is None


def test_a_cached_model_loads_at_once_with_no_network(cached, no_network):
    start = time.monotonic()
    assert load_checkpoint(NAME).size == (cached / "model.safetensors").stat().st_size
    assert time.monotonic() - start < 15  # one file's retries take longer


def test_a_cache_that_may_lack_the_pooling_is_refused(cached, no_network):
    make_model("bert", head="").save_pretrained(cached)
    with pytest.raises(InputError, match=r"\.json of 'some/model'.*can't be reached"):
        load_checkpoint(NAME, task="embedding")


def test_a_cache_that_lacks_the_tokenizers_settings_is_refused(cached, no_network, tmp_path):
    shutil.move(cached / "tokenizer_config.json", tmp_path)
    with pytest.raises(InputError, match=r"tokenizer_config\.json.*can't be reached"):
        load_checkpoint(NAME)


def test_a_model_that_is_not_cached_gets_its_message_at_once(point_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        with pytest.raises(InputError, match="can't be reached"):
            load_checkpoint(NAME)
