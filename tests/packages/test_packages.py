"""Real packages give the same results under the switch, and every session that they open is ours.

`make test-packages` runs this, with the packages in requirements.txt ahead of the project's own.
"""

import json
import os
import subprocess
import sys

import pytest

import kernelgen_client.onnx as ours
from benchmarks.programs import PROGRAMS, agree
from kernelgen_client.onnx.switching.switch import Switch
from support.services import environment

TEXTS = ["one line to try", "and nothing to lose", "try", "a line to lose and a line to try and one to try"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({word for text in TEXTS for word in text.split()})]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """One cache for all the tests, since four packages run the same model."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - environment().keys():
            patch.delenv(name)
        patch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def exported(folder, model, kind):
    """Saves a small seeded model as optimum exports it."""
    model.save_pretrained(folder / "source")
    kind.from_pretrained(folder / "source", export=True).save_pretrained(folder / "onnx")
    return folder / "onnx"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    import transformers
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(len(WORDS), initializer_range=0.2, **sizes))
    folder = exported(tmp_path_factory.mktemp("bert"), model, ORTModelForFeatureExtraction)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(str(folder / "vocab.txt"), model_max_length=256).save_pretrained(folder)
    return folder


@pytest.fixture
def switched(monkeypatch, caplog):
    """Calls `install`. Afterwards, our sessions must have made all the calls."""
    answered = []
    run = Switch.run

    def counted(switch, *arguments, **options):
        outputs = run(switch, *arguments, **options)
        answered.append(switch.own is not None and switch.peer.session is None)
        return outputs

    monkeypatch.setattr(Switch, "run", counted)
    yield ours.install
    ours.uninstall()
    assert answered and all(answered)
    assert [x.getMessage() for x in caplog.get_records("call") if "stays on ONNX Runtime" in x.getMessage()] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_package_that_was_imported_first(name, bert, switched):
    expected = PROGRAMS[name](bert, TEXTS)()
    switched(padding="skip")  # which rapidocr's models have no use for
    assert agree(PROGRAMS[name](bert, TEXTS)(), expected)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimum_generates_the_same_tokens(gpt2, switched, use_io_binding):
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    def tokens():
        model = ORTModelForCausalLM.from_pretrained(gpt2, use_io_binding=use_io_binding)
        return model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=8, do_sample=False, pad_token_id=0).tolist()

    expected = tokens()
    switched()
    assert tokens() == expected and len(set(expected[0][3:])) > 1


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    import transformers
    from optimum.onnxruntime import ORTModelForCausalLM

    transformers.set_seed(0)
    config = transformers.GPT2Config(64, 32, 32, 1, 2, initializer_range=0.5, bos_token_id=1, eos_token_id=None)
    return exported(tmp_path_factory.mktemp("gpt2"), transformers.GPT2LMHeadModel(config), ORTModelForCausalLM)


def test_the_launcher_before_any_import(bert, tmp_path):
    """It is only by skipping padding that the states there are 0."""
    (tmp_path / "app.py").write_text(
        "import sys\n"
        "from sentence_transformers import SentenceTransformer\n"
        "model = SentenceTransformer(sys.argv[1], backend='onnx', device='cpu')\n"
        "states = model(model.tokenize(['try', 'one line to try']))['token_embeddings']\n"
        "print(states.any(-1).int().tolist())"
    )
    command = [sys.executable, "-m", "kernelgen_client", "--padding", "skip", tmp_path / "app.py", bert]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[1, 1, 1, 0, 0, 0], [1] * 6]
