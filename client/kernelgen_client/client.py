"""From a config to a kernel: the bundle, then the cache, then the service."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from kernelgen_client import host
from kernelgen_client.calling.matmul_config import matmul_config
from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.cache import DEFAULT_LIMIT, Cache
from kernelgen_client.fetching.embedded import Embedded
from kernelgen_client.fetching.files import StrPath, default_cache_dir
from kernelgen_client.fetching.progress import progress_bar
from kernelgen_client.fetching.protocol import Answer, Request, parse_json
from kernelgen_client.fetching.transport import DefaultTimeout, Transport
from kernelgen_client.fetching.trust import Trust, Verified, is_loopback
from kernelgen_client.kernel import Kernel, load
from kernelgen_client.loading import runtime

if TYPE_CHECKING:
    from kernelgen_client.tuning.contest import Tuning
    from kernelgen_client.tuning.model import ModelTuning
    from kernelgen_client.tuning.workload import Sizes

ConfigLike = Mapping[str, Any] | str | bytes

_TIMEOUT = DefaultTimeout(120)
_OUTAGE_PAUSE = 30.0  # after a failed refresh, expired answers are used for this many seconds without asking
_MATMULS_KEPT = 256
_runtime_answers: dict[Answer, None] = {}  # an ordered set of the runtimes that this process's clients have accepted


class Client:
    """Fetches, verifies and loads kernels.

    With no `url` it builds them in an embedded service. `public_key` is one key or several; with it, only code signed
    for this client's own request runs. A `bundle` is searched first. An `offline` client never connects or builds.
    `timeout` bounds one fetch with its retries, in seconds; by default a model gets longer, by its size.
    `cache_limit` bounds the cache, in bytes.
    KERNELGEN_URL, _CACHE_DIR, _PUBLIC_KEY, _TOKEN and _BUNDLE give the defaults.
    """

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
        self._cache = Cache(self.cache_dir, self.url or "embedded", cache_limit, signed=bool(self.trust.keys))
        self._bundle = None
        if bundle := bundle or _setting("BUNDLE"):
            from kernelgen_client.fetching.bundle import Bundle

            self._bundle = Bundle(os.path.expanduser(bundle))
        self._outage_ends = 0.0
        self._own_runtime: Artifact | None = None
        self._matmuls: dict[bytes, Kernel] = {}

    def kernel(self, config: ConfigLike, target: str | None = None) -> Kernel:
        """The kernel for `config`, a mapping or JSON text, on `target`: by default the best that this host runs."""
        return load(*self._find(_requests(config, target)).artifact, self._runtime)

    def matmul(self, src: Any, weights: Any, *, bias: Any = None, post_ops: Sequence[Any] = (), **more: Any) -> Any:
        """`post_ops(src @ weights + bias)`, by a kernel whose config comes from the arrays' shapes and types.

        `more` holds `dst` and the post-ops' arguments. For a layer that runs often, `kernel` and `bind` are faster.
        """
        config = matmul_config(src, weights, bias, post_ops)
        name = Request(config, "").body()
        if not (kernel := self._matmuls.get(name)):
            if len(self._matmuls) >= _MATMULS_KEPT:
                self._matmuls.clear()
            kernel = self._matmuls[name] = self.kernel(config)
        return kernel(src, weights, **({} if bias is None else {"bias": bias}), **more)

    def artifact(self, config: ConfigLike, target: str) -> Artifact:
        """The verified manifest and image for any target, without loading them."""
        return self._find([Request(_parsed(config), _target_name(target), host.cpu_model())]).artifact

    def graph(
        self, config: Mapping[str, Any], target: str | None = None, schedule: Mapping[str, Any] | None = None
    ) -> tuple[Artifact, runtime.Runtime]:
        """For `kernelgen_client.onnx`: a graph's verified artifact, and the runtime that it runs on."""
        if target is not None:
            host.require(_target_name(target))
        requests = _requests(config, target)
        artifact = self._find(requests).artifact if schedule is None else self._candidate(requests[0], schedule)
        return artifact, runtime.load(*self._runtime())

    def answer(self, request: Request) -> Verified:
        """For `kernelgen_client.kgm`: the verified artifact for any target, with its signature."""
        return self._find([request])

    def tune(
        self,
        config: ConfigLike,
        target: str | None = None,
        *,
        sizes: "Sizes | None" = None,
        budget: float = 10.0,
        report: bool = True,
        progress: bool = True,
    ) -> "Tuning":
        """Time the service's candidate schedules here, for about `budget` seconds, on the current number of threads.

        `sizes` gives each runtime size one value or several. With `report`, which needs write access, the service
        keeps the winner for every client on this CPU model.
        """
        from kernelgen_client.tuning.contest import Contest

        self._check_tuning(budget)
        request = _requests(config, target)[0]
        if isinstance(request.config, Mapping) and str(request.config.get("op")).lower() == "graph":
            raise ConfigError("config: a graph is tuned by `tune_model`")
        if request.target.startswith("sm_"):  # the timings would be of copies to the GPU, not of the kernel
            raise ConfigError(f"target: only CPU targets can be tuned, and {request.target} is a GPU's")
        offer = self._offer(request, report)
        default, *others = offer["candidates"]
        others.sort(key=lambda candidate: candidate["key"] != offer["current"])  # the current winner is always timed

        def fetch(schedule: Mapping[str, Any]) -> Kernel:
            return load(*self._candidate(request, schedule), self._runtime)

        schedules = [candidate["schedule"] for candidate in (default, *others)]
        tuning = Contest(fetch, budget, progress).run(schedules, sizes or {}, host.cpu_model())
        if report:
            losers = {candidate["key"] for candidate in offer["candidates"]} - {tuning.key}
            self._report(request, tuning.schedule, tuning.speedup, losers)
        return tuning

    def tune_model(
        self,
        model: Any,
        target: str | None = None,
        *,
        sizes: "Sizes | None" = None,
        feeds: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        session: Mapping[str, Any] | None = None,
        budget: float = 60.0,
        report: bool = True,
        progress: bool = True,
    ) -> "ModelTuning":
        """`tune` for whatever `InferenceSession` builds from `model`, with the keyword arguments in `session`.

        It is timed on each of `feeds`, and at `sizes`, which names the free sizes of the inputs that they leave out.
        """
        from kernelgen_client.tuning.model import tune

        self._check_tuning(budget)
        given = [feeds] if isinstance(feeds, Mapping) else list(feeds) or [{}]
        return tune(self, model, target, sizes or {}, given, session or {}, budget, report, progress)

    def _check_tuning(self, budget: float) -> None:
        if self.offline:
            raise ServiceError("the client is offline, and tuning needs a service")
        if not 0 < budget < float("inf"):
            raise ArgumentError(f"budget: expected a positive number of seconds, not {budget!r}")

    def _offer(self, request: Request, report: bool) -> Any:
        offer = self.service.json("POST", "/v1/tuning/candidates", request.body())
        if report and not offer["may_report"]:
            raise ServiceError(f"reporting to {self.service.origin} needs a token with write access")
        return offer

    def _candidate(self, request: Request, schedule: Mapping[str, Any]) -> Artifact:
        """Never cached, as most are used once."""
        asked = request._replace(schedule=schedule)
        return self.trust.open(asked, self.service.fetch(asked), self.service.origin).artifact

    def _report(self, request: Request, schedule: Mapping[str, Any], speedup: float, losers: set[str]) -> None:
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

    def _runtime(self) -> Artifact:
        """This client's own runtime or, if it cannot get one, another client's that passes this one's checks."""
        if self._own_runtime is None:
            request = Request(runtime.CONFIG, host.base_target(), host.cpu_model())
            try:
                self._own_runtime, answer = self._find([request])
            except (ServiceError, TrustError):
                for answer in list(_runtime_answers):
                    with suppress(TrustError):
                        return self.trust.open(request, answer, "another client").artifact
                raise
            _runtime_answers[answer._replace(expires=0.0)] = None
        return self._own_runtime

    def _find(self, requests: list[Request]) -> Verified:
        """The answer to the first request that the bundle has, or else to the very first."""
        if self._bundle:
            for request in requests:
                if answer := self._bundle.get(request):
                    return self.trust.open(request, answer, self._bundle.origin)
        try:
            # What release 0.1.0 cached on a CPU with AMX is for the next target.
            return self._cached_or_fetched(requests[0], requests[1:2] if requests[0].target == "amx" else [])
        except (ServiceError, TrustError) as error:
            if self._bundle:
                error.args = (f"{error}; {self._bundle.describe_miss(requests[0])}",)
            raise

    def _cached_or_fetched(self, request: Request, stand_ins: Sequence[Request]) -> Verified:
        """The cached answer to a stand-in counts as one that has expired."""
        stale, distrust = None, None
        try:
            for each in (request, *stand_ins):
                answer = self._cache.get(each)
                current = answer and self.service.is_current(answer)
                if answer and (current or self.url):  # an embedded answer from an older compiler is never used
                    stale = self.trust.open(each, answer, f"the cache {self._cache.folder}")
                    fresh = current and answer.cpu == request.cpu and each is request
                    if fresh or self.offline or time.monotonic() < self._outage_ends:
                        return stale
                    break
        except TrustError as error:
            distrust = error
        try:
            return self._fetched(request, patient=stale is None)
        except ServiceError as error:
            if stale:
                self._outage_ends = time.monotonic() + _OUTAGE_PAUSE
                return stale
            if distrust:
                raise distrust from error
            raise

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
        with progress_bar(self.service, request):
            answer = self.service.fetch(request, patient=patient)
        verified = self.trust.open(request, answer, self.service.origin)
        self._cache.put(request, answer)
        return verified


def _setting(name: str) -> str | None:
    return os.environ.get(f"KERNELGEN_{name}") or None


def _requests(config: ConfigLike, target: str | None) -> list[Request]:
    """For the named target, or else for each that this host runs, best first."""
    config = _parsed(config)
    targets = host.host_targets() or [host.base_target()] if target is None else [_target_name(target)]
    return [Request(config, name, host.cpu_model()) for name in targets]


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
