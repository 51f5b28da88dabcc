"""Holds everything that names a version or a platform to ci/matrix.toml."""

import re

import jinja2
import pytest
import tomli
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ci import matrix, plan, toolchain, wheel
from ci.shell import ROOT, ReleaseError

PYPROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())
REQUIRES = {entry.name: entry.specifier for entry in map(Requirement, PYPROJECT["project"]["dependencies"])}
BUILDS = [(platform, platform.variant(name)) for platform in matrix.PLATFORMS.values() for name in platform.variants]
GITHUB_JOB_LIMIT = 256


def conda_file(name, platform, cuda="None"):
    """A recipe file as conda-build reads it for one platform and variant."""
    system = platform.conda.partition("-")[0]
    facts = {name: name == system for name in ("linux", "osx", "win")}
    facts |= {"unix": system != "win", "linux64": platform.conda == "linux-64", "cuda_compiler_version": cuda}
    lines = [line.partition("  # [") for line in (ROOT / "recipe" / name).read_text().splitlines()]
    text = "\n".join(line for line, _, selector in lines if eval(selector[:-1] or "True", dict(facts)))
    return yaml.safe_load(jinja2.Template(text).render(facts, environ={}, compiler=str, stdlib=str, PYTHON="python"))


def test_a_release_builds_each_wheel_once_and_tests_every_cell():
    jobs = plan.jobs("release")
    assert [(job["platform"], job["variant"]) for job in jobs["builds"]] == [(p.name, v.name) for p, v in BUILDS]
    tested = [(job["platform"], job["torch"], python) for job in jobs["tests"] for python in job["python"].split(",")]
    cells = [cell for torch in matrix.TORCHES for cell in matrix.cells(torch)]
    assert tested == [(platform, cell.torch, cell.python) for platform in matrix.PLATFORMS for cell in cells]
    assert {cell.python for cell in cells} == set(matrix.PYTHONS)
    assert len(jobs["tests"]) <= GITHUB_JOB_LIMIT


def test_combinations_that_do_not_exist_are_refused():
    assert "3.13" not in [cell.python for cell in matrix.cells("2.4")]
    with pytest.raises(ReleaseError, match="no variant 'cu121'"):
        matrix.PLATFORMS["macos-arm64"].variant("cu121")
    with pytest.raises(ReleaseError, match=r"torch 1\.13 is not in"):
        matrix.cells("1.13")
    with pytest.raises(ReleaseError, match="not a CUDA variant"):
        wheel.parse_target("cpu:compute_75")


def test_pushes_and_rehearsals_reach_both_ends():
    ends = [(matrix.PYTHONS[0], matrix.TORCHES[0]), (matrix.PYTHONS[-1], matrix.TORCHES[-1])]
    assert [(job["python"], job["torch"]) for job in plan.jobs("push")["tests"]] == ends * len(matrix.PLATFORMS)
    spanning = [(cell.python, cell.torch) for cell in matrix.spanning_cells()]
    assert spanning[::2] == ends
    assert [len(set(column)) for column in zip(*spanning, strict=True)] == [3, 3]
    assert {job["torch"] for job in plan.jobs("weekly")["tests"]} == {"latest"}


@pytest.mark.parametrize("tag", ["v1.2.3", "v0.1.0rc2", "v1.2.3.post1"])
def test_release_tags(tag):
    assert f"v{plan.version_of(tag)}" == tag


@pytest.mark.parametrize("tag", ["1.2.3", "v1.2", "v1.02.3", "v1.2.3+cu121", "v1.2.3-rc1", "v1.2.3.dev1", "v1.2.3\n"])
def test_other_tags_are_refused(tag):
    with pytest.raises(ReleaseError, match="not a release tag"):
        plan.version_of(tag)


def test_the_package_promises_what_is_tested(dev):
    assert PYPROJECT["project"]["requires-python"] == f">={matrix.PYTHONS[0]}"
    assert REQUIRES["torch"] == SpecifierSet(f">={matrix.TORCHES[0]}")
    [floor] = REQUIRES["transformers"]
    assert matrix.cells(matrix.TORCHES[0])[0].transformers == f"=={floor.version}.*"
    assert PYPROJECT["tool"]["cibuildwheel"]["build"] == matrix.ABI_TAG.replace("abi3", "*")
    assert dev.release(matrix.TORCHES[0]) == dev.OLDEST_TORCH
    unlimited = next(torch for torch in matrix.TORCHES if not matrix.cells(torch)[0].transformers)
    assert dev.release(unlimited) == dev.OLDEST_TORCH_OF_TRANSFORMERS_5


def test_cibuildwheel_builds_the_platforms_of_the_matrix(tmp_path):
    settings = PYPROJECT["tool"]["cibuildwheel"]
    for platform, variant in BUILDS:
        if platform.system == "linux":
            assert f"{settings['linux'][f'manylinux-{platform.machine}-image']}_{platform.machine}" == platform.tag
            assert set(toolchain.variables(platform, variant, tmp_path)) < set(settings["linux"]["environment-pass"])
        if platform.system == "macos":
            assert settings["macos"]["environment"]["MACOSX_DEPLOYMENT_TARGET"].replace(".", "_") in platform.tag


@pytest.mark.parametrize("platform", matrix.PLATFORMS.values(), ids=matrix.PLATFORMS)
def test_conda_variants(platform):
    config = conda_file("conda_build_config.yaml", platform)
    assert config["cuda_compiler_version"] == [platform.variant(name).cuda or "None" for name in platform.variants]
    if platform.system == "linux":
        assert (config["cxx_compiler_version"], config["c_stdlib_version"]) == ([matrix.GCC], [matrix.GLIBC])


def test_the_solver_prefers_the_latest_cuda_that_the_driver_allows():
    numbers = []
    for variant in matrix.VARIANTS.values():
        recipe = conda_file("meta.yaml", matrix.PLATFORMS["linux-x86_64"], variant.cuda or "None")
        assert recipe["build"]["string"].startswith(f"{variant.conda_label}_")
        assert f"AWQ_CUDA={int(bool(variant.cuda))}" in recipe["build"]["script_env"]
        driver = [entry for entry in recipe["requirements"]["run"] if entry.startswith("__cuda")]
        assert driver == ([f"__cuda >={variant.cuda}"] if variant.cuda else [])
        numbers.append(recipe["build"]["number"])
    assert numbers == sorted(set(numbers))


def test_conda_and_pip_need_the_same_packages():
    conda_names = {"torch": "pytorch", "huggingface-hub": "huggingface_hub"}
    expected = {f"{conda_names.get(name, name)} {specifier}".strip() for name, specifier in REQUIRES.items()}
    expected |= {f"python >={matrix.PYTHONS[0]}", "python-gil"}
    assert set(conda_file("meta.yaml", matrix.PLATFORMS["linux-x86_64"])["requirements"]["run"]) == expected


def test_the_install_page_lists_each_platform_and_its_variants():
    page = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    for platform in matrix.PLATFORMS.values():
        row = next(line for line in page.splitlines() if f"`{platform.tag}`" in line)
        assert re.findall(r"`\+(\w+)`", row) == [*platform.variants, platform.default]
    assert f"Python {matrix.PYTHONS[0]} to {matrix.PYTHONS[-1]}" in page
    assert f"torch {matrix.TORCHES[0]} to {matrix.TORCHES[-1]}" in page
