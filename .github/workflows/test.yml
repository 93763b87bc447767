name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          # tests/contracts runs the previous release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Check the types and wheels of the other systems
        if: runner.os == 'Linux'
        run: python bin/check-platforms
      - name: Run the static checks and the tests
        # Without CI, a test whose external program is not on the runner is skipped.
        run: env -u CI python bin/test
        env:
          # The tests read and write their own files as UTF-8.
          PYTHONUTF8: "1"
