"""From a request to verified code: the bundle, then the cache, then the service."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from kernelgen_client import host
from kernelgen_client.errors import ConfigError, ServiceError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.cache import DEFAULT_LIMIT, AnswerCache
from kernelgen_client.fetching.embedded import Embedded
from kernelgen_client.fetching.files import StrPath, default_cache_dir
from kernelgen_client.fetching.protocol import Answer, Request, parse_json
from kernelgen_client.fetching.transport import DefaultTimeout, Transport
from kernelgen_client.fetching.trust import Trust, Verified, is_loopback
from kernelgen_client.loading import runtime

ConfigLike = Mapping[str, Any] | str | bytes

_TIMEOUT = DefaultTimeout(120)
_OUTAGE_PAUSE = 30.0  # after a failed refresh, expired answers are used for this many seconds without asking
_OWN_RESULT = "client"  # in place of a target, in the cache's name for what `remember` keeps
_runtime_answers: dict[Answer, None] = {}  # an ordered set of the runtimes that this process's clients have accepted


class BaseClient:
    """Fetches and verifies code. Sessions and tuning are built on this class, and `Client` on all three."""

    def __init__(
        self,
        url: str | None = None,
        *,
        cache_dir: StrPath | None = None,
        public_key: str | Iterable[str] | None = None,
        token: str | None = None,
        bundle: StrPath | None = None,
        offline: bool = False,
        timeout: float = _TIMEOUT,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        """With no `url`, an embedded service builds the code.

        `public_key` is one key or several; with it, only code signed for this client's own request runs. A `bundle` is
        searched first. An `offline` client never connects or builds. `timeout` bounds one fetch with its retries, in
        seconds; by default a model gets longer, by its size. `cache_limit` bounds the cache, in bytes.
        KERNELGEN_URL, _CACHE_DIR, _PUBLIC_KEY, _TOKEN and _BUNDLE give the defaults.
        """
        self.url = (url or _setting("URL") or "").strip().rstrip("/") or None
        self.cache_dir = os.path.abspath(os.path.expanduser(cache_dir or default_cache_dir()))
        self.offline = offline
        self.trust = Trust.of(public_key)
        self.service: Transport
        if self.url:
            must_be_own = _relies_on_loopback(self.url, signed=bool(self.trust.keys))
            token = _check_token(token or _setting("TOKEN"))
            self.service = Transport(self.url, token, timeout, must_be_own=must_be_own)
        else:
            self.service = Embedded(self.cache_dir, timeout)
        self._cache = AnswerCache(self.cache_dir, self.url or "embedded", cache_limit, signed=bool(self.trust.keys))
        self._bundle = None
        if bundle := bundle or _setting("BUNDLE"):
            from kernelgen_client.fetching.bundle import Bundle  # zipfile is slow to import

            self._bundle = Bundle(os.path.expanduser(bundle))
        self._outage_ends = 0.0
        self._own_runtime: Artifact | None = None

    def expect_request(self) -> None:
        """If the cache has never been used, starts the embedded service, which then loads while a model is read."""
        may_build = not (self._bundle or self.offline or self.trust.keys)
        if isinstance(self.service, Embedded) and may_build and not os.path.exists(self._cache.folder):
            with suppress(ServiceError):  # the request itself reports that
                self.service.start()

    def artifact(self, config: ConfigLike, target: str) -> Artifact:
        """The verified manifest and image for any target, without loading them."""
        return self.answer(Request(_parsed(config), _target_name(target), host.cpu_model())).artifact

    def graph(
        self, config: Mapping[str, Any], target: str | None = None, schedule: Mapping[str, Any] | None = None
    ) -> tuple[Artifact, runtime.Runtime]:
        """A graph's verified artifact, and the loaded runtime that it runs on."""
        if target is not None:
            host.require(_target_name(target))
        requests = requests_for(config, target)
        artifact = self.answer(*requests).artifact if schedule is None else self._candidate(requests[0], schedule)
        return artifact, runtime.load(*self._runtime())

    def answer(self, request: Request, *alternatives: Request) -> Verified:
        """The verified answer to the request. A bundle that lacks it may answer one of the alternatives instead."""
        if self._bundle:
            for each in (request, *alternatives):
                if answer := self._bundle.get(each):
                    return self.trust.open(each, answer, self._bundle.origin)
        try:
            return self._cached_or_fetched(request)
        except (ServiceError, TrustError) as error:
            if self._bundle:
                error.args = (f"{error}; {self._bundle.describe_miss(request)}",)
            raise

    def remember(self, digest: str, content: bytes) -> None:
        """Keep a result of the client's own in the cache, under a digest of all that decided it."""
        self._cache.put(Request(digest, _OWN_RESULT), Answer(content, None, None))

    def recall(self, digest: str) -> bytes | None:
        with suppress(TrustError):
            answer = self._cache.get(Request(digest, _OWN_RESULT))
            return answer.artifact if answer else None
        return None

    def tuning_candidates(self, request: Request, will_report: bool) -> Any:
        """The service's candidate schedules. A report that would be refused is refused now, before any timing."""
        offer = self.service.json("POST", "/v1/tuning/candidates", request.body())
        if will_report and not offer["may_report"]:
            raise ServiceError(f"reporting to {self.service.origin} needs a token with write access")
        return offer

    def report_winner(self, request: Request, schedule: Mapping[str, Any], speedup: float, losers: set[str]) -> None:
        """Report a tuned schedule, cache its code, and drop the code with the losers' keys from the cache."""
        self.service.send("POST", "/v1/tuning", request.body(schedule=schedule, speedup=speedup))
        self._fetched(request)
        self._cache.discard(losers)

    def close(self) -> None:
        """Drop open connections. Kernels stay valid."""
        self.service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _candidate(self, request: Request, schedule: Mapping[str, Any]) -> Artifact:
        """The code for one candidate schedule. It is not cached, since most candidates are used once."""
        asked = request._replace(schedule=schedule)
        return self.trust.open(asked, self.service.fetch(asked), self.service.origin).artifact

    def _runtime(self) -> Artifact:
        """This client's own runtime or, if it cannot get one, another client's that passes this one's checks."""
        if self._own_runtime is None:
            request = Request(runtime.CONFIG, host.base_target(), host.cpu_model())
            try:
                self._own_runtime, answer = self.answer(request)
            except (ServiceError, TrustError):
                for answer in list(_runtime_answers):
                    with suppress(TrustError):
                        return self.trust.open(request, answer, "another client").artifact
                raise
            _runtime_answers[answer._replace(expires=0.0)] = None
        return self._own_runtime

    def _cached_or_fetched(self, request: Request) -> Verified:
        try:
            cached = self._cached(request)
        except TrustError as distrust:
            try:
                return self._fetched(request)
            except ServiceError as error:
                raise distrust from error
        if cached is None:
            return self._fetched(request)
        is_fresh = self.service.is_current(cached.answer) and cached.answer.cpu == request.cpu
        if is_fresh or self.offline or time.monotonic() < self._outage_ends:
            return cached
        try:
            return self._fetched(request, patient=False)
        except ServiceError:
            self._outage_ends = time.monotonic() + _OUTAGE_PAUSE
            return cached

    def _cached(self, request: Request) -> Verified | None:
        """The cache's answer, which may have expired. One from an embedded compiler that is gone is never used."""
        answer = self._cache.get(request)
        if answer and (self.url or self.service.is_current(answer)):
            return self.trust.open(request, answer, f"the cache {self._cache.folder}")
        return None

    def _fetched(self, request: Request, *, patient: bool = True) -> Verified:
        if self.offline:
            places = f"{self._bundle.origin} or " if self._bundle else ""
            raise ServiceError(
                f"offline, and this config for {request.target} is not in {places}the cache {self.cache_dir}"
            )
        if self.trust.keys and not self.url:
            raise TrustError(
                f"this config for {request.target} is in no bundle, and the embedded service does not sign: "
                "a client with a public_key needs a URL"
            )
        from kernelgen_client.fetching.progress import fetch_with_progress  # which a warm start does without

        answer = fetch_with_progress(self.service, request) if patient else self.service.fetch(request, patient=False)
        verified = self.trust.open(request, answer, self.service.origin)
        self._cache.put(request, answer)
        return verified


