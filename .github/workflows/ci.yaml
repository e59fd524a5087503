name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95 && rustup component add clippy rustfmt
      - run: sudo modprobe br_netfilter
      - run: .ci/run
