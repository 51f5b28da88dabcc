import shutil
import subprocess
from pathlib import Path

import pytest
from support.gguf_models import LlamaCpp, save_source


@pytest.fixture(autouse=True, scope="session")
def library():
    return pytest.importorskip("gguf")


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    program, compiler = map(shutil.which, ("llama-quantize", "c++"))
    prefix = program and Path(program).resolve().parents[1]
    if not (prefix and compiler and (prefix / "include" / "llama.h").exists()):
        pytest.skip(
            "needs a C++ compiler, and llama.cpp with its headers: put the folder that `ci/do llama` prints on the PATH"
        )
    probe, libraries = tmp_path_factory.mktemp("probe") / "probe", prefix / "lib"
    links = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined", "-lllama", "-lggml"]
    source = Path(__file__).with_name("probe.cpp")
    subprocess.run([compiler, f"-I{prefix / 'include'}", source, "-o", probe, *links], check=True)
    return LlamaCpp(program, probe)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A Llama whose rows take super-blocks, but for those of its down projections."""
    folder = tmp_path_factory.mktemp("source") / "tiny"
    return save_source(folder, hidden_size=256, head_dim=64, intermediate_size=160)
