"""The options of long runs: a folder to resume from, a Ray cluster, and a dry run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from headscope.commands.effects import Runner
from headscope.commands.request import Options, R, Request
from headscope.data.examples import Examples
from headscope.data.writing import PathLike
from headscope.engine.loop import Executor, Plan, Worker
from headscope.engine.metrics import Metric
from headscope.errors import require_count, warn
from headscope.jobs import cluster
from headscope.jobs.identity import identity_of, metric_signature
from headscope.jobs.store import Store, check_resumable, open_store
from headscope.results import files
from headscope.results.base import Result


class SweepOptions(Options, total=False):
    resume: PathLike | None
    ray: bool | str | None
    workers: int | None
    dry_run: bool


class LongRun:
    """Checks its options at once, before the model is loaded."""

    def __init__(self, request: Request, estimate: bool = False, verify: int = 0) -> None:
        self._request, options = request, request.options
        self.verify = require_count("--verify", verify, least=0)
        self.estimate, self.is_dry = bool(estimate or verify), bool(options.get("dry_run"))
        folder = check_resumable(options["resume"]) if "resume" in options else None
        address = "local" if options.get("ray") is True else options.get("ray") or None
        self._folder, self._address = (None, None) if self.is_dry else (folder, address)
        self._workers = (
            require_count("--workers", options["workers"]) if "workers" in options else None
        )
        if self._workers and not address:
            warn("--workers has no effect here; it goes with --ray")
        if self._address:
            cluster.check_address(str(self._address))
        if self.is_dry and (unused := {"resume", "out", "plot"} & options.keys()):
            warn(f"a dry run covers all the work and writes nothing; --{min(unused)} is left out")
        self.store = Store()

    @contextmanager
    def opened(self, run: dict[str, Any], signature: str | None = None) -> Iterator[Store]:
        if self._folder is None:
            yield self.store
            return
        identity = identity_of(self._request.model, run, signature)
        with open_store(self._folder, identity, run) as self.store:
            yield self.store

    @contextmanager
    def runner(self, run: dict[str, Any], metric: Metric, examples: Examples) -> Iterator[Runner]:
        request, model = self._request, self._request.model
        with ExitStack() as stack:
            signature = metric_signature(metric, examples, model) if self._folder else None
            store, ray = stack.enter_context(self.opened(run, signature)), None
            plan = Plan.of(request.budget, model.device.type == "cpu")
            if self._address:
                device = request.options.get("device")
                settings = device and str(device), self._workers, request.budget.sequences
                ray = stack.enter_context(
                    cluster.open_cluster(
                        str(self._address), model.network, metric.function, *settings
                    )
                )
                run["ray"], run["model"]["device"] = ray.record, ray.record["device"]
                plan = Plan.of(ray.budget, ray.record["device"] == "cpu")
            plan = Plan(**store.settled("plan", asdict(plan)))
            executor = Executor(Worker(model.network, request.budget), plan, store, ray)
            yield Runner(executor, request.progress, request.seed, self.estimate, self.verify)

    def keep(self, result: Result) -> None:
        """For `read` of the folder."""
        if self.store.folder is not None:
            contents = files.encode(result.contents(), ".parquet")
            self.store.put("result", {"parquet": np.frombuffer(contents, np.uint8)})

    def deliver(self, result: R) -> R:
        self.keep(self._request.deliver(result))
        return result
