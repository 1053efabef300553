"""Requests that join and leave, and share each pass over the weights."""

import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, KernelgenError
from kernelgen_client.generation.calls import Calling, DecoderCalls, TokenCall
from kernelgen_client.generation.completion import Completion, FinishReason

_CHEAP_ROWS = 8  # beyond about so many rows a call is bound by arithmetic, and a guess costs as much as a token


@dataclass(eq=False)
class RequestJob:
    completion: Completion
    coroutine: Calling[FinishReason]
    calls: list[TokenCall] = field(default_factory=list)  # those that it waits for
    reported: int = 0  # characters of its text


class Batch:
    """Any thread may `add` a request or cancel one, while one thread calls `step`."""

    def __init__(self, calls: DecoderCalls, job_for: Callable[..., RequestJob], max_requests: int | None) -> None:
        if max_requests is not None and not (isinstance(max_requests, int) and max_requests > 0):
            raise ArgumentError(f"max_requests: expected a whole number from 1 up, got {max_requests!r}")
        self._calls = calls
        self._job_for = job_for
        self._most = max_requests
        self._added: queue.SimpleQueue[RequestJob] = queue.SimpleQueue()
        self._jobs: list[RequestJob] = []  # in their order of arrival. The first `max_requests` run

    def __len__(self) -> int:
        """The number of requests that have not left."""
        return len(self._jobs) + self._added.qsize()

    def add(self, prompt: Any, **options: Any) -> Completion:
        """Takes what `TextGenerator.generate` does. The request joins at the next step that has room for it."""
        job = self._job_for(prompt, **options)
        self._added.put(job)
        return job.completion

    def step(self, wait: float | None = 0) -> list[tuple[Completion, str]]:
        """Makes one call for all running requests. Returns those that have new text or are done, with that text.

        An empty batch first waits for a request: for `wait` seconds, or with None for as long as it takes.
        """
        with suppress(queue.Empty):
            self._jobs.append(self._added.get(block=not self._jobs, timeout=wait))
            while True:
                self._jobs.append(self._added.get_nowait())
        for job in self._jobs:
            if job.completion.is_cancelled and not job.completion.done:
                _end(job, "cancelled")
        running = [job for job in self._jobs if not job.completion.done][: self._most]
        for job in running:
            if not job.calls:
                _resume(job, None)
        self._run([job for job in running if job.calls])
        news = []
        for job in self._jobs:
            text = job.completion.text
            if len(text) > job.reported or job.completion.done:
                news.append((job.completion, text[job.reported :]))
                job.reported = len(text)
        self._jobs = [job for job in self._jobs if not job.completion.done]
        return news

    def _run(self, jobs: Sequence[RequestJob]) -> None:
        """A failed call changes no stream, so the jobs can try again one by one, and only the culprit fails."""
        if not jobs:
            return
        counts = [len(job.calls) for job in jobs]
        guesses = max(0, _CHEAP_ROWS // sum(counts) - 1) if len(jobs) > 1 else None
        try:
            logits = self._calls.run(
                [call if guesses is None else call.with_guesses(guesses) for job in jobs for call in job.calls]
            )
        except KernelgenError as error:
            if len(jobs) == 1:
                _end(jobs[0], "error", error)
                return
            for job in jobs:
                self._run([job])
            return
        except BaseException as error:
            _interrupt(jobs, error)
            raise
        for place, (job, count) in enumerate(zip(jobs, counts, strict=True)):
            try:
                _resume(job, logits[:count])
            except BaseException as error:
                _interrupt(jobs[place:], error)
                raise
            del logits[:count]


def _resume(job: RequestJob, logits: list[Array] | None) -> None:
    job.calls = []  # they would keep the streams of dead beams
    try:
        job.calls = next(job.coroutine) if logits is None else job.coroutine.send(logits)
    except StopIteration as end:
        _end(job, end.value or "error")
    except KernelgenError as error:
        _end(job, "error", error)


def _interrupt(jobs: Sequence[RequestJob], cause: BaseException) -> None:
    """Their streams may have taken the tokens whose logits are now lost, so they cannot go on."""
    for job in jobs:
        _end(job, "error", KernelgenError(f"its step was interrupted by {cause!r}"))


def _end(job: RequestJob, reason: FinishReason, error: Exception | None = None) -> None:
    job.calls = []
    job.coroutine.close()
    job.completion.error = error
    job.completion.finish_reason = reason
