"""Tuned schedules beside the default ones, timed afresh once tuning is over."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np

from benchmarks import suites, zoo
from benchmarks.models import lasting_client
from benchmarks.problem import Problem
from benchmarks.record import Row
from kernelgen_client import Client
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import in_turns
from kernelgen_client.tuning.model import Scheduling

BUDGET_SECONDS = 5
MODEL_SECONDS = 30
_LONG = ("1 × 512 tokens", "4 images")  # they would take most of a model's budget
CASES = [
    suites.linear("f32", 128, 768, 768),
    suites.matmul("f32", 56, 9, 56),
    suites.int8("GELU", 197, 3072, 768, post_ops=suites.GELU),
    suites.compressed("", 1, 2048, 2048, "u4", 128),
    suites.conv("3×3 convolution", 1, 256, 14, 256),
    suites.conv("1×1 convolution", 1, 128, 28, 512, kernel=1),
    suites.rnn("lstm", 35, 20, 200, 200),
]


def measure(client: Client) -> Iterator[Row]:
    for case in CASES:
        problem = Problem(case)
        default = client.kernel(case.config)
        tuning = client.tune(case.config, sizes=case.sizes, budget=BUDGET_SECONDS, progress=False)
        times = in_turns(
            {"default": problem.bind(default), "tuned": problem.bind(client.kernel(case.config))}, rounds=21
        )
        yield {
            "case": case.name,
            "schedules tried": f"{tuning.tried} of {tuning.candidates}",
            "winner": "another" if tuning.improved else "the default",
            "default, µs": 1e6 * times["default"],
            "tuned, µs": 1e6 * times["tuned"],
            "speedup": times["default"] / times["tuned"],
        }


def models(_: Client, *names: str) -> Iterator[Row]:
    """Each is tuned for all its cases at once. Nothing is reported, since other parts share the cache."""
    known = zoo.MODELS | {model.name: model._replace(title=f"{model.title} in int8") for model in zoo.QUANTISED}
    prompts = {"1 token": partial(_prompt, 1), "128 tokens": partial(_prompt, 128)}
    known[zoo.DECODER.name] = zoo.DECODER._replace(title=f"{zoo.DECODER.title} in 4 bits", cases=prompts)
    with lasting_client() as client:
        for model in map(known.__getitem__, names):
            path = model.path()
            cases = {size: feeds() for size, feeds in model.cases.items() if size not in _LONG}
            tuning = client.tune_model(
                path, feeds=[*cases.values()], budget=MODEL_SECONDS, report=False, progress=False
            )
            listener = Scheduling(client)
            default = InferenceSession(path, client=cast(Client, listener))
            default.run(None, next(iter(cases.values())))
            chosen = Scheduling(client, listener.config, tuning.schedule["kernels"])
            sessions = {"default": default, "tuned": InferenceSession(path, client=cast(Client, chosen))}
            for size, feeds in cases.items():
                times = in_turns({name: partial(session.run, None, feeds) for name, session in sessions.items()})
                yield {
                    "model": f"{model.title}, {size}",
                    "candidates tried": f"{tuning.tried} of {tuning.candidates}",
                    "kernels changed": len(tuning.kernels),
                    **{f"{name}, µs": 1e6 * time for name, time in times.items()},
                    "speedup": times["default"] / times["tuned"],
                }


def _prompt(length: int) -> zoo.Feeds:
    return zoo.first_feeds(zoo.DECODER.path(), np.arange(length))
