"""Where a command's units go: to this process, or to a resume folder and a Ray cluster.

`jobs` is imported only for an option that needs it, so a plain run never touches that code.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

import numpy as np

from headscope.commands.request import Options, R, Request
from headscope.data.examples import Examples
from headscope.data.writing import PathLike
from headscope.engine.loop import Loop, Plan, Sink
from headscope.engine.metrics import Metric, UsersMetric
from headscope.engine.precision import PRECISIONS
from headscope.errors import HeadscopeError, require_count, warn
from headscope.front.record import RunRecord
from headscope.results import files
from headscope.results.base import Result, safeguarding

_CPU_PASSES, _GPU_PASSES = 2, 8  # in a unit that is stored or sent


class SweepOptions(Options, total=False):
    resume: PathLike | None
    ray: bool | str | None
    workers: int | None
    dry_run: bool


class Job:
    """Checks its options at once, before the model is loaded."""

    def __init__(self, request: Request) -> None:
        self._request, options = request, request.options
        self.is_dry, self._sink = bool(options.get("dry_run")), Sink()
        self._folder, self._workers = None, options.get("workers")
        address = "local" if options.get("ray") is True else options.get("ray") or None
        self._address = None if self.is_dry or not address else str(address)
        if "resume" in options:
            from headscope.jobs.store import check_resumable

            folder = check_resumable(options["resume"])
            self._folder = None if self.is_dry else folder
        if self._workers is not None:
            self._workers = require_count("--workers", self._workers)
        if self._workers and not address:
            warn("--workers has no effect here; it goes with --ray")
        if self._address:
            from headscope.jobs.cluster import check_address

            check_address(self._address)
        if self.is_dry and (unused := {"resume", "out", "plot"} & options.keys()):
            warn(f"a dry run covers all the work and writes nothing; --{min(unused)} is left out")

    @property
    def is_plain(self) -> bool:
        return not (self._folder or self._address or self.is_dry)

    @contextmanager
    def loop(self, run: RunRecord, metric: Metric, examples: Examples) -> Iterator[Loop]:
        request, model = self._request, self._request.model
        loop = Loop.here(model.network, replace(request.budget))
        run["options"]["precision"] = request.precision
        if self.is_plain:
            yield loop
            return
        from headscope.jobs import cluster, identity, store

        with ExitStack() as stack:
            folder, ray, budget, device = None, None, request.budget, model.device.type
            if self._folder:
                same = identity.identity_of(model, run, metric, examples)
                self._sink = folder = stack.enter_context(store.open_store(self._folder, same, run))
                loop.worker.budget.precision = self._as_it_began(folder.manifest["run"])
                run["options"]["precision"] = loop.worker.budget.precision
            if self._address:
                function = metric.function if isinstance(metric, UsersMetric) else None
                wanted = request.options.get("device")
                settings = wanted and str(wanted), self._workers, budget.sequences
                ray = stack.enter_context(
                    cluster.open_cluster(self._address, model.network, function, *settings)
                )
                budget, device = ray.budget, ray.record["device"]
                run["ray"], run["model"]["device"] = ray.record, device
            plan = Plan.of(budget, _CPU_PASSES if device == "cpu" else _GPU_PASSES)
            # A pruning folder has no plan, and its units are sealed without one.
            if folder and run["command"] != "prune":
                plan = Plan(**folder.settled("plan", asdict(plan)))
            yield replace(loop, plan=plan, sink=self._sink, runner=ray)

    def _as_it_began(self, first_run: RunRecord) -> str:
        began = str(first_run["options"].get("precision", "exact"))
        if PRECISIONS.index(began) > PRECISIONS.index(self._request.precision):
            raise HeadscopeError(
                f"{self._folder} holds work done with --precision {began}, which is rougher than "
                f"{self._request.precision}. Repeat that run's command, or name a new folder"
            )
        return began

    def keep(self, result: Result) -> None:
        """For `read` of the folder."""
        if self._folder:
            contents = files.encode(result.contents(), ".parquet")
            self._sink.put("result", {"parquet": np.frombuffer(contents, np.uint8)})

    def deliver(self, result: R) -> R:
        self._request.deliver(result)
        with safeguarding(result):
            self.keep(result)
        return result
