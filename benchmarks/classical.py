"""Models of scikit-learn, LightGBM and XGBoost, as their converters write them by default, beside ONNX Runtime.

They are trained on seeded synthetic data, once, and kept with the other models.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import zoo
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import OURS, Row
from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.timing import in_turns
from kernelgen_service.cli.peers import Run, difference, onnx_runtime

FEATURES = 30
CLASSES = 5
BATCH = 10_000
SINGLE_ROWS = 100  # different ones, so that neither a branch predictor nor a cache learns one row's path
ROUNDS = 3
THEIRS = "ONNX Runtime"


@cache
def samples(count: int, seed: int) -> tuple[Array, Array, Array]:
    """Features, a number that depends on them with some noise, and that number's class."""
    mixing = np.random.default_rng(0).standard_normal((FEATURES, 4))
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, FEATURES))
    a, b, c, d = (x @ (mixing * 0.8 ** np.arange(FEATURES)[:, None])).T
    y = a + b * c / 2 + np.sin(d) + random.normal(0, 0.3, count)
    classes = np.searchsorted(np.quantile(y, np.arange(1, CLASSES) / CLASSES), y)
    return x.astype(np.float32), y, classes


def _train(estimator: str, rows: int, classes: int, settings: dict[str, Any], path: Path) -> None:
    """`estimator` is a class's full name. With no classes it is a regressor."""
    module, _, name = estimator.rpartition(".")
    x, y, labels = samples(rows, 1)
    model = getattr(importlib.import_module(module), name)(**settings).fit(x, labels % classes if classes else y)
    if module.startswith("sklearn"):
        converted = importlib.import_module("skl2onnx").to_onnx(model, x[:1], target_opset={"": 21, "ai.onnx.ml": 3})
    else:
        types = importlib.import_module("onnxmltools.convert.common.data_types")
        convert = getattr(importlib.import_module("onnxmltools"), f"convert_{module}")
        converted = convert(model, initial_types=[("X", types.FloatTensorType([None, FEATURES]))])
    path.write_bytes(converted.SerializeToString())


def _model(title: str, estimator: str, rows: int, classes: int, **settings: Any) -> zoo.Model:
    return zoo.Model(title, f"{estimator}-{rows}-{classes}", partial(_train, estimator, rows, classes, settings), {})


_FOREST: dict[str, Any] = {"max_features": 3, "random_state": 0}
_SVC: dict[str, Any] = {"probability": True, "random_state": 0}
MODELS = [
    _model("LightGBM, 100 trees of 31 leaves, 2 classes", "lightgbm.LGBMClassifier", 8000, 2, verbose=-1),
    _model("XGBoost, 100 trees of depth 6, regression", "xgboost.XGBRegressor", 8000, 0),
    _model("XGBoost, 500 trees of depth 6, 5 classes", "xgboost.XGBClassifier", 4000, 5),
    _model("random forest, 100 deep trees, 5 classes", "sklearn.ensemble.RandomForestClassifier", 5000, 5, **_FOREST),
    _model("ridge regression", "sklearn.linear_model.Ridge", 8000, 0),
    _model("logistic regression, 2 classes", "sklearn.linear_model.LogisticRegression", 8000, 2),
    _model("logistic regression, 5 classes", "sklearn.linear_model.LogisticRegression", 8000, 5),
    _model("RBF SVM with probabilities, 5 classes", "sklearn.svm.SVC", 500, 5, **_SVC),
    _model("cubic SVM, regression", "sklearn.svm.SVR", 500, 0, kernel="poly"),
]
LARGE = _model("a million nodes", "sklearn.ensemble.ExtraTreesRegressor", 8000, 0, n_estimators=64, **_FOREST)


def _each(run: Run, feeds: Sequence[zoo.Feeds]) -> None:
    for feed in feeds:
        run(feed)


def measure(_: Client, models: Sequence[zoo.Model] = MODELS, batch: int = BATCH) -> Iterator[Row]:
    """A row has each runtime's microseconds for one call."""
    threads = get_num_threads()
    x = samples(batch, 2)[0]
    cases = {"1 row": [{"X": row[None]} for row in x[:SINGLE_ROWS]], f"{batch:,} rows": [{"X": x}]}
    with lasting_client() as client:
        for model in models:
            ours: Run = partial(InferenceSession(model.path(), client=client).run, None)
            runs = {OURS: ours, THEIRS: onnx_runtime(model.path(), threads)}
            judge = onnx_runtime(model.path(), 1)  # on more threads it sums in another order, which decides ties
            error = difference(ours({"X": x[:SINGLE_ROWS]}), judge({"X": x[:SINGLE_ROWS]}))
            if error > model.tolerance:
                raise WrongResult(f"{model.title}: kernelgen is off by {error:.2g}")
            for size, feeds in cases.items():
                calls = {name: partial(_each, run, feeds) for name, run in runs.items()}
                times = in_turns(calls, rounds=ROUNDS, settle=threads > 1)
                yield {"case": f"{model.title}; {size}"} | {name: 1e6 * t / len(feeds) for name, t in times.items()}


def loading(_: Client) -> Iterator[Row]:
    """Time opening a forest of a million nodes, whose code is in the cache."""
    path = LARGE.path()
    nodes = next(len(x.ints) for x in ModelFile(path).model.graph.node[0].attribute if x.name == "nodes_nodeids")
    with lasting_client() as client:
        calls: dict[str, Callable[[], object]] = {
            OURS: partial(InferenceSession, path, client=client),
            THEIRS: partial(onnx_runtime, path, 1),
        }
        times = in_turns(calls, rounds=2)
    yield {"nodes": nodes, "file, MB": path.stat().st_size / 1e6} | {f"{name}, s": t for name, t in times.items()}
