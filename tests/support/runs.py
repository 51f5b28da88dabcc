"""Running the quantizer in tests, in this process or in others."""

import copy
import importlib.util
import inspect
import multiprocessing
import os
import sys

import pytest
import torch
from support.checkpoints import logits
from support.tiny import token_ids
from transformers.pytorch_utils import Conv1D

from awq.cli import main
from awq.corpus import Corpus
from awq.hf.devices import resolve_device
from awq.quant.choices import W4A16
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.run.destination import destination
from awq.quantize.run.distributed import Workers
from awq.quantize.run.stored_job import StoredJob
from awq.quantize.trace.blocks import find_blocks


def quantize_folder(source, out, device="cpu", samples=16, effort="fast", scheme=W4A16, **options):
    """What `awq quantize` does, on random tokens. Returns the result."""
    options = Options(scheme, effort=effort, samples=samples, length=32, **options)
    place, sink = destination(options)
    output, job = place(out, overwrite=False), StoredJob(str(source), options, Workers(resolve_device(device)))
    with output.claimed():
        result = sink(job, output, Corpus(token_ids(64, 32))).run()
        output.discard_state()
    return result


def divergence(model, original, input_ids=None):
    """The mean KL from the original, in nats."""
    input_ids = token_ids(16, 32, seed=1) if input_ids is None else input_ids
    ours, theirs = (logits(each, input_ids)[:, :-1].log_softmax(-1) for each in (model, original))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@torch.no_grad()
def rounded_to_nearest(model, group_size=64):
    """A copy with the matrices of its blocks, but for routers, on plain 4-bit grids with zero points."""
    model = copy.deepcopy(model)
    for block in find_blocks(model).values():
        for name, module in block.named_modules():
            for parameter in module.parameters(recurse=False):
                if parameter.dim() > 1 and not name.endswith("gate"):
                    weight = parameter.T if isinstance(module, Conv1D) else parameter
                    groups = weight.reshape(-1, group_size)
                    low, high = groups.aminmax(dim=1, keepdim=True)
                    step = (high - low).clamp(min=1e-9) / 15
                    zero = (-low / step).round()
                    weight.copy_(((((groups / step).round() + zero).clamp(0, 15) - zero) * step).view_as(weight))
    return model


def stop_at_the_second_block(arguments):
    solve = Job.solve

    def solve_one(self, index, *rest):
        if index:
            raise KeyboardInterrupt
        return solve(self, index, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "solve", solve_one)
        assert main([str(word) for word in ("quantize", *arguments)]) == 130


def command(*arguments):
    sys.exit(main([str(argument) for argument in arguments]))


def start(function, *arguments, **environment):
    """Run a module's function in a new process. Where the system can, all are forked from one that has the imports."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(["awq.quantize.run.destination", "transformers.models.llama.modeling_llama"])
    place = inspect.getfile(function), function.__name__  # outside the checkout, a test module can't be imported
    process = context.Process(target=_call, args=(*place, arguments, environment), daemon=True)
    process.start()
    return process


def finish(*processes):
    """Their exit codes; None for one that hangs."""
    try:
        for process in processes:
            process.join(timeout=240)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _call(file, function_name, arguments, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    spec = importlib.util.spec_from_file_location("started", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    getattr(module, function_name)(*arguments)
