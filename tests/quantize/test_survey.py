"""The survey's gradients are those of the whole model's KL."""

import copy
from tempfile import TemporaryFile

import pytest
import torch
from support.architectures import build
from support.runs import divergence
from support.tiny import save_tiny, tiny_model, token_ids

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.errors import InputError
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.pipeline import quantize
from awq.quantize.run.distributed import Workers
from awq.quantize.run.memory_sink import MemorySink
from awq.quantize.run.source import InMemory
from awq.quantize.survey.passes import Survey
from awq.quantize.survey.spill import Spill

TEXT = token_ids(96, 32)


def job_for(model, folder, device="cpu", **options):
    options = Options(samples=len(TEXT), length=32, **options)
    return Job(Checkpoint(save_tiny(folder, model)), model, InMemory(model), options, Workers(torch.device(device)))


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_layers_importance_gives_the_kl_of_noise_on_its_outputs(architecture, tmp_path, device):
    """In a mixture, the first block's gradient has passed the experts of both."""
    model = build(architecture)
    with TemporaryFile() as file:
        survey = Survey(job_for(model, tmp_path, device, effort="best"), spill := Spill(file), measures=False)
        survey.run(TEXT.split(48), 0)
        predicted = float(spill.get(("found", 0))["self_attn.o_proj.importance"].sum()) / (2 * TEXT.numel())

    noisy, size, generator = copy.deepcopy(model), 1e-4, torch.Generator().manual_seed(0)
    layer = noisy.model.layers[0].self_attn.o_proj
    layer.register_forward_hook(lambda _, __, y: y + size * torch.randn(y.shape, generator=generator))
    ours, theirs = (each(TEXT).logits.detach().double().log_softmax(-1) for each in (noisy, model))
    measured = (theirs.exp() * (theirs - ours)).sum(-1).flatten()
    measured = measured[measured < 100 * measured.median()]  # a few tokens go to another expert
    assert predicted * size**2 == pytest.approx(float(measured.mean()), rel=0.25)


@pytest.mark.parametrize("tied", [False, True])
def test_the_predicted_losses_add_up_to_the_kl(tmp_path, tied):
    model = tiny_model(tie_word_embeddings=tied)
    original, job = copy.deepcopy(model), job_for(model, tmp_path, size="7bpw", effort="fast")
    with TemporaryFile() as file:
        (survey := Survey(job, Spill(file), measures=True)).run(TEXT.split(48), 0)
    quantize(job, MemorySink(job, job.draw_samples(lambda: None, Corpus(token_ids(110, 32)), False)))
    predicted = sum(losses[job.plan.spec(names[0])] for names, losses in survey.losses.items())
    assert predicted == pytest.approx(divergence(model, original), rel=0.4)


def test_inference_mode_is_refused_only_where_gradients_are_needed(tmp_path):
    def run(**options):
        job = job_for(tiny_model(num_hidden_layers=1), tmp_path, **options)
        return quantize(job, MemorySink(job, job.draw_samples(lambda: None, Corpus(token_ids(9, 32)), False)))

    with torch.inference_mode():
        assert run().layers
        for options in ({"effort": "best"}, {"bits": 3}, {"head_bits": 8, "effort": "fast"}):
            with pytest.raises(InputError, match="inference_mode"):
                run(**options)
