"""HTTP to a service: retries, and refusals as exceptions. httpx is imported at the first request."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelgen_client.errors import ConfigError, KernelgenError, ServiceError, TrustError
from kernelgen_client.fetching.artifact import MEDIA_TYPE
from kernelgen_client.fetching.protocol import DIGEST_HEADER, SIGNATURE_HEADER, Answer, Request, model_header, sha256
from kernelgen_client.fetching.trust import is_loopback
from kernelgen_client.version import VERSION_HEADER, __version__, mismatch

if TYPE_CHECKING:
    import socket

    import httpx

ATTEMPTS = 5
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0
REFRESH_TIMEOUT = 2.0  # the wait for a newer answer when an expired one is at hand
_TRANSIENT = (429, 502, 503, 504)
_FINAL = ("build_crashed", "build_timeout")  # problems that another try would only repeat
_SECONDS_A_MODEL = 900.0
_SECONDS_A_NODE = 0.25


class DefaultTimeout(float):
    """A timeout that the user did not choose. A model gets the time that its size calls for instead."""


class Transport:
    """A remote service."""

    SECONDS_A_HIT = 1.0  # a request that takes longer is taken for a build

    def __init__(self, url: str, token: str | None, timeout: float, *, must_be_own: bool = False) -> None:
        """With `must_be_own`, it talks only to a local process of this user's or of root's."""
        self.url = url
        self.origin = f"the service at {url}"
        self._token = token
        self._timeout = timeout
        self._must_be_own = must_be_own
        self._session: tuple[int, httpx.Client] | None = None

    def is_current(self, answer: Answer) -> bool:
        return time.time() < answer.expires

    def fetch(self, request: Request, *, patient: bool = True) -> Answer:
        named = model_header(request.config)
        response = self.send("POST", "/v1/kernels", request.body(), accept=MEDIA_TYPE, patient=patient, more=named)
        max_age = response.headers.get("Cache-Control", "").partition("max-age=")[2].partition(",")[0]
        expires = time.time() + (int(max_age) if max_age.isdecimal() else 0)
        return Answer(response.content, response.headers.get(SIGNATURE_HEADER), request.cpu, expires)

    def public_key(self) -> str:
        return str(self.json("GET", "/v1/public-key")["public_key"])

    def json(self, method: str, path: str, body: bytes | None = None) -> Any:
        try:
            return self.send(method, path, body).json()
        except ValueError:
            raise ServiceError(f"{self.origin} did not answer {path} with JSON") from None

    def send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        accept: str = "*/*",
        patient: bool = True,
        more: dict[str, str] | None = None,
    ) -> "httpx.Response":
        """Return a successful response. Transient failures are retried with back-off, unless not `patient`.

        `more` has further headers.
        """
        import random

        import httpx

        from kernelgen_client.fetching.deadline import request_by

        timeout = self._timeout_for(body or b"") if patient else min(self._timeout, REFRESH_TIMEOUT)
        deadline = time.monotonic() + timeout
        vet = self._vet if self._must_be_own else None
        headers = {"Accept": accept, "Content-Type": "application/json", VERSION_HEADER: __version__, **(more or {})}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        failures = 0
        back_off = FIRST_PAUSE
        while True:
            failures += 1
            pause = back_off * random.SystemRandom().uniform(0.5, 1)
            back_off = min(2 * back_off, LONGEST_PAUSE)
            try:
                response = request_by(deadline, self._connection(), method, path, vet, content=body, headers=headers)
            except httpx.RequestError as error:
                failure: KernelgenError = self._unreachable(error)
                if time.monotonic() >= deadline:
                    raise ServiceError(f"{failure}; the client's `timeout` allowed {timeout:g} s") from None
            else:
                self._check_version(response)
                if response.is_success:
                    if accept != MEDIA_TYPE or response.headers.get(DIGEST_HEADER) == sha256(response.content):
                        return response
                    failure = TrustError(f"the download from {self.origin} does not match its digest")
                else:
                    failure = self._refused(response)
                    if response.status_code not in _TRANSIENT or has_problem(response, *_FINAL):
                        raise failure
                    if response.status_code == 429:  # the service is only busy, so retry until the timeout
                        failures -= 1
                    pause += _retry_after(response)
            if not patient or failures == ATTEMPTS or time.monotonic() + pause > deadline:
                raise failure
            time.sleep(pause)

    def _check_version(self, response: "httpx.Response") -> None:
        """Raise if the service has another version. An error from a proxy says nothing about that."""
        reason = mismatch(client=__version__, service=response.headers.get(VERSION_HEADER))
        if reason and (response.is_success or _problems_of(response)):
            raise ServiceError(f"cannot use {self.origin}: {reason}")

    def _timeout_for(self, body: bytes) -> float:
        """The seconds that this request may take. Each node of a serialised graph has one key `"op":`."""
        if isinstance(self._timeout, DefaultTimeout) and b'"op":"graph"' in body.lower():
            return _SECONDS_A_MODEL + _SECONDS_A_NODE * body.count(b'"op":')
        return self._timeout

    def _vet(self, connection: "socket.socket", deadline: float) -> None:
        from kernelgen_client.fetching.peers import require_own

        require_own(connection, self.origin, deadline)

    def close(self) -> None:
        session, self._session = self._session, None
        if session and session[0] == os.getpid():
            session[1].close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, the modules that closing needs may have been emptied
            self.close()

    def _connection(self) -> "httpx.Client":
        session = self._session
        if session is None or session[0] != os.getpid():  # a forked child must not share its parent's sockets
            session = self._session = (os.getpid(), self._connect())
        return session[1]

    def _connect(self) -> "httpx.Client":
        import httpx

        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ServiceError(f"{self.url!r} is not a valid URL: {error}") from None
        # Loopback is trusted because nobody is in between, so it never goes through a proxy.
        direct = url.scheme == "http" and is_loopback(url.host)
        try:
            return httpx.Client(base_url=url, trust_env=not direct, verify=url.scheme == "https")
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise ServiceError(f"cannot connect to {self.origin}: {_unusable_variable(error)}") from None

    def _unreachable(self, error: Exception) -> KernelgenError:
        cause = str(error) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause += "; to trust a private CA, set SSL_CERT_FILE to its certificate"
        return ServiceError(f"no answer from {self.origin}: {cause}")

    def _refused(self, response: "httpx.Response") -> KernelgenError:
        problems = _problems_of(response)
        causes = "; ".join(f"{place}: {message}" if place else message for place, message, _ in problems)
        if response.status_code in (413, 422) and problems and not has_problem(response, "build_failed"):
            return ConfigError(causes)
        return ServiceError(f"{self.origin} answered {response.status_code}: {causes or response.reason_phrase}")


def _unusable_variable(error: Exception) -> str:
    """Which variable kept httpx from making a client, and why. httpx does not say, so each is tried alone."""
    import ssl

    import httpx

    def named(wanted: str) -> list[tuple[str, str]]:
        return sorted((name, value) for name, value in os.environ.items() if name.upper() == wanted and value)

    try:
        if isinstance(error, OSError):
            for suspect, path in named("SSL_CERT_FILE"):  # noqa: B007
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        else:
            for suspect, url in (*named("HTTP_PROXY"), *named("HTTPS_PROXY"), *named("ALL_PROXY")):  # noqa: B007
                httpx.HTTPTransport(proxy=httpx.Proxy(url if "://" in url else f"http://{url}"), verify=False)
    except (OSError, ValueError, ImportError, httpx.InvalidURL) as cause:
        return f"{suspect} is unusable: {cause}"
    others = " or ".join(name for name, _ in named("SSLKEYLOGFILE" if isinstance(error, OSError) else "NO_PROXY"))
    return f"{others} is unusable: {error}" if others else str(error)


def _problems_of(response: "httpx.Response") -> list[tuple[str, str, str]]:
    """Each problem's place, message and type; none if a proxy or a stranger answered."""
    try:
        return [(place_of(p["loc"]), str(p["msg"]), str(p["type"])) for p in response.json()["detail"]]
    except (ValueError, KeyError, TypeError):
        return []


def has_problem(response: "httpx.Response", *kinds: str) -> bool:
    return any(found in kinds for _, _, found in _problems_of(response))


def place_of(loc: list[str | int]) -> str:
    """Write ["body", "config", "post_ops", 0, "op"] as post_ops[0].op."""
    if loc[:1] == ["body"]:
        loc = loc[1:]
    if loc[:1] == ["config"] and len(loc) > 1:
        loc = loc[1:]
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in loc).removeprefix(".")


def _retry_after(response: "httpx.Response") -> float:
    from email.utils import parsedate_to_datetime

    value = response.headers.get("Retry-After", "0").strip()
    try:
        return int(value) if value.isdecimal() else max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except ValueError:
        return 0