def requests_for(config: ConfigLike, target: str | None) -> list[Request]:
    """A request for the named target, or else one for each target that this host runs, best first."""
    config = _parsed(config)
    if target is not None:
        return [Request(config, _target_name(target), host.cpu_model())]
    return [Request(config, name, host.cpu_model()) for name in host.host_targets() or [host.base_target()]]


def _setting(name: str) -> str | None:
    return os.environ.get(f"KERNELGEN_{name}") or None


def _parsed(config: ConfigLike) -> Any:
    if not isinstance(config, str | bytes):
        return config
    try:
        return parse_json(config)
    except ValueError as error:
        raise ConfigError(f"config: not valid JSON: {error}") from None


def _target_name(target: object) -> str:
    if not isinstance(target, str):
        raise ConfigError(f"target: expected a name such as 'avx2', not {target!r}")
    return target.strip().lower()


def _check_token(token: str | None) -> str | None:
    token = token.strip() if token else None
    if token and not (token.isascii() and token.isprintable()):
        raise ServiceError("a token must be printable ASCII")
    return token


def _relies_on_loopback(url: str, *, signed: bool) -> bool:
    """True if neither a signature nor TLS vouches for the service. Raises if it is not on loopback either."""
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise ServiceError(f"{url!r} is not a valid URL: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ServiceError(f"{url!r} is not a service's URL, which starts with http:// or https://")
    if parts.username is not None:
        raise ServiceError("a URL must not hold a user or password; pass token instead")
    if parts.scheme == "https" or signed:
        return False
    if not is_loopback(parts.hostname):
        raise TrustError(f"{url} is neither HTTPS nor loopback: pass the service's public_key to run code from it")
    return True
