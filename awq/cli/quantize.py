"""Quantize a model, to 4 bits or to a size of your choice, as a checkpoint or a GGUF file."""

import argparse
import logging
import sys
from contextlib import ExitStack
from pathlib import Path

from awq.cli.arguments import add_max_kl, add_opening, at_least, opening_of, options_of, require_kl
from awq.errors import InputError
from awq.quant.choices import BITS, GGUF, GGUF_MIXES, OUTPUT_FORMATS, SCHEMES, UNQUANTIZED, USUAL_MIX, W4A16, is_gguf
from awq.quantize.options import EFFORTS
from awq.support.messages import get_logger, inert
from awq.support.sizes import size

logger = get_logger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub id")
    # Not nargs="?", with which argparse would refuse an option between the two.
    add(
        "out", metavar="OUT", help="the folder or .gguf file to create; an unfinished run on it is resumed"
    ).required = False
    add("--size", metavar="S", help="the best model whose weight files fit, such as 80MB, 7GB or 3.5bpw")
    add("--bits", type=int, choices=BITS, help="of the layers in the blocks (default: 4)")
    add(
        "--head-bits",
        type=int,
        choices=(*BITS, UNQUANTIZED),
        help="of the head and the embedding (default: 16, or chosen by --size)",
    )
    add("--dry-run", action="store_true", help="print the size, the memory and what stays unquantized; needs no OUT")
    parser.set_defaults(misuse=parser.error)
    add(
        "--calib",
        metavar="FILE",
        help="a text, JSONL, CSV or Parquet file, a data set's folder or hub id, or pileval "
        "(default: the model writes its own)",
    )
    add("--split", metavar="NAME", help="the data set's split (default: train)")
    add(
        "--text-column",
        metavar="NAME",
        help="the column or field that holds the text (default: by its name and content)",
    )
    add("--samples", metavar="N", type=at_least(1), help="calibration samples (default: 128 on a GPU, 32 on a CPU)")
    add("--seq-len", metavar="N", type=at_least(2), default=512, help="tokens in a sample (default: %(default)s)")
    add(
        "--scheme",
        choices=list(SCHEMES),
        default=W4A16,
        help="the bits of the weights and of the activations; fewer lose more quality (default: %(default)s)",
    )
    add("--group-size", metavar="G", type=int, help="32, 64, 128, or -1 per channel (default: the largest that fits)")
    add("--tensor-parallel", metavar="N", type=at_least(1), default=1, help="choose groups that vLLM can split N ways")
    add("--ignore", metavar="NAME", action="append", default=[], help="layers to leave unquantized, such as down_proj")
    add("--effort", choices=list(EFFORTS), default="default", help="more effort takes longer and loses less quality")
    add("--format", choices=[*OUTPUT_FORMATS, GGUF], help="(default: gguf if OUT ends so, or else awq if that fits)")
    add("--gguf-type", metavar="T", help=f"{', '.join(GGUF_MIXES)} (default: {USUAL_MIX}, or chosen by --size)")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--report", metavar="FILE", help="write an HTML page with the verdict and each layer's error")
    add_max_kl(parser)
    add_opening(parser)
    add("--overwrite", action="store_true", help="replace a quantized model in OUT, or another unfinished run on it")


def run(args: argparse.Namespace) -> int:
    if args.out is None and not args.dry_run:
        args.misuse("the following arguments are required: OUT")
    options = options_of(args, GGUF if is_gguf(args.out) else None)
    if args.calib is None and (args.split or args.text_column):
        raise InputError("--split and --text-column describe the data of --calib. Give that too.")
    if args.dry_run:
        from awq.quantize.estimate import estimate

        sys.stdout.write(inert(str(estimate(args.model, options, args.device, **opening_of(args)))) + "\n")
        return 0

    from awq.corpus import Corpus
    from awq.hf.tasks import Task, judged_task
    from awq.quantize.pipeline import assist
    from awq.quantize.report import verdict
    from awq.quantize.report.file import Report
    from awq.quantize.run.destination import destination
    from awq.quantize.run.distributed import join
    from awq.quantize.run.stored_job import StoredJob

    place, sink = destination(options)
    with join(args.device) as workers, ExitStack() as held:
        with workers.together():  # all that can be refused before the model is fetched
            if workers.is_first:
                output = place(args.out, args.overwrite, resumes=True)
                held.enter_context(output.claimed())
                protected = [Path(path) for path in (args.out, output.workspace, args.model, args.calib) if path]
                report = None if args.report is None else Report(args.report, protected)
                corpus = None if args.calib is None else Corpus(args.calib, args.split, args.text_column)
        job = StoredJob(args.model, options, workers, **opening_of(args))
        if not workers.is_first:
            logging.getLogger("awq").setLevel(logging.ERROR)  # the first worker speaks for all
            assist(job)
            return 0
        if args.max_kl is not None and judged_task(job.checkpoint, job.model) in (Task.EMBEDDING, Task.SCORING):
            raise InputError(f"{args.model} gives no probabilities, so it has no KL divergence. Leave --max-kl out.")
        result = sink(job, output, corpus).run()
        logger.info(
            "Saved %s. Its weights take %s, down from %s.",
            args.out,
            *map(size, (result.quantized_bytes, result.source_bytes)),
        )
        verdict.announce(result)
        if report is not None:
            report.write(result)
        output.discard_state()  # last, so that a run killed before this still gets its verdict and its report
    require_kl(args.out, result.evaluation.kl or 0, args.max_kl)
    return 0
