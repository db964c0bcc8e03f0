"""Two threads against one, on the adder layers that are large enough to share."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import adderops
from bench import timing
from bench.adder import ceiling, contenders
from bench.adder.shapes import LARGE_TERMS, LAYOUTS, layers
from bench.session import Contender, Session, geometric_mean, least, ratios


@contextlib.contextmanager
def _cpu_backend(threads: int) -> Iterator[None]:
    with adderops.use_backend("cpu"), timing.threads(threads):
        yield


def run(session: Session) -> None:
    if session.device.type != "cpu":
        raise SystemExit("the threads suite runs on the CPU only")
    one, two = (max(ceiling.inner_rates(threads)["forward"].values()) for threads in (1, 2))
    session.target("The bare inner loop, for scale", two / one)
    for layer in layers(session):
        if layer.terms < LARGE_TERMS:
            continue
        operands = layer.tensors(session.device)
        for which, layout in itertools.product(contenders.PASSES, LAYOUTS):
            build = functools.partial(contenders.ours, layer, which, operands, layout)
            both = {
                name: Contender(build, functools.partial(_cpu_backend, threads))
                for name, threads in (("two threads", 2), ("one thread", 1))
            }
            row = session.measure(which.capitalize(), f"{layer} {layout}", both)
            for ratio in ratios([row], "one thread", "two threads"):
                row.facts["speed-up"] = ratio
    for which, goal in zip(contenders.PASSES, (1.8, 1.8, None), strict=True):
        title = which.capitalize()
        speed_ups = ratios((row for row in session.rows if row.table == title), "one thread", "two threads")
        session.target(f"{title}: geometric mean", geometric_mean(speed_ups), at_least=goal)
        session.target(f"{title}: worst shape", least(speed_ups), at_least=goal)
