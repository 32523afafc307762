name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: lint, python: "3.12" }
          - { session: types, python: "3.12" }
          - { session: core-3.11, python: "3.11" }
          - { session: core-3.12, python: "3.12" }
          - { session: core-3.13, python: "3.13" }
          - { session: kernels(3.6), python: "3.12" }
          - { session: kernels(newest), python: "3.12" }
          - { session: vllm(0.34), python: "3.12" }
          - { session: vllm(0.35), python: "3.12" }
          - { session: package, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for vLLM's 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install 'nox[uv]'
      - run: .ci/install-servers "$RUNNER_TEMP/servers" && echo "$RUNNER_TEMP/servers/bin" >> "$GITHUB_PATH"
      - run: nox --session '${{ matrix.session }}' -- -m ''
