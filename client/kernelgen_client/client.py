"""The client that users make: it loads kernels, and tunes kernels and models."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kernelgen_client import host
from kernelgen_client.base_client import BaseClient, ConfigLike, requests_for
from kernelgen_client.calling.matmul_config import matmul_config
from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.kernel import Kernel, load

if TYPE_CHECKING:  # tuning is imported when it is used, since it takes longer to import than the rest of the client
    from kernelgen_client.tuning.contest import Tuning
    from kernelgen_client.tuning.model import ModelTuning
    from kernelgen_client.tuning.workload import Sizes

_MATMULS_KEPT = 256


class Client(BaseClient):
    """Fetches, verifies and loads kernels."""

    def kernel(self, config: ConfigLike, target: str | None = None) -> Kernel:
        """The kernel for `config`, a mapping or JSON text, on `target`: by default the best that this host runs."""
        return load(*self.answer(*requests_for(config, target)).artifact, self._runtime)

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
        if bias is not None:
            more["bias"] = bias
        return kernel(src, weights, **more)

    @cached_property
    def _matmuls(self) -> dict[bytes, Kernel]:
        """The kernels that `matmul` has loaded, by their configs."""
        return {}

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
        request = requests_for(config, target)[0]
        if isinstance(request.config, Mapping) and str(request.config.get("op")).lower() == "graph":
            raise ConfigError("config: a graph is tuned by `tune_model`")
        if request.target.startswith("sm_"):  # the timings would be of copies to the GPU, not of the kernel
            raise ConfigError(f"target: only CPU targets can be tuned, and {request.target} is a GPU's")
        offer = self.tuning_candidates(request, report)
        default, *others = offer["candidates"]
        others.sort(key=lambda candidate: candidate["key"] != offer["current"])  # the current winner is always timed

        def fetch(schedule: Mapping[str, Any]) -> Kernel:
            return load(*self._candidate(request, schedule), self._runtime)

        schedules = [candidate["schedule"] for candidate in (default, *others)]
        tuning = Contest(fetch, budget, progress).run(schedules, sizes or {}, host.cpu_model())
        if report:
            losers = {candidate["key"] for candidate in offer["candidates"]} - {tuning.key}
            self.report_winner(request, tuning.schedule, tuning.speedup, losers)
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
        """Tune the model that `InferenceSession` builds from `model`, with the keyword arguments in `session`.

        It is timed on each of `feeds`, and at `sizes`, which names the free sizes of the inputs that they leave out.
        """
        from kernelgen_client.tuning.model import tune

        self._check_tuning(budget)
        given = [feeds] if isinstance(feeds, Mapping) else list(feeds)
        return tune(self, model, target, sizes or {}, given or [{}], session or {}, budget, report, progress)

    def _check_tuning(self, budget: float) -> None:
        if self.offline:
            raise ServiceError("the client is offline, and tuning needs a service")
        if not 0 < budget < float("inf"):
            raise ArgumentError(f"budget: expected a positive number of seconds, not {budget!r}")
