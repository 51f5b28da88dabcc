import pytest
import torch
from support.servers import save_chat_model, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def adapter(folder):
    peft = pytest.importorskip("peft")
    from support.checkpoints import load

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(load(folder).model, config).save_pretrained(folder.parent / "adapter")
    settings = folder.parent / "adapter" / "adapter_config.json"
    settings.write_text(settings.read_text(), encoding="utf-8-sig")  # as an editor may leave it
    return settings.parent


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, folder, adapter, tmp_path_factory):
    """Its cache is small enough for a crowd to be preempted."""
    sizes = ["--cache-tokens", 1024, "--max-sequences", 12, "--max-queue", 52]
    options = [*sizes, "--adapter", f"tuned.v1={adapter}", "--allow-origin", "http://localhost:3000/"]
    with serving(folder, tmp_path_factory.mktemp("log") / "log", *options, device=request.param) as running:
        running.device = request.param
        yield running
