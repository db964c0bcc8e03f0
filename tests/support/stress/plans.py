"""Random plans in the native executor."""

import torch

from adderops.backends.cpu.executor import Executor
from adderops.plan.plan import Maps
from plan_formula import evaluate, random_plan
from stress.exact import compare

LAYOUTS = torch.contiguous_format, torch.channels_last


def plan(draw):
    seed, dtype, batch = draw.randint(0, 2**31), draw.dtype(False), draw.choice((1, 1, 2, 5, 17))
    draw.note(plan=seed, dtype=dtype, batch=batch)
    builder, plan = random_plan(seed, dtype)
    inputs = [x.contiguous(memory_format=draw.choice(LAYOUTS)) for x in builder.inputs(batch)]
    given = [Maps(tuple(x.shape), dtype, not x.is_contiguous()) for x in inputs]
    outputs = [Maps((batch, *builder.shapes[value]), dtype, draw.chance(0.5)) for value in plan.outputs]
    results = Executor(plan).bind(given, outputs)(inputs)
    tolerance = 1e-12 if dtype == torch.float64 else 3e-5
    for found, wanted in zip(results, evaluate(plan, inputs), strict=True):
        compare("output", found, wanted, tolerance, floor=tolerance * wanted.numel() ** 0.5)
