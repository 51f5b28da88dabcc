"""Where a run on disk puts its result."""

from awq.checkpoint.output import Output
from awq.gguf.output import GgufOutput
from awq.quant.choices import GGUF
from awq.quantize.options import Options
from awq.quantize.run.folder_sink import FolderSink
from awq.quantize.run.gguf_sink import GgufSink
from awq.quantize.run.journal_sink import JournalSink


def destination(options: Options) -> tuple[type[Output | GgufOutput], type[JournalSink]]:
    """The kind of output for the options' format, and the sink that writes it."""
    return (GgufOutput, GgufSink) if options.format == GGUF else (Output, FolderSink)
