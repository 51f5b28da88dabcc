"""Holds everything that names a version or a platform to ci/matrix.toml."""

import re

import jinja2
import pytest
import tomli
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ci import install_lines, matrix, plan, toolchain, wheel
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
    return yaml.safe_load(jinja2.Template(text).render(facts, environ={}, compiler=str, stdlib=str))


@pytest.mark.parametrize("platform", matrix.PLATFORMS.values(), ids=matrix.PLATFORMS)
def test_a_release_builds_each_wheel_once_and_gives_each_cell_a_job(platform):
    jobs = plan.jobs("release", [platform])
    assert [job["variant"] for job in jobs["builds"]] == platform.variants
    cells = [(cell.torch, cell.python) for torch in matrix.TORCHES for cell in matrix.cells(torch)]
    assert [(job["torch"], job["python"]) for job in jobs["tests"]] == cells
    assert {python for _, python in cells} == set(matrix.PYTHONS)
    assert {job["suite"] for job in jobs["tests"]} == set(platform.variants)
    assert len(jobs["tests"]) <= GITHUB_JOB_LIMIT


def test_the_ptx_of_the_oldest_toolkit_is_tested():
    oldest = next(variant for variant in matrix.VARIANTS.values() if variant.cuda)
    assert {name for name in oldest.architectures if name.startswith("compute")} < set(matrix.JIT_TESTED)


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
    platforms = list(matrix.PLATFORMS.values())
    assert [(job["python"], job["torch"]) for job in plan.jobs("push", platforms)["tests"]] == ends * len(platforms)
    spanning = [(cell.python, cell.torch) for cell in matrix.spanning_cells()]
    assert spanning[::2] == ends
    assert [len(set(column)) for column in zip(*spanning, strict=True)] == [3, 3]
    assert {job["torch"] for job in plan.jobs("weekly", platforms)["tests"]} == {"latest"}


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
    if platform.system == "windows":
        studios = {"14.29": "vs2019", "14.44": "vs2022"}
        expected = [studios[platform.variant(name).msvc] for name in platform.variants]
        assert config["c_compiler"] == config["cxx_compiler"] == expected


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


def for_conda(requirements):
    names = {"torch": "pytorch", "huggingface-hub": "huggingface_hub", "matplotlib": "matplotlib-base"}
    names["prometheus-client"] = "prometheus_client"
    return {
        f"{names.get(entry.name, entry.name)} {entry.specifier}".strip() for entry in map(Requirement, requirements)
    }


def test_conda_and_pip_need_the_same_packages():
    recipe, project = conda_file("meta.yaml", matrix.PLATFORMS["linux-x86_64"]), PYPROJECT["project"]
    expected = for_conda(project["dependencies"]) | {f"python >={matrix.PYTHONS[0]}", "python-gil"}
    assert set(recipe["requirements"]["run"]) == expected
    extras = {output["name"]: set(output["requirements"]["run"]) for output in recipe["outputs"][1:]}
    awq, offered = f"awq =={recipe['package']['version']}", project["optional-dependencies"]
    assert extras == {f"awq-{name}": {awq, *for_conda(offered[name])} for name in matrix.EXTRAS}
    assert set(offered) - set(matrix.EXTRAS) == {"dev", "interop", "test"}


def test_the_install_lines_name_the_index_or_channels_that_they_need():
    lines = install_lines.read(ROOT)
    assert {line.split()[0] for line in lines} == {"pip", "uv", "conda"}
    for line in lines:
        if label := re.search(r"==X\+(\w+)", line):
            assert label[1] in matrix.VARIANTS and re.search(rf"--extra-index-url \S+/whl/{label[1]}$", line)
        if line.startswith("conda"):
            assert install_lines.CHANNEL.search(line) and " -c conda-forge " in line


def test_the_install_page_lists_each_platform_and_its_variants():
    page = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    for platform in matrix.PLATFORMS.values():
        row = next(line for line in page.splitlines() if f"`{platform.tag}`" in line)
        assert re.findall(r"`\+(\w+)`", row) == [*platform.variants, platform.default]
    assert f"Python {matrix.PYTHONS[0]} to {matrix.PYTHONS[-1]}" in page
    assert f"torch {matrix.TORCHES[0]} to {matrix.TORCHES[-1]}" in page
