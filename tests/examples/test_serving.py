"""examples/serve_embeddings.py, on a small model with MiniLM's inputs."""

import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np

from support import needs
from support.compiled import SIGNER, compiled
from support.graphs import Net, floats
from support.services import environment

SCRIPT = Path(__file__).parents[2] / "examples/serve_embeddings.py"


def test_workers_serve_embeddings_and_leave_with_their_parent(tmp_path):
    tokenizers, net, table = needs.module("tokenizers"), Net(), floats(3, 70)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids, *_ = (net.input(x, ["batch", "length"], np.int64) for x in ("input_ids", "attention_mask", "token_type_ids"))
    model = compiled(net.model(net.Gather(table, ids)), tmp_path / "m.kgm")

    command = [sys.executable, SCRIPT, model, tmp_path / "tokenizer.json", "--workers", "2", "--port", "0"]
    env = environment(KERNELGEN_PUBLIC_KEY=SIGNER.public_key)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            with httpx.Client(trust_env=False) as client:
                answer = client.post(url, json=["a b", "b"]).json()
                refused = [client.post(url, content=body).status_code for body in (b"", b"[", b"[]", b"[1]")]
                assert client.post(url, content=b'["\\ud800"]').status_code == 200
        finally:
            server.terminate()
        assert server.wait(30) == 0
    sums = np.array([table[1] + table[2], table[2]])
    np.testing.assert_allclose(answer["embeddings"], sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-6)
    assert refused == [400] * 4
    assert answer["worker"] != server.pid and not Path(f"/proc/{answer['worker']}").exists()
