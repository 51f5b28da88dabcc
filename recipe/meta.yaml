# `ci/do conda` sets AWQ_VERSION. A plain `conda build recipe` names the package after the latest tag.
{% set since_tag = environ.get("GIT_DESCRIBE_NUMBER", "0") %}
{% set tagged = environ.get("GIT_DESCRIBE_TAG", "v0.0.0").lstrip("v") ~ ("" if since_tag == "0" else ".post" ~ since_tag) %}
{% set version = environ.get("AWQ_VERSION", tagged) %}
{% set build = 0 %}
{% set python_min = "3.10" %}

{% set cuda = (cuda_compiler_version or "None") | string | replace(".", "") %}
{% if cuda == "None" %}
{% set label = "cpu" %}
{% else %}
{% set label = "cuda" ~ cuda %}
# The solver takes the highest build number that the driver allows: CUDA before CPU, and a later toolkit first.
{% set build = build + 200 + (cuda | int) %}
{% endif %}

package:
  name: awq
  version: {{ version }}

source:
  git_url: ..

build:
  number: {{ build }}
  string: {{ label }}_h{{ PKG_HASH }}_{{ build }}
  # The extensions use the stable ABI, so one package serves every Python.
  python_version_independent: true
  script: python -m pip install . --no-deps --no-build-isolation -vv
  script_env:
    - SETUPTOOLS_SCM_PRETEND_VERSION={{ version }}
    - AWQ_CUDA=0  # [cuda_compiler_version == "None"]
    - AWQ_CUDA=1  # [cuda_compiler_version != "None"]
  # Elsewhere pip's own script can be relocated, and a second one would clobber it.
  entry_points:  # [win]
    - awq = _awq_command:main  # [win]
  # The CUDA runtime is linked statically, so the package must not hold pytorch to one CUDA version.
  ignore_run_exports_from:
    - python
    - {{ compiler('cuda') }}  # [cuda_compiler_version != "None"]

requirements:
  build:
    - {{ compiler('c') }}
    - {{ compiler('cxx') }}
    - {{ compiler('cuda') }}  # [cuda_compiler_version != "None"]
    - {{ stdlib('c') }}
    - cmake >=3.28
    - ninja
  host:
    - python {{ python_min }}.*
    - pip
    - setuptools >=77
    - setuptools-scm >=8.1
    - cuda-version {{ cuda_compiler_version }}.*  # [cuda_compiler_version != "None"]
  run:
    - python >={{ python_min }}
    - python-gil
    - __cuda >={{ cuda_compiler_version }}  # [cuda_compiler_version != "None"]
    - filelock
    - huggingface_hub
    - jinja2
    - numpy
    - pytorch >=2.4
    - pyyaml
    - safetensors >=0.6.1
    - tqdm
    - transformers >=4.57
  run_constrained:
    - autoawq <0a0  # It installs a package of the same name.

test:
  requires:
    - pip
    - pytorch * cpu*
    - typer  # Some builds of transformers leave it out, which would fail `pip check`.
  source_files:
    - ci/main_job.py
    - tests/support/tiny.py
  imports:
    - awq
    - awq._cpu
    - awq._cuda  # [cuda_compiler_version != "None"]
    - awq_inference_engine
  commands:
    - pip check
    # Runs each kernel, then quantizes a tiny model and generates with it.
    - python ci/main_job.py  # [cuda_compiler_version == "None"]
    - python ci/main_job.py --cuda {{ cuda_compiler_version }}  # [cuda_compiler_version != "None"]

# pip's extras, as packages that have only dependencies. They suit every build of awq, so the CPU variant makes them.
outputs:
  - name: awq
  - name: awq-bench
    build:
      skip: true  # [cuda_compiler_version != "None"]
    requirements:
      run:
        - awq =={{ version }}
        - aiohttp
        - matplotlib-base
    test:
      requires:
        - pytorch * cpu*
      imports:
        - awq
        - aiohttp
        - matplotlib
  - name: awq-data
    build:
      skip: true  # [cuda_compiler_version != "None"]
    requirements:
      run:
        - awq =={{ version }}
        - datasets
        - pyarrow
        - zstandard
    test:
      requires:
        - pytorch * cpu*
      imports:
        - awq
        - datasets
        - pyarrow
        - zstandard
  - name: awq-gguf
    build:
      skip: true  # [cuda_compiler_version != "None"]
    requirements:
      run:
        - awq =={{ version }}
        - gguf >=0.17.1
    test:
      requires:
        - pytorch * cpu*
      imports:
        - awq
        - gguf
  - name: awq-serve
    build:
      skip: true  # [cuda_compiler_version != "None"]
    requirements:
      run:
        - awq =={{ version }}
        - llguidance >=1.7
        - prometheus_client
        - pydantic >=2.9
        - starlette >=0.40
        - uvicorn >=0.30
    test:
      requires:
        - pytorch * cpu*
      imports:
        - awq.serve.app

about:
  home: {{ environ.get("GITHUB_SERVER_URL", "https://github.com") }}/{{ environ.get("GITHUB_REPOSITORY", "OWNER/awq") }}
  summary: Activation-aware quantization of language models to 2 to 8 bits, with CUDA and CPU kernels
  license: MIT
  license_file: LICENSE

extra:
  recipe-maintainers:
    - {{ environ.get("GITHUB_REPOSITORY_OWNER", "OWNER") }}
