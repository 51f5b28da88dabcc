import pytest
import torch
from support.tiny import prose, tiny_model, tiny_tokenizer

from awq.errors import InputError
from awq.quantize import calibration


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def rows(model, data, samples=4, length=8, adds_bos=False):
    batches = calibration.from_data(model, lambda: tiny_tokenizer(adds_bos), data, samples, length)
    return [row for batch in batches for row in batch.tolist()]


def test_long_samples_are_cut_and_none_is_dropped(model):
    assert rows(model, [list(range(100))]) == torch.arange(32).view(4, 8).tolist()


def test_unequal_samples_are_packed_and_too_few_are_counted(model, caplog):
    assert rows(model, [[1, 2, 3], [], torch.tensor([[4, 5]]), range(6, 12)]) == [list(range(1, 9)), [9, 10, 11]]
    assert "only 11 of the 32 tokens" in caplog.text


def test_strings_and_a_file_give_the_same_samples(model, text_file):
    assert rows(model, ["", prose(0)]) == rows(model, text_file) == rows(model, str(text_file))


def test_an_endless_source_is_read_only_as_far_as_needed(model):
    assert len(rows(model, iter(lambda: "more text", None))) == 4


def test_each_sample_starts_as_the_tokenizer_would_start_it(model, text_file):
    plain = [token for row in rows(model, text_file) for token in row]
    assert rows(model, text_file, adds_bos=True) == [[1, *plain[start : start + 7]] for start in range(0, 28, 7)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        ([" ", ""], "is empty"),
        ([[5, 264]], "264 is outside"),
        ([[5, -100]], "-100 is outside"),
        ([[0.5]], "it holds"),
        ([5, 6], "it holds 5"),
        ([{"text": "a"}], "it holds"),
        ({"input_ids": [[5]]}, "not a dict"),
        (7, "not a int"),
    ],
)
def test_unusable_data_is_refused(model, data, message):
    with pytest.raises(InputError, match=message):
        rows(model, data)


def test_self_written_text_repeats_and_leaves_the_rng_and_the_model_alone(model, device):
    state, generation = torch.get_rng_state(), model.generation_config.to_dict()
    first, second = (torch.cat(calibration.self_written(model, 40, 12, torch.device(device))) for _ in range(2))
    assert torch.equal(first, second)
    assert first.shape == (40, 12) and (first[:, 0] == 1).all()
    assert len(first.unique(dim=0)) == 40
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.device.type, model.dtype, model.generation_config.to_dict()) == ("cpu", torch.float32, generation)


def test_an_absurd_amount_of_self_written_text_is_refused(model):
    with pytest.raises(InputError, match="at most 16,777,216 tokens"):
        calibration.self_written(model, 10**20, 512, torch.device("cpu"))


def test_self_written_text_follows_the_models_distribution():
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)  # must not apply
    written = torch.cat(calibration.self_written(model, 64, 32, torch.device("cpu")))
    with torch.no_grad():
        log_p = model(written).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -log_p.gather(2, written[:, 1:, None]).mean(), -(log_p.exp() * log_p).sum(-1).mean()
    assert abs(surprise - entropy) < 0.1
    assert entropy < -log_p.mean() - 1  # so that uniform noise would fail
