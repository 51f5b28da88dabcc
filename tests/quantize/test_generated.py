import pytest
import torch
from support.tiny import tiny_model

from awq.errors import InputError
from awq.quantize import generated


def written(model, samples, length):
    return torch.tensor(generated.write_samples(model, lambda: model, samples, length))


def test_passages_fill_the_samples_repeatably_and_leave_the_rng_alone(device, monkeypatch):
    monkeypatch.setattr(generated, "PASSAGE_TOKENS", 6)
    monkeypatch.setattr(generated, "CACHED_TOKENS", 250)
    model = tiny_model().to(device)
    state = torch.get_rng_state()
    first, second = (written(model, 40, 14) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state)
    assert first.shape == (40, 14) and (first[:, ::5] == 1).all()
    assert len(first.unique(dim=0)) == 40


def test_an_absurd_amount_is_refused():
    with pytest.raises(InputError, match="at most 16,777,216 tokens"):
        written(tiny_model(), 10**20, 512)


def test_the_text_follows_the_models_distribution():
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)  # must not apply
    text = written(model, 64, 32)
    with torch.no_grad():
        log_p = model(text).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -log_p.gather(2, text[:, 1:, None]).mean(), -(log_p.exp() * log_p).sum(-1).mean()
    assert abs(surprise - entropy) < 0.1
    assert entropy < -log_p.mean() - 1  # so that uniform noise would fail
