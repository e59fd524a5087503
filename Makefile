# `make test` and `make demo` fetch what they need and run real clusters; see CONTRIBUTING.md.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
TOOLS := tests/lab/tools
export PATH := $(shell $(TOOLS) path):$(PATH)

.PHONY: packaged test unit lint image crds demo down

test: unit
	tests/run $(TESTS)

packaged:
	tests/packaged

unit:
	$(CARGO) test --locked

lint:
	$(TOOLS) lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets --test cluster -- -D warnings
	shellcheck -x $$(git grep -lE '^(#!/usr/bin/env bash|# shellcheck shell=)')
	helm lint --strict charts/spillway
	actionlint

image:
	$(TOOLS) image
	$(CARGO) build --locked --release
	scripts/image $(TARGET)/release/spillway $(TARGET)/spillway-image.tar

crds:
	for plural in foreignclusters namespaceoffloadings; do \
	  $(CARGO) run --quiet -- crds $$plural >crds/$$plural.yaml && cp crds/$$plural.yaml charts/spillway/files/crds/ || exit; \
	done

demo: image
	tests/demo $(TARGET)/release/spillway $(TARGET)/spillway-image.tar

down:
	for lab in demo test tunnel bench; do LAB=$$lab tests/lab/lab down || exit; done
